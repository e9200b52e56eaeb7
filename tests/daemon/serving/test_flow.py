"""Floods and slow readers."""

import itertools
import json
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import wire
from wire import ENDLESS, PATIENCE, Daemon, lines, pipe, serve_command

from tokend.daemon.protocol import limits
from tokend.daemon.serving.daemon_io import Outbox

linux_only = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's counters")


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(context=200_000)


# A daemon that is put aside just after each event has left it.
STALLING = """
import time
from tokend.daemon.__main__ import main
from tokend.daemon.serving.daemon_io import Outbox
send = Outbox.send
Outbox.send = lambda *arguments: (send(*arguments), time.sleep(0.05))[0]
main()
"""


def test_an_id_is_free_as_soon_as_its_done_can_be_read(model, monkeypatch):
    monkeypatch.setattr(wire, "TOKEND", [sys.executable, "-P", "-c", STALLING])
    with subprocess.Popen(serve_command(model), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        watchdog = threading.Timer(PATIENCE, daemon.kill)
        watchdog.start()
        try:
            events = map(json.loads, daemon.stdout)
            assert next(events)["event"] == "ready"
            for _ in range(3):
                os.write(daemon.stdin.fileno(), lines({"op": "prefill", "id": 0, "text": "x"}))
                assert next(events)["event"] == "done"
        finally:
            watchdog.cancel()
            daemon.kill()


def peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_cancel_gets_through_ten_thousand_waiting_lines(model):
    with Daemon(model) as daemon:
        blocker = daemon.send("generate", session="default", **ENDLESS)
        daemon.write(lines(*({"op": "decode", "id": f"q{index}", "max_tokens": 9999} for index in range(10_000))))
        assert daemon.call("cancel", target="q9999")["found"]
        assert daemon.wait("q9999")["finish"] == "cancelled" and not daemon.sent_for("done", blocker)
        assert daemon.call("generate", text="x", max_tokens=1, priority="interactive")["position"] == 2


@linux_only
def test_the_tokens_of_one_step_leave_in_one_write(model):
    """A socket of packets keeps the writes apart. A prediction's first four tokens are always tried together."""
    command = {"op": "generate", "text": "x", "max_tokens": 6, "ignore_eos": True}
    _, [plain] = pipe(model, [command])
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            script = lines(command | {"prediction": plain["tokens"]})
            subprocess.run(serve_command(model), input=script, stdout=theirs, timeout=PATIENCE, check=True)
        writes = [list(map(json.loads, packet.splitlines())) for packet in iter(lambda: ours.recv(1 << 16), b"")]
    *_, last_step, _done = writes
    assert [event["token"] for event in last_step[-5:]] == plain["tokens"][1:]


def test_a_whole_script_may_be_written_before_anything_is_read(model):
    """Its answers pass the size at which commands pause, and its errors fill a stderr that nobody reads."""
    script = [{"op": "prefill", "text": "x"}] + [{"op": "logits", "full": True}, {"op": "nap"}] * 2000
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(serve_command(model), **pipes) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        process.stdin.write(lines(*script))
        process.stdin.close()
        output = process.stdout.read()
        watchdog.cancel()
    assert len(output) > 2 * limits.CONGESTED_BYTES and process.returncode == 1
    assert sorted(json.loads(line)["line"] for line in output.splitlines()[1:]) == list(range(1, len(script) + 1))


@linux_only
@pytest.mark.parametrize(
    "command",
    [
        {"op": "logits", "top": 275},
        {"op": "score", "continuations": [[270] * 50_000]},
        {"op": "prefill", "text": "word " * 100_000},
        {"op": "stats", "id": "x" * 4000},
    ],
    ids=["small", "tokens", "text", "answered-at-once"],
)
def test_a_flood_from_a_client_that_never_reads_is_held_back(model, command):
    with subprocess.Popen(serve_command(model), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdout.readline()
            process.stdin.write(lines({"op": "generate", "session": "default", **ENDLESS}))
            before, written, flood = peak_memory(process), 0, lines(command) * 50
            os.set_blocking(process.stdin.fileno(), False)
            while select.select([], [process.stdin], [], 1)[1]:
                start = written % len(flood)
                written += process.stdin.write(flood[start : start + 65536]) or 0
                assert written < min(2 * limits.PENDING_BYTES, 3 * limits.PENDING_COMMANDS * len(flood) / 50)
            assert peak_memory(process) - before < 2 * limits.PENDING_BYTES
        finally:
            process.kill()


@linux_only
def test_an_overlong_line_is_refused_before_it_ends_and_is_not_kept(model):
    with Daemon(model) as daemon:
        before = peak_memory(daemon.process)
        daemon.write(b'{"op":"prefill","id":"big","text":"')
        for _ in range(3 * limits.LINE_BYTES // limits.MIB):
            daemon.write(b"x" * limits.MIB)
        assert daemon.wait("big")["code"] == "too_large"
        daemon.write(b'"}\n{"op":"stats"}\n')
        assert daemon.next_event()["line"] == 2 and peak_memory(daemon.process) - before < 2 * limits.LINE_BYTES


@pytest.mark.parametrize("blocking", [True, False])
def test_an_outbox_never_waits_and_keeps_its_order(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    outbox = Outbox(writing)
    parts = [bytes([index % 256]) * (index * 37 % 9000) for index in range(300)]
    for part in parts:
        outbox.send(part)
    assert outbox.unsent > limits.MIB
    with open(reading, "rb") as reader:
        assert reader.read(sum(map(len, parts))) == b"".join(parts)
    outbox.send(b"to nobody")
    outbox.flush()
    os.close(writing)
    assert outbox.lost and outbox.unsent == 0


@pytest.fixture
def packets():
    """A descriptor to write to, and a function that gives the next write whole."""
    writing, reading = socket.socketpair(type=socket.SOCK_SEQPACKET)
    reading.settimeout(PATIENCE)
    with writing, reading:
        yield writing.fileno(), lambda: reading.recv(1 << 20)


@linux_only
def test_a_corked_outbox_joins_short_writes_in_their_order(packets):
    descriptor, receive = packets
    outbox, long = Outbox(descriptor), bytes(select.PIPE_BUF - 1)
    outbox.cork()
    outbox.send_soon(b"a")
    outbox.send(b"b")
    assert receive() == b"ab"
    for part in b"c", b"d", long, b"e":
        outbox.send_soon(part)
    outbox.uncork()
    outbox.send_soon(b"f")
    assert [receive() for _ in range(3)] == [b"cd", long + b"e", b"f"]
    outbox.abandon()


@linux_only
def test_the_tokens_of_one_tick_share_a_write(model, packets):
    descriptor, receive = packets
    commands = [{"op": "generate", "id": id, **ENDLESS} for id in range(3)]
    with subprocess.Popen(serve_command(model), stdin=subprocess.PIPE, stdout=descriptor) as daemon:
        try:
            os.write(daemon.stdin.fileno(), lines(*commands))
            writes = (sorted(json.loads(line).get("id") for line in receive().splitlines()) for _ in itertools.count())
            next(ids for ids in writes if 2 in ids)
            # Not every time, because a token may wait for the end of its character.
            assert [0, 1, 2] in itertools.islice(writes, 10)
        finally:
            daemon.kill()
