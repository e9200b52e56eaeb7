"""Whatever is done to a command, it ends once, in `done` or a clear error, and the daemon goes on."""

import copy
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wire import Daemon

from tokend.daemon.protocol import commands
from tokend.daemon.protocol.schema import protocol_schema

CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "template_args": {"a": 1},
}
SAMPLING = {"max_tokens": 3, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "logprobs": 1}
PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "penalty_window": 4}
SEEDS = [
    {"op": "prefill", "text": "abc", "append": True, "progress": True, "priority": "background", "deadline_ms": 1e5},
    {"op": "generate", "max_tokens": 2, **CHAT},
    {"op": "generate", "infill": {"prefix": "a", "files": [{"name": "n", "text": "t"}]}, "max_lines": 1, **SAMPLING},
    {"op": "decode", "logit_bias": {"5": 1}, "stop": ["a"], "prediction": [1, 2], **SAMPLING, **PENALTIES},
    {"op": "decode", "json_schema": {"type": "array", "items": {"enum": [1]}}, "heal": True, "max_tokens": 3},
    {"op": "decode", "regex": "a+", "constraint_from": 3, "min_indent": 1, "max_tokens": 3},
    {"op": "decode", "choices": ["a", "b"]},
    {"op": "snapshot", "name": "n", "ttl_s": 9},
    {"op": "restore", "name": "n"},
    {"op": "rewind", "position": 1},
    {"op": "logits", "top": 2, "full": True},
    {"op": "score", "continuations": ["a", [1, 2]]},
    {"op": "tokenize", "tokens": [1, 2]},
    {"op": "detokenize", "tokens": [200, 65]},
    {"op": "drop", "name": "n"},
    {"op": "cancel", "target": "x"},
    {"op": "stats"},
]
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 0.5, 2.0, 274, 275, 2**31, 2**53, 2**64, -(2**70), 1e-320, 1e-30, 1e6, -1e6),
    *(1e30, -1e30, 1e308, float("nan"), float("inf"), "", "a", "\0", "\ud800", "<|im_end|>", "é" * 99, "{{ x"),
    *([], [[]], [None], [0], [""], [{}], {}, {"": ""}, {"0": 1e30}),
]
FIELDS = [name for name in commands.Generate.__struct_fields__ if name not in ("id", "session")]


def slots(value):
    """Each (container, key) in a command."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@st.composite
def mutated(draw):
    command = copy.deepcopy(draw(st.sampled_from(SEEDS)))
    for _ in range(draw(st.integers(1, 2))):
        container, key = draw(st.sampled_from([*slots(command), (command, draw(st.sampled_from(FIELDS)))]))
        container[key] = copy.deepcopy(draw(st.sampled_from(ODD_VALUES)))
    return command


@pytest.fixture(scope="module")
def daemon(tiny_model, tmp_path_factory):
    with (
        (tmp_path_factory.mktemp("log") / "stderr").open("wb") as log,
        Daemon(tiny_model(), "--ctx", 400, stderr=log) as running,
    ):
        yield running


EVENTS = jsonschema.Draft202012Validator({"$ref": "#/$defs/Event", "$defs": protocol_schema()["$defs"]})


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(command=mutated())
def test_a_mutated_command_is_answered_and_an_error_changes_nothing(daemon, command):
    state = daemon.call("prefill", text="xyz")["state"]
    final = daemon.wait(daemon.send(**command))
    EVENTS.validate(final)
    if final["event"] == "error":
        assert final["code"] != "internal", json.dumps(final)
        assert daemon.call("logits", top=0)["state"] == state
