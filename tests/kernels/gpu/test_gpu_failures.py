"""Real daemons, with a stand-in for the driver, Triton's interpreter for the card, and one fault each."""

import json
import os
import subprocess
import sys

import pytest
import wire
from image_rig import png, turn
from tiny_heads import write_with_head
from tiny_vision import write_seeing_model
from wire import PATIENCE, Daemon, lines

from tokend.kernels import placement
from tokend.kernels.errors import Unsupported
from tokend.kernels.gpu import budget, driver
from tokend.kernels.state import KVCache, StateLayout
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

GENERATE = {"op": "generate", "id": 1, "tokens": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
STATS = {"op": "stats", "id": 1}
GOOD_CARD = "8 6 13000"

COMPILE_ERROR = """
from triton.compiler.errors import CompilationError
from tokend.kernels.gpu.store import CudaStore
def reserve(self, budget):
    with self._device.working():
        raise CompilationError("def _multiply(\\n    x,\\n", None, "no such layout")
CudaStore.reserve = reserve
"""
WRONG_NUMBERS = """
import functools
from tokend.kernels import placement
from tokend.kernels.gpu import launch, trial
placement.interpreting = lambda: False
trial.try_gpu = functools.partial(trial.try_gpu, rows=6)
run = launch.Launch.run
launch.Launch.run = lambda self: "multiply" in self.kernel.__name__ or run(self)
"""
BROKEN_TORCH = """
class Broken:
    def find_spec(self, name, path, target=None):
        if name == "torch._C":
            raise ImportError("libcudnn.so.9: cannot open shared object file")
sys.meta_path.insert(0, Broken())
"""
NO_HEADERS = "import sysconfig; sysconfig.get_config_vars()['installed_base'] = '/no/such/folder'"
NO_ROOM = "from tokend.kernels import placement; placement.free_memory = lambda device: {}"
FAILS_BESIDE = """
from tokend.kernels.gpu.backend import CudaShard
made = CudaShard.__init__
def only_once(self, *arguments, **options):
    CudaShard.__init__ = fail
    made(self, *arguments, **options)
def fail(self, graph, layers, index, *arguments, **options):
    from tokend.kernels.gpu.faults import GpuFailure
    raise GpuFailure("cuda", "no such layout")
CudaShard.__init__ = only_once
"""
LATER_FAULT = """
import os
from tokend.kernels.gpu import device, launch
run = launch.Launch.run
def faulty(self):
    if os.path.exists({path!r}):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    run(self)
launch.Launch.run = faulty
device.Device._is_lost = lambda self: {sticky}
"""


@pytest.fixture
def inject(monkeypatch, fake_gpu):
    def prepare(code, gpu=GOOD_CARD, interpret="1"):
        script = f"import sys\n{code}\nfrom tokend.daemon.cli import main\nmain()"
        monkeypatch.setattr(wire, "TOKEND", [sys.executable, "-P", "-c", script])
        for name, value in (fake_gpu(gpu) | {"TRITON_INTERPRET": interpret}).items():
            monkeypatch.setenv(name, value)

    return prepare


def serve(model, device, *flags, command=GENERATE):
    words = wire.serve_command(model, "--device", device, "--cache-bytes", "1M", *flags)
    run = subprocess.run(words, input=lines(command), capture_output=True, timeout=PATIENCE)
    return run.returncode, list(map(json.loads, run.stdout.splitlines())), run.stderr.decode().splitlines()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (("", "7 5 13000", "0"), "compute capability 7.5"),
        (("import os; os.environ['TOKEND_NO_GPU'] = 'pip failed'", "none", "0"), "pip failed"),
        ((NO_HEADERS, GOOD_CARD, "0"), "python3-dev"),
        ((BROKEN_TORCH,), "libcudnn.so.9"),
        ((COMPILE_ERROR,), "no such layout"),
        ((WRONG_NUMBERS,), "differ from the CPU's"),
    ],
    ids=["old card", "failed install", "no Python.h", "broken torch", "compile error", "wrong numbers"],
)
def test_auto_goes_on_with_the_cpu_and_cuda_says_why_not(tiny_model, inject, fault, cause):
    inject(*fault)
    status, (ready, *_, done), [remark] = serve(tiny_model(), "auto")
    assert (status, ready["device"], done["position"]) == (0, "cpu", 5)
    assert remark.startswith("tokend: running on the CPU") and cause in remark
    status, [error], _ = serve(tiny_model(), "cuda")
    assert (status, error["code"]) == (2, "unsupported") and cause in error["message"]
    assert "--device cpu" in error["message"] and "damaged" not in error["message"] and "gguf" not in error["message"]


def test_auto_splits_a_model_that_is_too_large_for_the_card(tiny_model, inject):
    path = tiny_model(layers=4)
    model = load_model(open_gguf(path))
    frees = range(1 << 29, 3 << 28, 1 << 16)
    free = next(free for free in frees if budget.first_fitting_layer(model.graph, free, model.context) == 1)
    inject(NO_ROOM.format(free))
    status, (ready, *_, done), [remark] = serve(path, "auto")
    assert (status, ready["device"], done["event"]) == (0, "cpu,cuda", "done") and "--split 1,3" in remark
    inject(NO_ROOM.format(1 << 20))
    status, (ready, *_), [remark] = serve(path, "auto")
    assert (status, ready["device"]) == (0, "cpu") and "too little for any part" in remark


def test_a_draft_model_that_does_not_fit_goes_to_the_cpu_alone(tiny_model, inject):
    inject(NO_ROOM.format("next(frees)") + "\nfrees = iter([1 << 32, 1 << 29])")
    status, [ready, _], [remark] = serve(tiny_model(), "auto", "--draft-model", tiny_model(), command=STATS)
    assert (status, ready["device"]) == (0, "cuda") and "draft_model" in ready["features"]
    assert "the draft model on the CPU" in remark and "too little" in remark


def test_an_image_encoder_that_fails_goes_to_the_cpu_alone_and_names_its_images_anew(inject, tmp_path):
    model, mmproj = write_seeing_model(tmp_path, "idefics3")
    inject(FAILS_BESIDE)
    command = {"op": "tokenize", "id": 1, "messages": [turn(png(0))]}
    _, [ready, moved], [remark] = serve(model, "auto", "--mmproj", mmproj, command=command)
    assert ready["device"] == "cuda" and "the image encoder on the CPU" in remark and "no such layout" in remark
    _, [_, usual], _ = serve(model, "cpu", "--mmproj", mmproj, command=command)
    assert len(moved["tokens"]) == len(usual["tokens"]) and moved["tokens"] != usual["tokens"]


def test_a_prediction_head_that_fails_on_the_gpu_is_left_out(inject, tmp_path):
    inject(FAILS_BESIDE)
    status, [ready, _], [remark] = serve(write_with_head(tmp_path / "model.gguf", "qwen35"), "auto", command=STATS)
    assert (status, ready["device"]) == (0, "cuda") and "prediction_head" not in ready["features"]
    assert "no such layout" in remark


@pytest.mark.parametrize("failure", [Unsupported("no split suits the head"), RuntimeError("CUDA error")])
def test_auto_blames_the_gpu_for_any_failure_that_the_cpu_does_not_share(tiny_model, monkeypatch, caplog, failure):
    monkeypatch.setattr(placement, "auto_finds_gpu", lambda: True)
    monkeypatch.setattr(placement, "_check", lambda *_: None)

    def place(*failing):
        def load(placed):
            if placed.device in failing:
                raise failure
            return placed.device

        return placement.open_placed(load_model(open_gguf(tiny_model())).graph, placement.Placement("auto"), load, 1)

    with pytest.raises(type(failure)):
        place("cuda", "cpu")
    assert not caplog.messages
    assert place("cuda") == "cpu" and str(failure) in caplog.text


@pytest.mark.parametrize("sticky", [True, False])
def test_the_daemon_exits_after_a_fault_that_lasts_and_only_then(tiny_model, inject, tmp_path, sticky):
    inject(LATER_FAULT.format(path=str(tmp_path / "now"), sticky=sticky))
    with Daemon(tiny_model(), "--device", "auto", "--cache-bytes", "1M") as daemon:
        assert daemon.ready["device"] == "cuda"
        (tmp_path / "now").touch()
        assert "illegal memory access" in daemon.refusal("prefill", tokens=[1, 2])["message"]
        (tmp_path / "now").unlink()
        if sticky:
            assert daemon.next_event()["id"] is None and daemon.process.wait(PATIENCE) == 1
        else:
            assert daemon.call("prefill", tokens=[1, 2])["position"] == 2


def test_whoever_starts_a_background_daemon_hears_why_it_is_on_the_cpu(tiny_model, fake_gpu, tmp_path):
    variables = os.environ | fake_gpu("6 1 12040") | {"XDG_RUNTIME_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}

    def tokend(*words):
        command = [*wire.TOKEND, *words, "-m", tiny_model()]
        return subprocess.run(command, env=variables, input="", capture_output=True, text=True, timeout=PATIENCE)

    try:
        first, second = (tokend("connect").stderr for _ in range(2))
    finally:
        tokend("stop")
    assert first.count("compute capability 6.1") == 1 and not second


def test_a_background_daemon_leaves_most_of_the_card(tiny_model, inject, tmp_path):
    inject("")
    path = tmp_path / "socket"
    with (
        Daemon(tiny_model(), "--device", "cuda", "--listen", path, "--idle-exit", 600) as daemon,
        wire.SocketPeer(path) as client,
    ):
        assert client.call("stats")["memory"]["budget"] < 1 << 28
        assert daemon.ready["model"]["context"] == load_model(open_gguf(tiny_model())).context


def test_a_background_budget_is_modest_unless_a_context_is_asked_for():
    layout = StateLayout(tuple(KVCache(index, 8, 128, None) for index in range(32)), ())  # Llama-3.1-8B's
    small, large = (budget.cache_budget(gibibytes << 30) for gibibytes in (7, 75))
    assert budget.background_budget(layout, small, None) == small // 3
    assert 1 << 30 < budget.background_budget(layout, 2 << 30, None) < 9 << 27  # 8,192 tokens
    assert 8 << 30 < budget.background_budget(layout, large, None) < 9 << 30
    assert 16 << 30 < budget.background_budget(layout, large, 131072) < 17 << 30
    assert budget.background_budget(layout, small, 131072) == small


def test_a_card_that_is_not_there_is_named(fake_gpu):
    script = f"import runpy; print(*map(runpy.run_path({driver.__file__!r})['obstacle'], (0, 1)))"
    said = subprocess.check_output([sys.executable, "-I", "-c", script], env=fake_gpu(GOOD_CARD), text=True)
    assert said == "None the GPUs here are numbered 0 to 0\n"
