import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import pipe, serve_command

from tokend.daemon.client import Client, Disconnected
from tokend.daemon.protocol.commands import Decode, Generate, Prefill, Restore, Snapshot, Stats, Tokenize
from tokend.daemon.protocol.events import Progress
from tokend.daemon.protocol.limits import NESTING
from tokend.kernels.errors import BadModel, BadRequest, ContextOverflow, NotFound, TokendError, Unsupported

OPTIONS = ["--device", "cpu", "--threads", "1"]
CONTEXT = 1 << 17
ENDLESS = Generate(text="a", max_tokens=CONTEXT, ignore_eos=True, speculate=False)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", context=CONTEXT)


@pytest.fixture(scope="module")
def client(model):
    with Client.spawn(model, OPTIONS) as running:
        yield running


def test_it_streams_what_the_pipe_gives(client, model):
    _, [expected] = pipe(model, [{"op": "generate", "text": "Hello", "max_tokens": 20, "ignore_eos": True}])
    reply = client.submit(Generate(text="Hello", max_tokens=20, ignore_eos=True))
    tokens = list(reply)
    assert [token.token for token in tokens] == expected["tokens"]
    assert "".join(token.text for token in tokens) == reply.result().text == expected["text"]
    assert list(reply) == [] and not reply.cancel()
    assert client.ready.model.context == CONTEXT


def test_progress_is_among_the_events(client):
    events = list(client.submit(Prefill(session="long", tokens=[7, 8, 9] * 200, progress=True)).events())
    assert events and all(isinstance(event, Progress) and event.total == 600 for event in events)


def test_errors_are_exceptions_of_their_code(client):
    with pytest.raises(NotFound, match="nope"):
        client.call(Restore(name="nope"))
    with pytest.raises(BadRequest, match="temperature"):
        list(client.submit(Decode(temperature=-1)))
    with pytest.raises(ContextOverflow) as raised:
        client.call(Prefill(tokens=[1] * (CONTEXT + 1)))
    assert raised.value.details == {"needed": CONTEXT + 1, "available": CONTEXT}


def test_a_command_that_cannot_be_sent_or_read_fails_alone(client):
    with pytest.raises(UnicodeEncodeError):
        client.submit(Tokenize(text="\ud800"))
    with pytest.raises(ValueError, match="id"):
        client.submit(Stats(id=1))
    schema = {}
    for _ in range(NESTING + 1):
        schema = {"items": schema}
    with pytest.raises(TokendError, match="nest"):
        client.call(Generate(text="a", json_schema=schema))
    assert client.call(Tokenize(text="ab")).tokens[-2:] == [97, 98]


def test_cancel_keeps_the_tokens_sent(client):
    reply = client.submit(ENDLESS)
    first = next(iter(reply))
    with pytest.raises(TimeoutError):
        reply.result(timeout=0)
    assert reply.cancel()
    assert reply.result().finish == "cancelled"
    assert [token.token for token in [first, *reply]] == reply.result().tokens


def test_leaving_a_reply_cancels_it(client):
    with client.submit(ENDLESS) as reply:
        next(iter(reply))
    assert reply.result().finish == "cancelled"


def test_threads_get_their_own_answers(client):
    def stream(number):
        command = Generate(text=f"{number} " * 20, max_tokens=8, temperature=1, seed=number, ignore_eos=True)
        return [token.token for token in client.submit(command)]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(stream, range(40)))
    assert together == [stream(number) for number in range(40)]
    assert len(set(map(tuple, together))) == 40


def test_closing_finishes_what_was_sent_and_ends_the_daemon(model, tmp_path):
    with Client.spawn(model, OPTIONS) as client:
        client.submit(Prefill(text="Hello"))
        saved = client.submit(Snapshot(path=str(tmp_path / "a.snap")))
    assert saved.result(timeout=0).bytes == (tmp_path / "a.snap").stat().st_size
    with pytest.raises(ProcessLookupError):
        os.kill(client.ready.pid, 0)
    with pytest.raises(Disconnected, match="closed"):
        client.call(Stats())


def test_an_exception_abandons_what_was_sent(model):
    with pytest.raises(KeyError), Client.spawn(model, OPTIONS) as client:
        reply = client.submit(ENDLESS)
        raise KeyError
    with pytest.raises(Disconnected):
        reply.result(timeout=0)


def test_a_daemon_that_dies_wakes_whoever_waits(model):
    with Client.spawn(model, OPTIONS) as client:
        reply = client.submit(ENDLESS)
        os.kill(client.ready.pid, signal.SIGKILL)
        with pytest.raises(Disconnected):
            list(reply)
        with pytest.raises(Disconnected):
            client.call(Stats())


def test_a_start_up_error_is_raised(tmp_path):
    (tmp_path / "empty.gguf").touch()
    with pytest.raises(BadModel, match=r"empty\.gguf"):
        Client.spawn(tmp_path / "empty.gguf", OPTIONS)


def test_clients_of_a_socket_share_its_sessions(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Disconnected, match="--listen"):
        Client.connect("s")
    with subprocess.Popen(serve_command(model, "--listen", "s"), stdout=subprocess.DEVNULL) as daemon:
        try:
            while not os.path.exists("s") and daemon.poll() is None:
                time.sleep(0.01)
            with Client.connect("s") as first:
                before = first.call(Prefill(text="Hello"))
            with Client.connect("s") as second:
                after = second.call(Decode(expect=before.state, max_tokens=2, ignore_eos=True))
            assert after.position == before.position + 2
        finally:
            daemon.terminate()


READY = b'{"event":"ready","protocol":1,"version":"9","features":[],"device":"cpu","pid":1,"mood":"new",'
READY += b'"model":{"name":"m","family":"f","vocab":9,"context":9}}\n'


def test_events_and_fields_from_a_later_daemon_are_ignored():
    ours, theirs = socket.socketpair()
    theirs.sendall(b'{"event":"loading","share":0.5}\n' + READY)
    with theirs, Client(ours) as client:
        reply = client.submit(Stats())
        theirs.sendall(b'{"event":"thought","id":1}\n{"event":"token","id":1,"token":5,"text":"a","tone":3}\n')
        theirs.sendall(b'{"event":"heartbeat"}\n{"event":"done","id":1,"text":"a","extra":[]}\n')
        assert [token.text for token in reply] == [reply.result().text] == ["a"]


@pytest.mark.parametrize("line", [b"Hello", b'{"id":1}', b'{"event":"done","id":1,"text":7}'])
def test_a_line_that_is_no_event_is_not_ignored(line):
    ours, theirs = socket.socketpair()
    with theirs, pytest.raises(Unsupported, match="not an event"):
        theirs.sendall(line + b"\n")
        Client(ours)


def test_it_does_not_import_numpy():
    check = "import sys, tokend.daemon.client; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", check]).returncode == 0
