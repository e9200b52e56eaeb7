"""A chat reply taken apart: its answer, its reasoning and its tool calls.

Whatever does not parse, such as a call cut short by `max_tokens`, stays in the content.
"""

import re
import zlib
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

import msgspec

from tokend.models.text import tool_calls
from tokend.models.text.messages import JsonObject
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.text.tool_calls import Call

_PROMPT_TAIL = 32  # tokens, enough to hold the opening of the assistant's turn

_THINK_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_CALL_END = re.compile(r"</tool_call>|\Z")
_CALL_ENDS_TRIED = 8
_PYTHON_TAG = "<|python_tag|>"
# Some files make these control tokens, which have no text, and others do not.
_TAGS = {*_THINK_TAGS, *_THINK_TAGS.values(), "<|channel>", "<tool_call>", "</tool_call>", _PYTHON_TAG}

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Reply(msgspec.Struct, frozen=True):
    content: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]  # in the OpenAI shape, with the arguments as a JSON string

    def message(self) -> dict[str, Any]:
        """The assistant's message, for a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}


def parse_reply(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    tokens: Sequence[int],
    text: str | None = None,
    tools: Sequence[JsonObject] | None = None,
) -> Reply:
    """`tokens` were decoded after `prompt`. `text` is what the client was shown, which a stop string may have cut."""
    runs = _runs(tokenizer, tokens, text)
    if ("<|channel|>", True) in runs or ("<|message|>", True) in runs:
        content, reasoning, calls = _read_harmony(runs)
    else:
        opening = "".join(run for run, _ in _runs(tokenizer, prompt[-_PROMPT_TAIL:], None))
        reasoning, answer = _split_reasoning(opening, _join(runs))
        content, calls = _split_calls(answer, tools or ())
    shaped = [_openai_shape(call, (len(prompt), index)) for index, call in enumerate(calls)]
    return Reply(content, reasoning.strip() or None, shaped)


def _runs(tokenizer: Tokenizer, tokens: Sequence[int], shown: str | None) -> list[tuple[str, bool]]:
    """(text, is a control token) for each stretch of text and each control token, as far as `shown` goes."""
    runs: list[tuple[str, bool]] = []
    for has_text, group in groupby(tokens, lambda token: bool(tokenizer.piece(token))):
        if not has_text:
            runs += [(tokenizer.vocabulary.spellings[token], True) for token in group]
            continue
        text = b"".join(map(tokenizer.piece, group)).decode(errors="replace")
        if shown is not None:
            if len(shown) < len(text) and text.startswith(shown):
                return [*runs, (shown, False)]
            shown = shown[len(text) :] if shown.startswith(text) else None
        runs.append((text, False))
    return runs


def _join(runs: list[tuple[str, bool]]) -> str:
    return "".join(text for text, is_control in runs if not is_control or text in _TAGS)


def _split_reasoning(prompt: str, reply: str) -> tuple[str, str]:
    for opening, closing in _THINK_TAGS.items():
        if reply.lstrip().startswith(opening) or prompt.rstrip().endswith(opening):
            reasoning, _, answer = reply.lstrip().removeprefix(opening).partition(closing)
            return reasoning, answer.lstrip("\n")
    return "", reply


def _split_calls(answer: str, tools: Sequence[JsonObject]) -> tuple[str, list[Call]]:
    content, calls = _split_tagged_calls(answer, tools)
    if calls:
        return content, calls
    before, tag, after = answer.partition(_PYTHON_TAG)
    body = after if tag else answer
    single = tool_calls.read_function_tag(body, tools) or (tool_calls.read_python_call(body) if tag else None)
    calls = [single] if single else tool_calls.read_json_calls(body) or []
    # With no tag, only a tool's name tells Llama 3's call from an answer in JSON.
    if calls and (tag or all(tool_calls.offers(tools, call.name) for call in calls)):
        return before.strip() if tag else "", calls
    return before + after, []


def _split_tagged_calls(answer: str, tools: Sequence[JsonObject]) -> tuple[str, list[Call]]:
    content, calls, done = [], [], 0
    for opening in re.finditer("<tool_call>", answer):
        if opening.start() < done:
            continue
        # An argument may hold the closing tag, and the last call may lack it.
        for closing in islice(_CALL_END.finditer(answer, opening.end()), _CALL_ENDS_TRIED):
            body = answer[opening.end() : closing.start()]
            if call := tool_calls.read_json_call(body) or tool_calls.read_function_tag(body, tools):
                content.append(answer[done : opening.start()])
                calls.append(call)
                done = closing.end()
                break
    return "".join([*content, answer[done:]]).strip(), calls


def _read_harmony(runs: list[tuple[str, bool]]) -> tuple[str, str, list[Call]]:
    """gpt-oss replies with a series of messages, each with a header that names its channel and any recipient."""
    messages: list[tuple[str, list[str]]] = []
    header: str | None = ""
    for text, is_control in runs:
        if is_control and text == "<|message|>" and header is not None:
            messages.append((header, []))
            header = None
        elif is_control and text in ("<|start|>", "<|end|>"):
            header = ""
        elif header is not None:
            header += text
        elif not is_control:
            messages[-1][1].append(text)

    content, reasoning, calls = [], [], []
    for header, parts in messages:
        body, recipient = "".join(parts), _RECIPIENT.search(header)
        if recipient and (call := tool_calls.read_arguments(recipient[1].removeprefix("functions."), body)):
            calls.append(call)
        elif "<|channel|>analysis" in header and not recipient:
            reasoning.append(body)
        else:
            content.append(body)
    return "\n\n".join(content), "\n\n".join(reasoning), calls


def _openai_shape(call: Call, place: tuple[int, int]) -> dict[str, Any]:
    arguments = msgspec.json.encode(call.arguments).decode()
    # The same reply always gets the same ids. Mistral's templates insist on nine letters and digits.
    checksum = zlib.crc32(f"{place}{call.name}{arguments}".encode())
    return {"id": f"c{checksum:08x}", "type": "function", "function": {"name": call.name, "arguments": arguments}}
