"""No command, however costly, and no crowd of clients stops the daemon or keeps the others waiting for it."""

import contextlib
import json
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from wire import PATIENCE, TOKEND, Daemon, SocketPeer, serve_command

CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(6000)} | {"d6000": {}}
ENDLESSLY_FORCED = 'f: g{1000}\ng: h{1000}\nh: i{100}\ni: "aaaaaaaaaa"'
RUNAWAY_TEMPLATE = (
    "{% if runaway %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{{ messages[0].content }}"
)
HELLO = [{"role": "user", "content": "Hello"}]
# Each takes seconds or more.
SLOW = {
    "a grammar's first mask": ("generate", {"text": "x", "regex": "(a{1000}){1000}"}),
    "a later mask": ("generate", {"text": "x", "grammar": f"start: /[xy]/ /[xy]/ /[xy]/ f\n{ENDLESSLY_FORCED}"}),
    "a template": ("generate", {"messages": HELLO, "template_args": {"runaway": True}}),
    "many words": ("tokenize", {"text": "a b " * 10_000_000}),
    "long words": ("tokenize", {"text": ("x" * 2_000_000 + " ") * 10}),
    "control tokens": ("tokenize", {"messages": [{"role": "user", "content": "<|im_end|>" * 3_000_000}]}),
    "continuations": ("score", {"continuations": ["the" * 30_000] * 500}),
    "a prediction": ("decode", {"prediction": "the" * 349_000, "max_tokens": 10**6, "ignore_eos": True}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tiny_models import write_tiny_model

    path, metadata = tmp_path_factory.mktemp("model") / "m.gguf", {"tokenizer.chat_template": RUNAWAY_TEMPLATE}
    return write_tiny_model(path, "llama", context=200_000, metadata=metadata)


@pytest.fixture(scope="module")
def daemon(model):
    with Daemon(model) as running:
        running.call("prefill", session="kept", text="precious")
        serves_everyone(running)  # which starts the workers
        yield running


def serves_everyone(daemon):
    assert daemon.call("generate", messages=HELLO, regex="[0-9]{3}")["finish"] == "eos"
    assert daemon.call("logits", session="kept")["position"] > 0


@pytest.mark.parametrize("name", SLOW)
def test_others_pass_a_slow_command_and_a_cancel_ends_it(daemon, name):
    op, fields = SLOW[name]
    before = daemon.call("prefill", text="x")["state"]
    slow = daemon.send(op, session="default", **fields)
    if name == "a later mask":
        daemon.wait_for("token", slow)
    serves_everyone(daemon)
    assert daemon.call("cancel", target=slow)["found"] and daemon.wait(slow)["finish"] == "cancelled"
    assert daemon.wait(slow).get("tokens") or daemon.call("logits")["state"] == before


@pytest.mark.parametrize("name", ["a grammar's first mask", "a later mask", "a template", "many words"])
def test_a_deadline_ends_it_too(daemon, name):
    op, fields = SLOW[name]
    assert daemon.call(op, deadline_ms=300, **fields)["finish"] == "deadline"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": "x", "json_schema": {"$ref": "#/$defs/d0", "$defs": CHAIN}}, "nests too deeply"),
        ({"text": "x", "regex": "a?" * 100_000}, "512 MiB"),
        (SLOW["a later mask"][1], "cannot be enforced"),
    ],
    ids=["stack", "time or memory", "in mid-decode"],
)
def test_a_grammar_past_its_workers_limits_fails_alone(daemon, fields, named):
    error = daemon.refusal("generate", session="kept", **fields)
    assert error["code"] == "bad_request" and named in error["message"]
    serves_everyone(daemon)


def test_a_huge_message_overflows_only_if_the_template_shows_it(daemon):
    huge = {"role": "user", "content": "words " * 3_000_000}
    assert daemon.refusal("prefill", messages=[huge])["code"] == "context_overflow"
    assert daemon.call("prefill", messages=[HELLO[0] | {"unread": huge["content"]}])["position"] < 10


def test_the_json_in_a_tool_calls_arguments_has_a_limit_too(daemon):
    call = {"function": {"name": "f", "arguments": '{"a":[' + "{}," * 600_000 + "0]}"}}
    error = daemon.refusal("prefill", messages=[*HELLO, {"role": "assistant", "tool_calls": [call, call]}])
    assert error["code"] == "too_large" and "tool calls" in error["message"]


def test_constrained_decodes_leave_descriptors_for_files_and_templates(model, tmp_path):
    with Daemon(model, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))) as daemon:
        endless = [
            daemon.send("generate", text="x", regex="[a-z]+", max_tokens=10**6, ignore_eos=True) for _ in range(40)
        ]
        while len({event["id"] for event in daemon.events if event["event"] == "token"}) < 12:
            daemon.next_event()
        for _ in range(20):
            daemon.call("prefill", messages=HELLO)
            daemon.call("snapshot", path=str(tmp_path / "a.snap"))
        assert all(daemon.call("cancel", target=id)["found"] for id in endless)


# The system's own limit on threads does not apply to root.
FEW_THREADS = """
import sys, threading
from tokend.daemon.__main__ import main
def start(thread, start=threading.Thread.start):
    if threading.active_count() >= 20:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = start
main()
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="only Linux limits address space")
@pytest.mark.parametrize("scarce", ["descriptors", "address space", "threads"])
def test_a_crowd_waits_or_is_turned_away_and_those_inside_are_served(model, tmp_path, monkeypatch, scarce):
    monkeypatch.chdir(tmp_path)
    command = serve_command(model, "--listen", "s")
    if scarce == "threads":
        command[: len(TOKEND)] = [sys.executable, "-P", "-c", FEW_THREADS]
    limits = {"descriptors": (resource.RLIMIT_NOFILE, (64, 64)), "address space": (resource.RLIMIT_AS, (2 << 30,) * 2)}
    limit = (lambda: resource.setrlimit(*limits[scarce])) if scarce in limits else None
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=limit) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        assert json.loads(process.stdout.readline())["event"] == "ready"
        first = stack.enter_context(SocketPeer("s"))
        first.call("prefill", session="kept", text="precious")
        crowd = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(120)]
        for client in crowd:
            client.settimeout(PATIENCE)
            client.connect("s")
        serves_everyone(first)
        first.call("snapshot", session="kept", path="kept.snap", deadline_ms=10**6)
        assert first.call("logits", session="kept", top=275, full=True)["top"]
        greetings = []
        for client in crowd:
            with client, client.makefile("rb") as lines:
                greeting = json.loads(lines.readline())
                greetings.append(greeting.get("code", greeting["event"]))
        assert set(greetings) == ({"ready", "io_error"} if scarce == "threads" else {"ready"})
        serves_everyone(first)
