"""Who may use the server, what a request cannot make it do, and its limits."""

import asyncio
import json
import shutil
import socket
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest
from http_models import SNORING, USER
from http_server import HttpServer, eventually
from starlette.responses import Response
from wire import PATIENCE, TOKEND

from tokend.daemon.http import limits
from tokend.daemon.http.guard import Guard

CHAT = "/v1/chat/completions"
BODY = {"messages": USER, "max_tokens": 1}
KEY = "open-sesame"
PAGE = "http://localhost:3000"


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost:{port}", "LOCALHOST", "[::1]:{port}", "127.0.0.2:9")),
        *(("Host", host, 403) for host in ("page.example", "localhost.page.example:{port}", "127.0.0.1.page.example")),
        *(("Host", host, 403) for host in ("page.example@localhost", "0.0.0.0:{port}", "")),
        *(("Origin", origin, 200) for origin in ("http://127.0.0.1:{port}", "http://localhost:{port}")),
        *(
            ("Origin", origin, 403)
            for origin in ("https://page.example", "http://page.example:{port}", "null", PAGE, "")
        ),
    ],
)
def test_a_web_page_cannot_use_it(server, header, value, status):
    assert server.fetch(CHAT, BODY, {header: value.format(port=server.address[1])})[0] == status


def test_a_key_is_required_in_either_header_and_an_origin_can_be_admitted(thinker):
    with HttpServer("--model", thinker, "--allow-origin", PAGE, env={"TOKEND_API_KEY": KEY}) as server:
        assert server.openai(KEY).models.list().data[0].id == server.anthropic(KEY).models.list().data[0].id
        with pytest.raises(openai.AuthenticationError):
            server.openai(KEY[:-1]).models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic(KEY + "!").models.list()
        assert [server.fetch(path)[0] for path in ("/health", "/v1/models", "/nothing")] == [200, 401, 401]
        assert server.fetch(CHAT, BODY, {"Authorization": "Bearer \xe9"})[0] == 401
        with server.daemon() as daemon:
            assert KEY.encode() not in Path(f"/proc/{daemon.ready['pid']}/environ").read_bytes()

        asking = {
            "Origin": PAGE,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        for method, headers in ("OPTIONS", asking), ("POST", {"Origin": PAGE, "x-api-key": KEY}):
            response = server.send(CHAT, BODY, headers, method).getresponse()
            assert (response.status, response.headers["access-control-allow-origin"]) == (200, PAGE)
        assert server.fetch(CHAT, BODY, {"Origin": "http://localhost:3001", "x-api-key": KEY})[0] == 403


def test_beyond_loopback_any_host_name_will_do_but_only_with_the_key():
    def status(**headers):
        sent = []

        async def send(message):
            sent.append(message)

        pairs = [(name.encode(), value.encode()) for name, value in {"host": "box.example", **headers}.items()]
        scope = {"type": "http", "path": CHAT, "headers": pairs}
        asyncio.run(Guard(Response(), KEY, [], public=True)(scope, None, send))
        return sent[0]["status"]

    key = {"authorization": f"bearer {KEY}"}
    assert (status(), status(**key), status(origin="http://box.example", **key)) == (401, 200, 403)


def test_it_refuses_to_start_with_a_clear_reason(server, tmp_path):
    (tmp_path / "empty").write_text("\n")
    for flags, words in [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--port", server.address[1]], "Address already in use"),
        (["--api-key", KEY], "unrecognized arguments"),
        (["--api-key-file", tmp_path / "empty"], "the API key must be"),
        (["--api-key-file", tmp_path / "absent"], "No such file"),
        (["--allow-origin", "*"], "one origin"),
        (["--model", tmp_path / "absent.gguf"], "absent.gguf"),
    ]:
        command = [*TOKEND, "http", "--port", "0", *map(str, flags)]
        run = subprocess.run(command, env=server.env, capture_output=True, text=True, timeout=PATIENCE)
        assert run.returncode == 2 and words in run.stderr and run.stderr.count("\n") == 1


def test_it_listens_on_the_loopback_of_ipv6_with_a_key_from_a_file(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    (tmp_path / "key").write_text(KEY + "\n")
    with HttpServer("--host", "::1", "--api-key-file", tmp_path / "key") as server:
        assert [server.fetch("/v1/models", None, {"x-api-key": key})[0] for key in (KEY, "")] == [200, 401]


def test_a_request_names_only_models_that_are_here_and_never_a_path(thinker, tiny_model, tmp_path):
    (tmp_path / "tokend").mkdir()
    other = shutil.copy(tiny_model("qwen3"), tmp_path / "other.gguf")
    settings = f'model = "deep"\n[aliases]\ndeep = "{thinker}"\nplain = "{other}"\n'
    (tmp_path / "tokend" / "config.toml").write_text(settings)
    env = {"XDG_CONFIG_HOME": str(tmp_path), "TOKEND_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    with HttpServer(env=env | {"HF_HOME": str(tmp_path / "hub"), "OLLAMA_MODELS": str(tmp_path / "ollama")}) as server:
        client = server.openai()
        assert {model.id for model in client.models.list()} == {"deep", "plain"} and server.sockets() == []
        assert client.models.retrieve("plain").id == "plain"
        for name in (str(thinker), f"../{thinker.name}", "owner/repo", "owner/repo:Q8_0", "\0", "z" * 100_000):
            status, answer = server.fetch(CHAT, BODY | {"model": name})
            assert (status, answer["error"]["code"]) == (404, "model_not_found") and len(
                answer["error"]["message"]
            ) < 999
        assert server.sockets() == []
        assert [server.fetch(CHAT, BODY | {"model": name})[1]["model"] for name in ("plain", None)] == ["plain", "deep"]
        assert len(server.sockets()) == 2


def test_fields_of_the_protocol_do_not_pass_through(server, daemon, tmp_path):
    fields = {"op": "snapshot", "path": str(tmp_path / "x"), "session": "stolen", "append": True}
    status, answer = server.fetch(CHAT, BODY | fields)
    assert status == 200 and "`op`, `path`, `session`" in answer["warnings"][0]
    server.fetch("/v1/messages/count_tokens", BODY)
    server.fetch("/v1/completions", {"prompt": [1, 2], "echo": True, "logprobs": 1, "max_tokens": 1})
    assert daemon.call("stats")["sessions"] == {} and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(b"", 400, id="empty"),
        pytest.param(b"[]", 400, id="a list"),
        pytest.param(b'{"messages": "\xff"}', 400, id="not UTF-8"),
        pytest.param(b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, id="a lone surrogate"),
        pytest.param(b'{"temperature": NaN}', 400, id="NaN"),
        pytest.param(b'{"a": %b}' % (b"[" * 5000 + b"]" * 5000), 400, id="too deep to parse"),
        pytest.param(BODY | {"json_schema": json.loads('{"a":' * 200 + "1" + "}" * 200)}, 413, id="too deep to send"),
        pytest.param(b'{"a": [%b0]}' % (b"0," * limits.BODY_VALUES), 413, id="too many values"),
        pytest.param(BODY | {"user": "z" * limits.BODY_BYTES}, 413, id="too long"),
        pytest.param([b" " * limits.MIB] * 17, 413, id="too long, in chunks"),
        pytest.param(BODY | {"user": "z" * limits.MIB, "n": 100}, 413, id="too many copies"),
    ],
)
def test_a_bad_body_is_refused_in_the_dialects_shape(server, body, status):
    got, answer = server.fetch(CHAT, iter(body) if isinstance(body, list) else body)
    assert got == status and answer["error"]["type"] == "invalid_request_error"


def test_a_client_that_will_close_the_connection_still_learns_why_its_large_body_was_refused(server):
    body, closing = b" " * (2 * limits.BODY_BYTES), {"Connection": "close"}
    assert server.fetch(CHAT, body, closing)[0] == 413
    assert server.fetch(CHAT, body, closing | {"Origin": "https://page.example"})[0] == 403


def test_a_body_may_begin_with_a_byte_order_mark(server):
    assert server.fetch(CHAT, json.dumps(BODY).encode("utf-8-sig"))[0] == 200


def test_routes_that_do_not_exist_say_so(server):
    assert [server.fetch(path, {})[0] for path in ("/v1/snapshot", "/v1/models")] == [404, 405]
    assert server.fetch("/v1/messages/batches", {})[1]["error"]["type"] == "not_found_error"


def closed(connection):
    """Reads to the end. A connection that stays open times out, which fails the test."""
    try:
        while connection.recv(1 << 16):
            pass
    except ConnectionResetError:
        pass
    return True


def test_endless_headers_are_cut_off(server):
    connection = server.connect()
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"z" * limits.HEADER_BYTES)
    assert connection.recv(12) == b"HTTP/1.1 400"


HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def test_silent_and_slow_senders_hold_nothing_up(server):
    for start in (b"", b"POST /v1", HEAD % 99 + b"{") * 70:
        server.connect().sendall(start)
    assert server.fetch(CHAT, BODY)[0] == 200


def test_slow_senders_and_stalled_readers_are_dropped(endless):
    constants = {"limits.REQUEST_SECONDS": 3, "limits.STALL_SECONDS": 1}
    with HttpServer("--model", endless, constants=constants) as server, server.daemon() as daemon:
        senders = [server.connect() for _ in range(3)]
        senders[1].sendall(b"POST /v1")
        senders[2].sendall(HEAD % 99 + b"{")
        body = json.dumps({"prompt": "x", "n": 32, "logprobs": 20, "stream": True, **SNORING}).encode()
        reader = server.connect()
        reader.sendall(HEAD % len(body) + body)
        assert reader.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not daemon.call("stats")["running"])
        assert all(map(closed, [*senders, reader])) and "Traceback" not in server.stderr()
