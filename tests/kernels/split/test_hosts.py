"""Real ranks in real processes, with every socket on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from queue import SimpleQueue

import pytest
import torch.distributed as dist
from paged_runs import Runner, assert_like_one_device, noise
from wire import PATIENCE, Daemon, lines, pipe, serve_command

from tokend.daemon.storage.snapshots import Context, open_snapshot, write_snapshot
from tokend.kernels.errors import IOFailure, ModelMismatch
from tokend.kernels.split import hosts, link
from tokend.models.fingerprint import Fingerprint

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}

# torchrun's store would listen on every address. It adopts this one, which is already on the port.
TORCHRUN = """
import socket, sys, torch.distributed.run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = torch.distributed.TCPStore("127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=listener.detach())
torch.distributed.run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


class Launch:
    """Does torchrun's part, but does not stop one rank when another dies: that is left to the ranks."""

    def __init__(self, stack, monkeypatch):
        self._stack = stack
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
        self._settings = LOOPBACK | {"MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": "0"}
        self._settings["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        self._monkeypatch = monkeypatch

    def environment(self, rank):
        return os.environ | self._settings | {"RANK": str(rank)}

    def worker(self, model):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self._stack.enter_context(subprocess.Popen(serve_command(model), env=self.environment(1), **pipes))
        self._stack.callback(process.kill)
        return process

    def lead_here(self, path, on_lost=None):
        """Makes this process rank 0."""

        def opener(model):
            return hosts.lead(model.graph, Fingerprint(model.file).value(), "cpu", threads=1, on_lost=on_lost)

        for name, value in self._settings.items():
            self._monkeypatch.setenv(name, value)
        self._monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it
        self._stack.callback(dist.destroy_process_group)
        return Runner(path, opener=opener)


@pytest.fixture
def launch(monkeypatch):
    with ExitStack() as stack:
        yield Launch(stack, monkeypatch)


def test_torchrun_gives_the_answers_of_one_process(tiny_model, tmp_path):
    model, sampling = tiny_model("qwen35"), {"max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
    script = [
        {"op": "generate", "session": "a", "tokens": noise(300), "logprobs": 2, **sampling},
        {"op": "snapshot", "session": "a", "path": str(tmp_path / "a.snap")},
        {"op": "generate", "tokens": noise(90, seed=1), "regex": "[a-f]{9}", "max_tokens": 20, "seed": 2},
        {"op": "restore", "session": "b", "path": str(tmp_path / "a.snap")},
        {"op": "decode", "session": "b", **sampling},
        {"op": "score", "session": "b", "continuations": ["yes", "no"]},
        {"op": "logits", "session": "b", "full": True},
    ]
    script = [command | {"id": number} for number, command in enumerate(script)]

    def answers(events):
        fields = ("event", "tokens", "scores", "logits", "state", "replayed")
        return {event["id"]: [event.get(field) for field in fields] for event in events}

    _, expected = pipe(model, script)
    snapshot = (tmp_path / "a.snap").read_bytes()
    (tmp_path / "a.snap").unlink()
    command = [sys.executable, "-P", "-c", TORCHRUN, "--no-python", *serve_command(model)]
    run = subprocess.run(
        command, input=lines(*script), env=os.environ | LOOPBACK, capture_output=True, timeout=PATIENCE
    )
    assert run.returncode == 0, run.stderr.decode()
    ready, *events = map(json.loads, run.stdout.splitlines())
    assert ready["device"] == "cpu,cpu"
    assert answers(event for event in events if event["event"] != "token") == answers(expected)
    assert (tmp_path / "a.snap").read_bytes() == snapshot


def test_a_remote_shard_is_like_a_local_one_and_ends_cleanly(launch, tiny_model):
    model, lost = tiny_model("gemma3"), []
    worker = launch.worker(model)
    split = launch.lead_here(model, lost.append)
    assert_like_one_device(split, Runner(model))
    split.backend.close()
    assert worker.communicate(timeout=PATIENCE)[0] == b"" and worker.returncode == 0 and not lost


@pytest.mark.parametrize("variant", ["deepseek2", "lfm2"])
def test_state_with_an_empty_part_crosses_between_hosts(launch, tiny_model, tmp_path, variant):
    """A latent cache stores no values, and a convolution no matrices."""
    model, tokens, path = tiny_model(variant), noise(50), tmp_path / "a.snap"
    launch.worker(model)
    split, whole = launch.lead_here(model), Runner(model)
    write_snapshot(split.origin, path, Context(tokens), split.run(tokens))
    expected = whole.bits(whole.run([*tokens, 7]))
    for runner in split, whole:
        with open_snapshot(runner.origin, path) as snapshot:
            assert runner.bits(runner.run([7], runner.restore(snapshot))) == expected
    split.backend.close()


def test_other_weights_on_a_rank_are_refused(launch, tiny_model):
    worker = launch.worker(tiny_model(seed=1))
    with pytest.raises(ModelMismatch, match="rank 1"):
        launch.lead_here(tiny_model())
    worker.wait(PATIENCE)


def test_a_rank_that_dies_while_idle_gives_an_error_and_an_exit(launch, tiny_model):
    worker = launch.worker(tiny_model())
    with Daemon(tiny_model(), env=launch.environment(0)) as daemon:
        daemon.call("generate", text="Hi", max_tokens=2)
        worker.kill()
        error = daemon.next_event()
        assert (error["event"], error["code"]) == ("error", "io_error") and "rank 1" in error["message"]
        assert daemon.process.wait(PATIENCE) == 1


def test_a_rank_that_goes_silent_in_a_step_is_missed_and_then_misses_rank_0(launch, tiny_model, monkeypatch):
    worker, lost = launch.worker(tiny_model()), SimpleQueue()
    split = launch.lead_here(tiny_model(), lost.put)
    monkeypatch.setattr(link, "SILENCE_S", 1.0)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(IOFailure, match="rank 1"):
        split.run(noise(5))
    assert "rank 1" in lost.get(timeout=PATIENCE).message
    worker.send_signal(signal.SIGCONT)
    errors = worker.communicate(timeout=PATIENCE)[1]
    assert worker.returncode > 0 and b"rank 0" in errors and b"Traceback" not in errors
