"""`serve --listen`: several clients on a Unix socket."""

import contextlib
import json
import socket
import stat
import subprocess
import time

import pytest
from wire import ENDLESS, PATIENCE, SocketPeer, lines, pipe, serve_command

PATH = "t.sock"  # relative, since a test's folder may be too long for a socket's address
SHORT = {"op": "generate", "text": "x", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_model(context=200_000)


@contextlib.contextmanager
def listening(model, *flags):
    command = serve_command(model, "--listen", PATH, *flags)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, umask=0) as process:
        try:
            assert json.loads(process.stdout.readline())["event"] == "ready"
            process.stdout.close()  # which a listening daemon does not mind
            yield process
        finally:
            process.kill()


def connected():
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE)
    client.connect(PATH)
    return client


def test_clients_share_sessions_but_not_ids(model):
    with listening(model), SocketPeer(PATH) as one, SocketPeer(PATH) as other:
        assert one.ready == other.ready
        state = one.call("prefill", text="x")["state"]
        assert other.call("logits")["state"] == state
        one.wait_for("token", one.send("generate", id="same", **ENDLESS))
        assert not other.call("cancel", target="same")["found"]
        assert other.call(id="same", **SHORT)["finish"] == "length" and len(other.sent_for("token", "same")) == 3
        assert one.call("cancel", target="same")["found"]


def test_a_client_that_only_stops_writing_gets_its_answers(model):
    with listening(model), connected() as client:
        client.sendall(lines(SHORT, SHORT).rstrip())
        client.shutdown(socket.SHUT_WR)
        events = [json.loads(line)["event"] for line in client.makefile("rb")]
    assert sorted(events) == ["done"] * 2 + ["ready"] + ["token"] * 6


@pytest.mark.parametrize("half_closed_first", [False, True])
def test_a_lost_clients_work_is_cancelled(model, half_closed_first):
    with listening(model), SocketPeer(PATH) as survivor:
        state = survivor.call("prefill", text="x")["state"]
        with SocketPeer(PATH) as lost:
            lost.send("prefill", tokens=list(range(200)) * 900)
            lost.send("prefill", text="queued")
            lost.call("stats")
            if half_closed_first:
                lost.socket.shutdown(socket.SHUT_WR)
        assert survivor.call("logits")["state"] == state


def test_a_client_that_reads_nothing_stalls_neither_others_nor_a_shutdown(model):
    with listening(model) as process, connected() as deaf, SocketPeer(PATH) as lively:
        deaf.sendall(lines({"op": "generate", "logprobs": 275, **ENDLESS}))
        assert len(lively.call(**SHORT | {"max_tokens": 300})["tokens"]) == 300
        lively.call("shutdown")
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("how", "status"), [("shutdown", 0), ("signal", 143)])
def test_the_socket_is_private_and_is_removed_at_exit(model, tmp_path, how, status):
    with listening(model) as process, SocketPeer(PATH):
        assert stat.S_IMODE((tmp_path / PATH).stat().st_mode) == 0o600
        if how == "signal":
            process.terminate()
        else:
            with connected() as client:
                client.sendall(lines({"op": "shutdown"}))  # and leaves without waiting
        assert process.wait(PATIENCE) == status and not list(tmp_path.iterdir())


def test_a_live_socket_is_left_alone_and_a_stale_one_replaced(model, tmp_path):
    with listening(model):
        run, [error] = pipe(model, b"", "--listen", PATH)
        assert (run.returncode, error["code"]) == (2, "io_error") and "in use" in error["message"]
        with SocketPeer(PATH) as client:
            client.call("stats")
    assert (tmp_path / PATH).is_socket()
    with listening(model) as process, SocketPeer(PATH) as client:
        assert client.ready["pid"] == process.pid


@pytest.mark.parametrize("path", ["notes.txt", "absent/t.sock", "x" * 200])
def test_a_path_that_cannot_be_a_socket_is_named(model, tmp_path, path):
    (tmp_path / "notes.txt").write_text("keep")
    run, [error] = pipe(model, b"", "--listen", path)
    assert (run.returncode, error["code"]) == (2, "io_error") and path in error["message"]
    assert (tmp_path / "notes.txt").read_text() == "keep"


def test_it_leaves_when_idle_but_not_while_a_client_is_connected(model, tmp_path):
    with listening(model, "--idle-exit", 1) as process:
        with SocketPeer(PATH) as client:
            time.sleep(1.3)
            client.call(**SHORT)
        assert process.wait(PATIENCE) == 0 and not list(tmp_path.iterdir())
