"""Appended messages give the very tokens that sending the whole conversation would."""

import json

import pytest
from tiny_models import write_tiny_model
from wire import Daemon

from tokend.daemon.ops.conversations import Conversations
from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import Prefill
from tokend.kernels.errors import BadSnapshot, TooLarge
from tokend.models.gguf_file import open_gguf
from tokend.models.text.tokenizer import Tokenizer

FIRST, SECOND = ({"role": "user", "content": content} for content in ("one", "two"))
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
TEMPLATE = (
    "{{ tools | length if tools else 'no' }} tools, {{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


def said(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "chat.gguf"
    return write_tiny_model(path, "llama", metadata={"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def daemon(model):
    with Daemon(model) as running:
        yield running


def state_of(daemon, messages, **fields):
    return daemon.call("prefill", session="whole", messages=messages, **fields)["state"]


def test_replies_decoded_since_join_the_conversation(daemon):
    daemon.call("generate", messages=[FIRST], session="default", choices=["café"])
    assert daemon.call("decode", choices=[" noir"])["content"] == "café noir"
    done = daemon.call("prefill", messages=[SECOND], append=True)
    assert done["state"] == state_of(daemon, [FIRST, said("café noir"), SECOND])
    assert done["cached"] + done["computed"] == done["position"]


def test_with_no_reply_none_is_invented(daemon):
    for message in (FIRST, SECOND):
        done = daemon.call("prefill", session="new", messages=[message], append=True)
    assert done["state"] == state_of(daemon, [FIRST, SECOND])


def test_a_stop_string_is_no_part_of_the_reply(daemon):
    done = daemon.call("generate", session="default", messages=[FIRST], choices=["yes END no"], stop=" END")
    assert done["content"] == "yes"
    appended = daemon.call("prefill", messages=[SECOND], append=True)
    assert appended["state"] == state_of(daemon, [FIRST, said("yes"), SECOND])


def test_a_cancelled_reply_joins_as_far_as_it_was_sent(daemon):
    id = daemon.send("generate", session="default", messages=[FIRST], regex="q{3900}", max_tokens=3900, speculate=False)
    daemon.wait_for("token", id)
    daemon.call("cancel", target=id)
    sent = daemon.wait(id)["text"]
    assert sent and daemon.wait(id)["content"] == sent
    appended = daemon.call("prefill", messages=[SECOND], append=True)
    assert appended["state"] == state_of(daemon, [FIRST, said(sent), SECOND])


def test_tools_and_template_arguments_carry_over_until_replaced(daemon):
    given = {"tools": [TOOL], "template_args": {"mood": "calm"}}
    daemon.call("prefill", messages=[FIRST], **given)
    assert daemon.call("prefill", messages=[SECOND], append=True)["state"] == state_of(daemon, [FIRST, SECOND], **given)
    given = {"tools": [TOOL, TOOL], "template_args": {"mood": "wild"}}
    done = daemon.call("prefill", messages=[FIRST], append=True, **given)
    assert done["state"] == state_of(daemon, [FIRST, SECOND, FIRST], **given)


def test_a_continued_message_is_joined_with_its_reply_and_the_next_is_not_continued(daemon):
    begun = {"messages": [FIRST, said("The tide")], "template_args": {"continue_final_message": True}}
    assert daemon.call("generate", session="default", choices=[" is high"], **begun)["content"] == " is high"
    appended = daemon.call("prefill", messages=[SECOND], append=True)
    assert appended["state"] == state_of(daemon, [FIRST, said("The tide is high"), SECOND])


def test_what_healing_spells_again_is_not_said_twice(smol):
    begun = {"messages": [FIRST, said("The capital of Fran")], "template_args": {"continue_final_message": True}}
    with Daemon(smol) as daemon:
        first = daemon.call("generate", session="default", heal=True, max_tokens=3, **begun)
        second = daemon.call("decode", max_tokens=3)
        assert first["healed"] and second["content"] == first["text"] + second["text"]
        appended = daemon.call("prefill", messages=[SECOND], append=True)
        assert appended["state"] == state_of(daemon, [FIRST, said("The capital of Fran" + second["content"]), SECOND])


def test_what_the_template_leaves_out_is_said(tiny_model):
    with Daemon(tiny_model()) as daemon:
        assert not {"tools", "reasoning"} & set(daemon.ready["features"])
        for op in "prefill", "tokenize", "generate":
            assert daemon.call(op, messages=[FIRST], tools=[TOOL])["omitted"] == ["tools"]
        assert "omitted" not in daemon.call("prefill", messages=[FIRST])


def test_reasoning_and_tool_calls_come_out_apart(daemon):
    text = '<think>hmm</think>Looking.<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    done = daemon.call("generate", session="default", messages=[FIRST], tools=[TOOL], choices=[text])
    assert (done["text"], done["reasoning"], done["content"]) == (text, "hmm", "Looking.")
    [call] = done["tool_calls"]
    assert call["function"]["name"] == "f" and json.loads(call["function"]["arguments"]) == {"a": 1}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "4"}
    whole = [FIRST, said("Looking.") | {"tool_calls": [call]}, result]
    assert daemon.call("prefill", messages=[result], append=True)["state"] == state_of(daemon, whole, tools=[TOOL])


@pytest.mark.parametrize(
    ("op", "fields"),
    [("rewind", {"position": 3}), ("prefill", {"text": "x"}), ("prefill", {"tokens": [5], "append": True})],
)
def test_a_rewind_or_a_raw_prefill_ends_the_conversation(daemon, op, fields):
    daemon.call("prefill", messages=[FIRST])
    daemon.call(op, **fields)
    error = daemon.refusal("prefill", messages=[SECOND], append=True)
    assert error["code"] == "bad_request" and "conversation" in error["message"]


def test_a_refused_message_leaves_the_conversation_as_it_was(daemon):
    daemon.call("prefill", messages=[FIRST])
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert daemon.refusal("prefill", messages=[image], append=True)["code"] == "unsupported"
    assert daemon.call("prefill", messages=[SECOND], append=True)["state"] == state_of(daemon, [FIRST, SECOND])


def test_a_conversation_goes_on_in_another_process(model, daemon, tmp_path):
    daemon.call("generate", session="default", messages=[FIRST], choices=["yes"])
    daemon.call("snapshot", path=str(tmp_path / "chat.snap"))
    with Daemon(model) as later:
        later.call("restore", path=str(tmp_path / "chat.snap"))
        done = later.call("prefill", messages=[SECOND], append=True)
    assert done["state"] == state_of(daemon, [FIRST, said("yes"), SECOND])


def test_version_1_stays_readable_and_a_later_one_is_named(model):
    file = open_gguf(model)
    conversations = Conversations(file, Tokenizer(file))
    stored = b'{"version":1,"messages":[{"role":"user","content":"one"}],"reply_start":1,"reply_text":"yz"}'
    append = Prefill(messages=[SECOND], append=True)
    whole = conversations.render(Prefill(messages=[FIRST, said("yz"), SECOND]), (), None, None)
    assert conversations.render(append, b"xyz", stored, None) == whole
    with pytest.raises(BadSnapshot, match="later version"):
        conversations.render(append, b"xyz", stored.replace(b'"version":1', b'"version":2'), None)


def test_what_a_template_leaves_out_cannot_grow_a_conversation_for_ever(model, monkeypatch):
    monkeypatch.setattr(limits, "CONVERSATION_BYTES", 1500)
    file = open_gguf(model)
    conversations = Conversations(file, Tokenizer(file))
    append = Prefill(messages=[FIRST | {"unread": "x" * 1000}], append=True)
    rendered, stored = conversations.render(append, (), None, None)
    with pytest.raises(TooLarge, match="conversation"):
        conversations.render(append, rendered.tokens, stored, None)
