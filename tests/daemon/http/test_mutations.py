"""A value of any type, anywhere in a request, gets an answer or a refusal, and never a fault."""

import copy
import random

import pytest
from http_models import FUNCTIONS, PORT, USER

TEXT = [{"type": "text", "text": "a"}]
SAMPLING = {"max_tokens": 1, "seed": 1, "temperature": 1, "stop": ["a"], "logit_bias": [[1, False]], "stream": True}
NAMED = {"type": "function", "name": "tide"}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "4"},
        ],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": {}}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}},
        "reasoning": {"effort": "low"},
        "prediction": {"content": TEXT},
        "chat_template_kwargs": {"a": 1},
    },
    "/v1/completions": {
        "prompt": ["a", [1]],
        "echo": True,
        "logprobs": 1,
        "n": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": PORT}},
    },
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT, "encrypted_content": "a"},
            {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}", "status": "completed"},
            {"type": "function_call_output", "call_id": "a", "output": TEXT},
        ],
        "tools": [NAMED, {"type": "namespace", "name": "sea", "tools": [NAMED]}],
        "tool_choice": NAMED,
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            *USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "tide", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
        ],
        "tools": [{"name": FUNCTIONS[0]["name"], "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "tide"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    },
    "/infill": {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"filename": "a", "text": "b"}],
        "samplers": ["top_k"],
        "response_fields": ["content"],
    },
}
VALUES = [None, True, 0, -7, 1.5, 2**70, "", "\0", "user", [], [None], [[]], [{}], {}, {"type": []}, {"type": None}]


def paths(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from paths(value[key], (*path, key))


@pytest.mark.parametrize("route", BODIES)
def test_no_value_is_a_fault(server, route):
    whole, rng = BODIES[route] | SAMPLING, random.Random(0)
    assert server.fetch(route, whole)[0] == 200
    for *parents, key in paths(whole):
        for value in rng.sample(VALUES, 3):
            holder = body = copy.deepcopy(whole) | {"n_predict": 1}
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            status, answer = server.fetch(route, body)
            assert status in (200, 400), (parents, key, value, answer)
