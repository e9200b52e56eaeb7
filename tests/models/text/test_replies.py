import json
import random

import pytest
from vocabularies import byte_level, vocabulary_file

from tokend.models.text.messages import prepare_messages
from tokend.models.text.replies import parse_reply
from tokend.models.text.tokenizer import Tokenizer

CONTROLS = ["<|im_end|>", "<|python_tag|>", "<|eom_id|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"]
CONTROLS += ["<|end|>", "<|call|>", "<|return|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CALL = '{"name": "weather", "arguments": {"zip": "é"}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
WEATHER = ("weather", {"zip": "é"})


@pytest.fixture(scope="module", params=["add_tokens", "add_special_tokens", "plain text"])
def tokenizer(request, tmp_path_factory):
    oracle = byte_level()
    oracle.add_special_tokens(CONTROLS)
    if request.param != "plain text":
        getattr(oracle, request.param)(TAGS)
    return Tokenizer(vocabulary_file(tmp_path_factory.mktemp("replies"), oracle))


def parse(tokenizer, text, prompt="assistant\n", shown=None):
    reply = parse_reply(tokenizer, tokenizer.encode(prompt, True), tokenizer.encode(text, True), shown, TOOLS)
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]
    return reply.content, reply.reasoning, calls


REPLIES = {
    "plain text is untouched": (" Hi 🦉\n<|im_end|>", " Hi 🦉\n", None, []),
    "reasoning": ("<think>\nhm\n</think>\n\nHi<|im_end|>", "Hi", "hm", []),
    "empty reasoning": ("<think>\n\n</think>\n\nHi", "Hi", None, []),
    "reasoning cut short": ("<think>\nhm", "", "hm", []),
    "a tag in the answer": ("Write <think>x</think>", "Write <think>x</think>", None, []),
    "a call in the reasoning": (
        f"<think><tool_call>{CALL}</tool_call></think>No",
        "No",
        f"<tool_call>{CALL}</tool_call>",
        [],
    ),
    "qwen": (
        f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call><|im_end|>",
        "Wait.",
        None,
        [WEATHER] * 2,
    ),
    "qwen, a tag in an argument": (
        '<tool_call>{"name":"f","arguments":{"a":"</tool_call>"}}</tool_call>',
        "",
        None,
        [("f", {"a": "</tool_call>"})],
    ),
    "qwen, cut short": ('<tool_call>\n{"name": "wea', '<tool_call>\n{"name": "wea', None, []),
    "qwen xml": (
        "<tool_call>\n<function=weather>\n<parameter=zip>\n123\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "<parameter=note>\n a</parameter>\nb\n\n</parameter>\n<parameter=hot>\nTrue\n</parameter>\n"
        "</function>\n</tool_call>",
        "",
        None,
        [("weather", {"zip": "123", "days": 3, "note": " a</parameter>\nb\n", "hot": True})],
    ),
    "qwen xml, no arguments": ("<tool_call>\n<function=now>\n</function>\n</tool_call>", "", None, [("now", {})]),
    "llama": (f"{LLAMA_CALL}<|eom_id|>", "", None, [WEATHER]),
    "llama, tagged": (f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}\n<|eom_id|>", "", None, [WEATHER] * 2),
    "llama, function tag": ('<function=weather>{"zip": "é"}</function>', "", None, [WEATHER]),
    "llama, built in": ('<|python_tag|>search.call(query="a")<|eom_id|>', "", None, [("search", {"query": "a"})]),
    "json that is no call": ('{"name": "Paris"}', '{"name": "Paris"}', None, []),
    "gpt-oss": (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>",
        "Hi",
        "hm",
        [],
    ),
    "gpt-oss call": (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        '<|constrain|>json<|message|>{"zip":"é"}<|call|>',
        "",
        "hm",
        [WEATHER],
    ),
    "gpt-oss call, recipient first": (
        ' to=functions.weather<|channel|>commentary json<|message|>{"zip":"é"}<|call|>',
        "",
        None,
        [WEATHER],
    ),
    "gpt-oss, cut in a header": ("<|channel|>analysis<|message|>hm<|end|><|start|>assis", "", "hm", []),
}


@pytest.mark.parametrize("case", REPLIES)
def test_replies_are_taken_apart(tokenizer, case):
    text, *expected = REPLIES[case]
    assert list(parse(tokenizer, text)) == expected


def test_the_prompt_may_open_the_reasoning(tokenizer):
    assert parse(tokenizer, "hm\n</think>\n\nHi", prompt="assistant\n<think>\n") == ("Hi", "hm", [])
    assert parse(tokenizer, "Hi", prompt="<think>\n\n</think>\n\n") == ("Hi", None, [])


def test_a_stop_string_is_left_out(tokenizer):
    assert parse(tokenizer, "one, the end", shown="one, t") == ("one, t", None, [])
    assert parse(tokenizer, "<|channel|>final<|message|>one, two", shown="finalone") == ("one", None, [])


def test_a_reply_can_join_its_conversation(tokenizer):
    tokens = tokenizer.encode(f"<think>hm</think>So:<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>", True)
    [message] = prepare_messages([parse_reply(tokenizer, [], tokens).message()])
    assert (message["role"], message["content"], message["reasoning_content"]) == ("assistant", "So:", "hm")
    first, second = message["tool_calls"]
    assert first["id"] != second["id"] and first["function"] == second["function"] == json.loads(CALL)


def test_any_jumble_of_tags_gives_a_reply_that_can_be_stored(tokenizer):
    rng = random.Random(0)
    parts = [
        *CONTROLS,
        *TAGS,
        CALL,
        "<function=f>",
        "</function>",
        "<parameter=a>",
        "</parameter>",
        " to=f",
        "{",
        "}",
        "\0",
    ]
    for _ in range(1000):
        tokens = tokenizer.encode("".join(rng.choices(parts, k=rng.randint(0, 9))), True)
        reply = parse_reply(tokenizer, [], tokens, tools=TOOLS)
        assert prepare_messages([reply.message()])[0]["content"] == reply.content
