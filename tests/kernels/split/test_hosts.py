"""Real ranks in real processes, with every socket on loopback or in network namespaces of the test's own."""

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
from programs import require
from wire import PATIENCE, Daemon, lines, pipe, serve_command

from tokend.daemon.storage.snapshots import Context, open_snapshot, write_snapshot
from tokend.kernels.errors import IOFailure, ModelMismatch
from tokend.kernels.split import hosts, link, meeting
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

# Two hosts, whose own names point to loopback as Debian's do. Their namespaces end with the script.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
printf '127.0.0.1 localhost\\n127.0.1.1 debian\\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
hostname debian
ip netns add other
ip link add near type veth peer name far netns other
ip address add 10.0.0.1/24 dev near
ip -n other address add 10.0.0.2/24 dev far
for link in lo near; do ip link set $link up; done
for link in lo far; do ip -n other link set $link up; done
torchrun="-P -m torch.distributed.run --nnodes 2 --master-addr 10.0.0.1 --no-python"
ip netns exec other "$1" $torchrun --node-rank 1 "$@" </dev/null &
"$1" $torchrun --node-rank 0 "$@"
wait $!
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

    def set_ranks(self, count):
        self._settings["WORLD_SIZE"] = str(count)

    def worker(self, model, rank=1):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self._stack.enter_context(subprocess.Popen(serve_command(model), env=self.environment(rank), **pipes))
        self._stack.callback(process.kill)
        return process

    def lead_here(self, path, on_lost=None):
        """Makes this process rank 0."""

        def opener(model):
            return hosts.lead(model.graph, Fingerprint(model.file).value(), "cpu", threads=1, on_lost=on_lost)

        for name, value in self._settings.items():
            self._monkeypatch.setenv(name, value)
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


def test_two_hosts_find_each_other_whatever_their_names_resolve_to(tiny_model):
    require("ip")
    namespaces = [require("unshare"), "--map-root-user", "--net", "--mount", "--uts", "--pid", "--kill-child"]
    if (tried := subprocess.run([*namespaces, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this system allows no namespaces: {tried.stderr}")
    script = [{"op": "generate", "tokens": noise(1500), "max_tokens": 4, "logprobs": 1}, {"op": "logits", "full": True}]
    script = [command | {"session": "default"} for command in script]
    command = [*namespaces, "--mount-proc", "sh", "-c", TWO_HOSTS, "sh", *serve_command(tiny_model())]
    run = subprocess.run(command, input=lines(*script), capture_output=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr.decode()
    ready, *_, last = map(json.loads, run.stdout.splitlines())
    assert ready["device"] == "cpu,cpu" and last["logits"] == pipe(tiny_model(), script)[1][-1]["logits"]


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


def test_of_three_ranks_the_frozen_one_is_blamed(launch, tiny_model, monkeypatch):
    model, lost = tiny_model(layers=4), SimpleQueue()
    launch.set_ranks(3)
    _, frozen = launch.worker(model, 1), launch.worker(model, 2)
    split = launch.lead_here(model, lost.put)
    assert_like_one_device(split, Runner(model))
    monkeypatch.setattr(link, "SILENCE_S", 3 * link.HEARTBEAT_S)
    split.run(noise(5))  # so that both links wait under the shorter limit
    frozen.send_signal(signal.SIGSTOP)
    assert "rank 2 said nothing" in lost.get(timeout=PATIENCE).message
    assert split.backend.parts[1].shard.state.default_budget() > 0  # its neighbour still answers
    split.backend.close()


def test_a_rank_that_never_starts_is_named(launch, tiny_model, monkeypatch):
    monkeypatch.setattr(meeting, "JOIN_S", 2)
    with pytest.raises(IOFailure, match="rank 1 did not arrive"):
        launch.lead_here(tiny_model())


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
