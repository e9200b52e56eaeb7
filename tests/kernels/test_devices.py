import subprocess
import sys

import pytest
from paged_runs import Runner

from tokend.kernels import devices
from tokend.kernels.errors import BadRequest, Unsupported


@pytest.mark.parametrize("spec", ["", "gpu", "cuda:", "cuda:-1", "cuda:\u0663", "cpu,", "auto,cpu", "cpu:0"])
def test_an_unknown_device_is_refused_with_the_known_ones(spec):
    with pytest.raises(BadRequest, match=r"--device.*cuda:N"):
        devices.parse_devices(spec)


def test_a_list_may_have_spaces():
    assert devices.parse_devices("cuda:1, cpu") == ["cuda:1", "cpu"]


@pytest.mark.parametrize("split", [[1], [1, 1, 1], [1, 0], [2, -1], [1, float("nan")], [1, float("inf")]])
def test_bad_shares_are_refused(tiny_model, split):
    with pytest.raises(BadRequest, match="--split"):
        Runner(tiny_model(), "cpu,cpu", split=split)


def test_without_a_gpu_neither_auto_nor_a_cpu_split_imports_torch(tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import sys\n"
        "from tokend.kernels.devices import open_backend\n"
        "from tokend.models.gguf_file import open_gguf\n"
        "from tokend.models.load import load_model\n"
        "graph = load_model(open_gguf(sys.argv[1])).graph\n"
        "print([open_backend(graph, name, threads=1).device for name in ('auto', 'cpu,cpu')], 'torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-P", "-c", script, tiny_model()], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("['cpu', 'cpu,cpu'] False\n", "")


def test_a_missing_extra_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    for device in ("cuda", "reference", "cpu,cuda:0"):
        with pytest.raises(Unsupported, match=r"needs torch.*`gpu` extra"):
            Runner(tiny_model(), device)


@pytest.mark.parametrize(("ranks", "expected"), [("2", 1), ("1", None), ("", None)])
def test_only_one_of_several_processes_has_a_rank(monkeypatch, ranks, expected):
    for name, value in {"RANK": "1", "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert devices.host_rank() == expected
