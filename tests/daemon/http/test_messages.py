"""`/v1/messages`, through Anthropic's library."""

import json

import anthropic
import pytest
from anthropic.types import Message
from http_models import CALLING, CALLS, CONTEXT, FUNCTIONS, PORT, SNORING, USER, saying

TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
THINKING = {"type": "enabled", "budget_tokens": 5}


@pytest.fixture(scope="module")
def client(server):
    return server.anthropic()


@pytest.fixture(scope="module")
def ask(client):
    """Asks both ways, and returns the whole answer once the stream is seen to build it."""

    def ask(**fields):
        given = {"model": "m", "messages": USER, "max_tokens": 400, "extra_body": fields}
        whole = Message.model_validate(client.messages.create(**given).to_dict())
        with client.messages.stream(**given) as stream:
            start = next(iter(stream)).message.usage.model_copy()
            streamed = stream.get_final_message()
        for block, same in zip(whole.content, streamed.content, strict=True):
            assert block.to_dict().items() <= same.to_dict().items()
        assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
        assert prompt_tokens(start) == prompt_tokens(streamed.usage) == prompt_tokens(whole.usage)
        assert streamed.usage.output_tokens == whole.usage.output_tokens
        return whole

    return ask


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_answer_is_the_daemons_and_has_no_thought_unless_asked(ask, client, daemon):
    sampled = {"temperature": 2, "top_k": 50, "seed": 4, "max_tokens": 30, "ignore_eos": True}
    messages = [{"role": "system", "content": "Be brief."}, *USER]
    expected = daemon.call("generate", messages=messages, template_args={"enable_thinking": False}, **sampled)
    answer = ask(system="Be brief.", metadata={"user_id": "me"}, **sampled)
    assert ([block.text for block in answer.content], answer.stop_reason) == ([expected["content"]], "max_tokens")
    counted = client.messages.count_tokens(model="m", system="Be brief.", messages=USER).input_tokens
    assert counted == prompt_tokens(answer.usage) == expected["position"] - 30


def test_each_ending_has_its_reason(ask):
    stopped = ask(stop_sequences=["neap", "ebb"], **saying("Flood, ebb"))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Flood, ", "stop_sequence", "ebb")
    assert ask(**saying("Yes.")).stop_reason == "end_turn"
    assert ask(max_tokens=32000, **SNORING).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thoughts_calls_and_results_go_round_and_hit_the_cache_whatever_the_billing_header(ask, display):
    def system(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        return [
            {"type": "text", "text": header},
            {"type": "text", "text": display, "cache_control": {"type": "ephemeral"}},
        ]

    fields = {"tools": TOOLS, "thinking": THINKING | {"display": display}}
    first = ask(system=system("a5145"), **fields, **saying(CALLING))
    thought, text, *uses = first.content
    assert (thought.thinking, text.text) == ("zzzzz" if display == "summarized" else "", "Let me look.")
    assert first.stop_reason == "tool_use" and [(use.name, use.input) for use in uses] == CALLS

    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "4"}]} for use in uses
    ]
    reply = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    messages = [*USER, reply, {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]}]
    second = ask(system=system("09f3e"), messages=messages, **fields, **saying("High."))
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first.usage) + first.usage.output_tokens - 1


def test_blocks_become_the_conversation_that_the_daemon_would_be_given(client, daemon):
    document = {
        "type": "document",
        "title": "Tides",
        "source": {"type": "text", "media_type": "text/plain", "data": "4"},
    }
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Cork"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "fog", "is_error": True}
    given = [("user", [document, {"type": "text", "text": "Well?"}]), ("assistant", [use]), ("user", [failed])]
    expected = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tides\n4\n\nWell?"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": use["input"]}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: fog"},
    ]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    done = daemon.call(
        "generate", messages=expected, tools=tools, template_args={"enable_thinking": False}, max_tokens=1
    )
    usage = client.messages.create(
        model="m",
        system="x-anthropic-billing-header: cch=1;Be brief.",
        messages=[{"role": role, "content": content} for role, content in given],
        tools=TOOLS,
        max_tokens=1,
    ).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (0, done["position"] - 1)


def test_a_last_message_of_the_assistants_is_continued(ask):
    answer = ask(messages=[*USER, {"role": "assistant", "content": "Soon"}], max_tokens=2, **SNORING)
    assert answer.content[0].text == "zz"
    assert prompt_tokens(answer.usage) == prompt_tokens(ask(max_tokens=1).usage) + len("Soo")  # "on" is one token


def test_a_call_that_is_cut_short_is_text_in_the_whole_answer(ask, client):
    fields = {"tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    fields |= {"model": "m", "messages": USER, "max_tokens": ask(**fields).usage.output_tokens - 19}
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert [block.type for block in streamed.content] == ["tool_use", "text"]
    assert [block.text for block in whole.content] == [streamed.content[1].text]
    assert whole.stop_reason == streamed.stop_reason == "max_tokens"


def test_a_tool_or_a_format_can_be_demanded(ask):
    [use] = ask(tools=TOOLS, tool_choice={"type": "tool", "name": "wind", "disable_parallel_tool_use": True}).content
    assert use.name == "wind" and use.input["port"] in ("Brest", "Cork")
    [text] = ask(output_config={"format": {"type": "json_schema", "schema": PORT}}).content
    assert json.loads(text.text)["port"] in ("Brest", "Cork")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0]`"),
        ({"tools": [{"name": "x"}]}, "`tools[0].input_schema`"),
        ({"mcp_servers": [{"type": "url"}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "`context_management.edits[0]`"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "`messages[0].content[0]`"),
        ({"messages": [{"role": "user", "content": "z" * CONTEXT}]}, f"tokens > {CONTEXT} maximum"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_in_anthropics_shape(client, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(model="m", messages=USER, max_tokens=1, stream=True, extra_body=fields)
    error = refusal.value.body["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"]
