"""Long answers, clients and daemons that go away, the server's own end, and models that lack something."""

import contextlib
import http.client
import os
import signal
import subprocess

import pytest
from blueprints import VOCAB, _tokenizer
from http_models import FUNCTIONS, SILENT, USER
from http_server import HttpServer, events_of, eventually
from tiny_models import write_tiny_model
from wire import PATIENCE, TOKEND

from tokend.daemon.http import limits

BODIES = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "x"},
    "/v1/responses": {"input": "x"},
    "/v1/messages": {"messages": USER},
}
HEARTBEATS = dict(zip(BODIES, (b": waiting", b": waiting", b"response.in_progress", b"ping"), strict=True))
CHAT, SHORT = "/v1/chat/completions", {"messages": USER, "max_tokens": 1}
QUICK_HEARTBEAT = {"exchange.HEARTBEAT_SECONDS": 0.05}


@pytest.fixture(scope="module")
def server(endless):
    with HttpServer("--model", endless, constants=QUICK_HEARTBEAT) as running:
        yield running
        assert "Traceback" not in running.stderr()


def until_running(daemon, count):
    eventually(lambda: daemon.call("stats")["running"] == count)


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_stream_has_heartbeats_and_a_client_that_leaves_cancels_its_work(server, path):
    with server.daemon() as daemon:
        connection = server.send(path, BODIES[path] | SILENT | {"stream": True})
        response = connection.getresponse()
        for _ in range(4):
            eventually(lambda: HEARTBEATS[path] in response.readline())
        until_running(daemon, 1)
        connection.close()
        until_running(daemon, 0)


def test_a_long_prefill_keeps_an_unstreamed_answer_alive_until_its_client_leaves(server):
    with server.daemon() as daemon:
        connection = server.send("/v1/completions", {"prompt": "z" * 190_000, "n": 3})
        response = connection.getresponse()
        assert (response.status, response.read(3)) == (200, b"   ")
        response.close()
        connection.close()
        until_running(daemon, 0)
        assert daemon.call("stats")["sessions"] == {}


def test_requests_with_many_choices_that_nobody_reads_leave_room_for_others(server):
    with server.daemon() as daemon:
        unread = [server.send(CHAT, BODIES[CHAT] | SILENT | {"n": 128, "stream": True}) for _ in range(5)]
        until_running(daemon, len(unread) + limits.SPARE_LANES)
        assert len(server.fetch(CHAT, SHORT | {"n": 3})[1]["choices"]) == 3
        for connection in unread:
            connection.close()
        until_running(daemon, 0)
        with contextlib.closing(server.send(CHAT, BODIES[CHAT] | SILENT | {"n": 128})):
            until_running(daemon, limits.CHOICES_AT_ONCE)
        until_running(daemon, 0)


def test_choices_that_wait_for_a_lane_get_their_own_answers_and_are_refused_early(server):
    prompts, fields = [[token] for token in range(40, 80)], {"max_tokens": 4, "temperature": 1, "seed": 1}
    choices = server.fetch("/v1/completions", {"prompt": prompts, **fields})[1]["choices"]
    with server.daemon() as daemon:
        expected = [daemon.call("generate", tokens=prompt, **fields)["text"] for prompt in prompts]
    assert [choice["text"] for choice in choices] == expected
    status, answer = server.fetch("/v1/completions", {"prompt": [*prompts, [10**6]], "stream": True, **fields})
    assert status == 400 and answer["error"]["param"].startswith("prompt")


def test_an_answer_after_heartbeats_is_still_json(server):
    answer = server.openai().chat.completions.create(model="m", messages=USER, max_tokens=1000, extra_body=SILENT)
    assert answer.usage.completion_tokens == 1000


def test_a_daemon_that_dies_fails_its_answers_visibly_and_is_replaced(endless):
    with HttpServer("--model", endless, constants=QUICK_HEARTBEAT) as server:
        streams = [server.send(path, body | SILENT | {"stream": True}).getresponse() for path, body in BODIES.items()]
        whole = server.send(CHAT, BODIES[CHAT] | SILENT).getresponse()
        with server.daemon() as daemon:
            os.kill(daemon.ready["pid"], signal.SIGKILL)
        chat, completion, response, message = (events_of(stream.read())[-1] for stream in streams)
        assert chat == completion and chat["error"]["code"] == "daemon_lost"
        assert (response["type"], response["response"]["error"]["code"]) == ("response.failed", "server_error")
        assert (message["type"], message["error"]["type"]) == ("error", "api_error")
        with pytest.raises(http.client.IncompleteRead):
            whole.read()
        assert server.fetch(CHAT, SHORT)[0] == 200

        subprocess.run([*TOKEND, "stop"], env=server.env, check=True, timeout=PATIENCE)
        assert server.fetch(CHAT, SHORT)[0] == 200


def test_an_unused_daemon_idles_out_and_comes_back(endless):
    with HttpServer("--model", endless, "--idle-exit", 0.5, constants={"daemons.LINGER_SECONDS": 0.1}) as server:
        for _ in range(2):
            assert server.fetch(CHAT, SHORT)[0] == 200
            eventually(lambda: not server.sockets())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_answers_and_the_server(endless, number):
    with HttpServer("--model", endless, constants=QUICK_HEARTBEAT) as server, server.daemon() as daemon:
        server.connect().sendall(b"POST /infill HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        stream = server.send(CHAT, BODIES[CHAT] | SILENT | {"stream": True}).getresponse()
        server.process.send_signal(number)
        assert events_of(stream.read())[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(PATIENCE) == 128 + number and "Traceback" not in server.stderr()
        until_running(daemon, 0)


def test_a_models_advice_gives_the_defaults_and_what_it_lacks_is_said(tmp_path):
    template = "{% for m in messages[-3:] if m.role == 'user' %}{{ m.content }}{% endfor %}"
    metadata = {"general.sampling.temp": 3.0, "general.sampling.top_k": 30, "tokenizer.chat_template": template}
    spellings = [token.replace("fim_", "no_") for token in _tokenizer(VOCAB)["tokenizer.ggml.tokens"]]
    model = write_tiny_model(tmp_path / "poor.gguf", "llama", metadata=metadata | {"tokenizer.ggml.tokens": spellings})
    with HttpServer("--model", model) as server, server.daemon() as daemon:
        sampled = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
        for given, meant in (
            ({}, {"temperature": 3, "top_k": 30}),
            ({"top_k": 0}, {"temperature": 3}),
            ({"temperature": 0}, {}),
        ):
            text = server.fetch("/v1/completions", {"prompt": "x", **sampled, **given})[1]["choices"][0]["text"]
            assert text == daemon.call("generate", text="x", **sampled, **meant)["text"]

        def refused(path, **fields):
            status, answer = server.fetch(path, fields | {"stream": True})
            return status, answer["error"]["param"]

        tools = [{"type": "function", "function": FUNCTIONS[0]}]
        assert refused(CHAT, messages=USER, tools=tools) == (400, "tools")
        turn = [{"role": "assistant", "content": "No."}, *USER]
        assert refused(CHAT, messages=[*USER, *turn, *turn]) == (400, "messages[0]")
        assert "`messages[1]`, an earlier" in server.fetch(CHAT, SHORT | {"messages": USER + turn})[1]["warnings"][0]
        assert refused("/v1/responses", instructions="Hm.", input=[*USER, *turn, *turn]) == (400, "instructions")
        results = [{"type": "tool_result", "tool_use_id": id, "content": "Low."} for id in "ab"]
        blocks = {"messages": [*USER, turn[0], {"role": "user", "content": results}, *turn], "system": "Hm."}
        counted = server.fetch("/v1/messages/count_tokens", blocks)[1]
        assert counted["warnings"][0].endswith("system, messages[0], messages[1], messages[3]")
        assert refused("/v1/completions", prompt="a", suffix="b") == (400, "suffix")
        forced = server.fetch(CHAT, {"messages": USER, "tools": tools, "tool_choice": "required", "max_tokens": 1})[1]
        assert "cannot show `tools`" in forced["warnings"][0]
        infill = server.fetch("/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 1})[1]
        assert "did not see `input_suffix`" in infill["warnings"][0]
