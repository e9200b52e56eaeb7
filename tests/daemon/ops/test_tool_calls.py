"""Tool calls and thoughts through a real daemon, whose model has random weights."""

import json

import pytest
from tiny_models import write_tiny_model
from wire import Daemon

TEMPLATE = (
    "{{ tools | length if tools else 'no' }} tools{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.id }} {{ call.function.name }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{# </think>\n\n #}<|im_start|>assistant\n<think>"
)
USER = [{"role": "user", "content": "Is it high tide?"}]
PORT = {"properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PORT}} for name in ("tide", "wind")]
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("calls") / "calls.gguf"
    return write_tiny_model(path, "llama", metadata={"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def daemon(model):
    with Daemon(model) as running:
        yield running


def test_the_features_follow_the_template(daemon):
    assert {"chat", "reply_pieces", "tools", "reasoning"} <= set(daemon.ready["features"])


@pytest.mark.parametrize("name", ["tide", "wind"])
def test_a_named_tool_is_the_one_called(daemon, name):
    done = daemon.call("generate", messages=USER, tools=TOOLS, **ONE_CALL | {"tool_choice": named(name)})
    [call] = done["tool_calls"]
    pieces = [event["tool_call"] for event in daemon.sent_for("token", done["id"]) if "tool_call" in event]
    assert (pieces[0]["id"], pieces[0]["name"], call["function"]["name"]) == (call["id"], name, name)
    assert json.loads("".join(piece["arguments"] for piece in pieces))["port"] in ("Brest", "Cork")
    assert done["cached"] + done["computed"] + len(done["tokens"]) == done["position"]


def test_a_call_goes_on_in_another_process_and_joins_the_conversation(model, daemon, tmp_path):
    options, path = ONE_CALL | {"reasoning_budget": 5, "temperature": 1, "seed": 3}, str(tmp_path / "call.snap")
    whole = daemon.call("generate", session="whole", messages=USER, tools=TOOLS, **options)
    daemon.call("prefill", messages=USER, tools=TOOLS)
    daemon.call("decode", max_tokens=len(whole["tokens"]) - 25, speculate=False, **options)
    daemon.call("snapshot", path=path)
    [call] = whole["tool_calls"]
    result = [{"role": "tool", "tool_call_id": call["id"], "content": "4.2"}]
    with Daemon(model) as later:
        later.call("restore", path=path)
        rest = later.call("decode", **options)
        assert (rest["state"], rest["tool_calls"]) == (whole["state"], [call])
        assert later.call("decode", **options)["tool_calls"] == [call]
        prompt = later.call("tokenize", append=True, messages=result)["tokens"]
    assert f"{call['id']} {call['function']['name']}" in daemon.call("detokenize", tokens=prompt)["text"]


def test_a_cut_call_is_content_and_is_sent_as_that_where_no_decode_can_follow(daemon):
    for session, sent in (None, True), ("kept", False):
        done = daemon.call("generate", session=session, messages=USER, tools=TOOLS, max_tokens=20, **ONE_CALL)
        assert done["content"] == done["text"] and "tool_calls" not in done
        pieces = "".join(event.get("content", "") for event in daemon.sent_for("token", done["id"]))
        assert pieces == (done["content"] if sent else "")


@pytest.mark.parametrize("began", ["before the thought was closed", "after"])
def test_a_constraint_is_carried_on_from_either_position(daemon, began):
    whole = daemon.call("generate", messages=USER, regex="[0-9]{9}")
    start = daemon.call("prefill", messages=USER)["position"]
    first = daemon.call("decode", regex="[0-9]{9}", max_tokens=4)
    start = first["position"] - 4 if began == "after" else start
    rest = daemon.call("decode", regex="[0-9]{9}", constraint_from=start)
    assert rest["content"] == first["text"] + rest["text"] == whole["text"] and rest["state"] == whole["state"]


def test_a_constraint_closes_a_thought_that_is_under_way(daemon):
    thought = daemon.call("generate", session="default", messages=USER, max_tokens=3, logit_bias={str(ord("m")): 1000})
    done = daemon.call("decode", choices=["yes"])
    assert (thought["reasoning"], done["reasoning"], done["text"], done["content"]) == ("mmm", "mmm", "yes", "yes")


def test_outside_a_conversation_there_are_no_pieces(daemon):
    done = daemon.call("generate", text="<think>", max_tokens=3, tool_choice="none", parallel_tool_calls=False)
    assert {key for event in daemon.sent_for("token", done["id"]) for key in event} == {"event", "id", "token", "text"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": "x", "tool_choice": "required"}, "only in a conversation"),
        ({"text": "x", "reasoning_budget": 0}, "only in a conversation"),
        ({"messages": USER, "tool_choice": "required"}, "no `tools`"),
        ({"messages": USER, "tools": TOOLS, "tool_choice": named("rain")}, "'rain'"),
        ({"messages": USER, "tools": TOOLS, "tool_choice": "any"}, '"required"'),
        ({"messages": USER, "tools": TOOLS, "tool_choice": {"name": "tide"}}, '"function"'),
        ({"messages": USER, "tools": TOOLS, "tool_choice": "required", "regex": "a"}, "only one"),
        ({"messages": USER, "reasoning_budget": 9, "regex": "("}, "`regex`"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_token(daemon, fields, words):
    error = daemon.refusal("generate", **fields)
    assert error["code"] == "bad_request" and words in error["message"] and not daemon.sent_for("token", error["id"])


def test_closing_a_thought_may_overflow_the_context(model, daemon):
    length = len(daemon.call("tokenize", messages=USER)["tokens"])
    with Daemon(model, "--ctx", length + 2) as small:
        assert small.refusal("generate", messages=USER, choices=["a"])["code"] == "context_overflow"
