"""Rewrites of a conversation that say the same in a plainer form, for templates that cannot take the original.

Each returns new messages, and depends only on their roles, their calls' ids and names, their images, and which
fields they have.
"""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

Message = dict[str, Any]
Rewrite = Callable[[list[Message]], list[Message]]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

IMAGE_PART = {"type": "image"}  # what templates look for
# While a conversation is rewritten, each content is one string, in which an image is its number between two lone
# surrogates. No text that came as JSON holds one.
IMAGE_MARK = re.compile("\ud800([0-9]+)\ud800")

_INSTRUCTIONS = ("system", "developer")
_RESULTS = ("tool", "function", "ipython")


def mark_images(messages: list[Message]) -> list[Message]:
    numbers = itertools.count()

    def joined(parts: list[Message]) -> str:
        return "".join(f"\ud800{next(numbers)}\ud800" if part == IMAGE_PART else part["text"] for part in parts)

    return [
        each | {"content": joined(each["content"])} if isinstance(each["content"], list) else each for each in messages
    ]


def image_marks(message: Message) -> str:
    return "".join(mark[0] for mark in IMAGE_MARK.finditer(message["content"] or ""))


def as_parts(message: Message) -> Message:
    """With its content as a list, which is how templates take images."""
    pieces = IMAGE_MARK.split(message["content"] or "")  # texts, with the images' numbers between them
    parts = [IMAGE_PART if at % 2 else {"type": "text", "text": piece} for at, piece in enumerate(pieces) if piece]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def rename_roles(messages: list[Message], names: dict[str, str]) -> list[Message]:
    return [message | {"role": names.get(message["role"], message["role"])} for message in messages]


def standard_roles(messages: list[Message]) -> list[Message]:
    return rename_roles(messages, {"developer": "system", "function": "tool", "ipython": "tool"})


def results_in_order(messages: list[Message]) -> list[Message]:
    """In the order of their calls. An agent that runs calls side by side gives them as they finish."""
    ordered: list[Message] = []
    for message, pairs, strays in _exchanges(messages):
        ordered += [message, *(result for _, result in pairs if result), *strays]
    return ordered


def label_calls(messages: list[Message]) -> list[Message]:
    """Gives each call an id of nine letters and digits, as Mistral demands, and each result its call's id and name."""
    labelled: list[Message] = []
    for message, pairs, strays in _exchanges(messages):
        calls: list[Message] = []
        results = []
        for call, result in pairs:
            id = call.get("id")
            if not (isinstance(id, str) and len(id) == 9 and id.isascii() and id.isalnum()):
                id = f"c{zlib.crc32(f'{id} {len(labelled)} {len(calls)}'.encode()):08x}"
            calls.append(call | {"id": id})
            results += [{"name": call["function"]["name"]} | result | {"tool_call_id": id}] if result else []
        labelled += [message | {"tool_calls": calls} if calls else message, *results, *strays]
    return labelled


def names_in_ids(messages: list[Message]) -> list[Message]:
    """Ids like `functions.tide:0`. Kimi's template shows a call only by its id, and so does the model."""
    named: list[Message] = []
    numbers = itertools.count()
    for message, pairs, strays in _exchanges(messages):
        calls = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call, _ in pairs]
        results = [
            result | {"tool_call_id": call["id"]} for call, (_, result) in zip(calls, pairs, strict=True) if result
        ]
        named += [message | {"tool_calls": calls} if calls else message, *results, *strays]
    return named


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call becomes a turn of its own, followed by its result."""
    split: list[Message] = []
    for message, pairs, strays in _exchanges(messages):
        for index, (call, result) in enumerate(pairs):
            turn = {"role": message["role"], "content": ""} if index else message
            split += [turn | {"tool_calls": [call]}, *([result] if result else [])]
        split += strays if pairs else [message, *strays]
    return split


def calls_as_on_the_wire(messages: list[Message]) -> list[Message]:
    """As OpenAI sends them, which DeepSeek's templates expect: arguments in a string, and null for no content."""

    def as_sent(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}

    return [
        message | {"content": message["content"] or None, "tool_calls": list(map(as_sent, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def images_after_results(messages: list[Message]) -> list[Message]:
    """The images of tools' results go to a turn of the user's that follows them."""
    moved: list[Message] = []
    for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] in _RESULTS):
        run = list(group)
        if are_results and (marks := "".join(map(image_marks, run))):
            run = [each | {"content": IMAGE_MARK.sub("", each["content"])} for each in run]
            run.append({"role": "user", "content": marks})
        moved += run
    return moved


def one_system_message(messages: list[Message]) -> list[Message]:
    """Joins those at the start. A later one becomes the user's, so that it keeps its place and the prefix its cache."""
    count = next((at for at, each in enumerate(messages) if each["role"] not in _INSTRUCTIONS), len(messages))
    opening = rename_roles(messages[:count], {"developer": "system"})
    return _join_neighbours(opening) + _as_user(messages[count:], _INSTRUCTIONS)


def alternate_turns(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, and adds an empty turn where the user or the assistant has none."""
    turns: list[Message] = []
    for message in _join_neighbours(messages):
        before = turns[-1]["role"] if turns else "system"
        if message["role"] == "assistant" and all(turn["role"] in _INSTRUCTIONS for turn in turns[-1:]):
            turns.append({"role": "user", "content": ""})
        elif message["role"] == "user" and before in _RESULTS:
            turns.append({"role": "assistant", "content": ""})
        turns.append(message)
    return turns


def instructions_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, _INSTRUCTIONS)


def results_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, _RESULTS)


def calls_as_text(messages: list[Message]) -> list[Message]:
    def written_out(message: Message) -> Message:
        calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
        content = "\n".join(filter(None, [message["content"], *map(_json, calls)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    return [written_out(message) if "tool_calls" in message else message for message in messages]


def plain_turns(messages: list[Message]) -> list[Message]:
    """Only the user and the assistant, in turn and in text, which nearly any template takes."""
    return alternate_turns(_as_user(calls_as_text(messages), _INSTRUCTIONS + _RESULTS))


# Those that change least come first.
REWRITES: tuple[Rewrite, ...] = (
    standard_roles,
    label_calls,
    one_call_a_turn,
    calls_as_on_the_wire,
    images_after_results,
    one_system_message,
    alternate_turns,
    instructions_as_user,
    results_as_user,
    calls_as_text,
)


def _exchanges(
    messages: list[Message],
) -> Iterator[tuple[Message, list[tuple[Message, Message | None]], list[Message]]]:
    """Each message, its calls with their results (by id, or else in order), and the results that answer no call."""
    at = 0
    while at < len(messages):
        message, calls, results = messages[at], messages[at].get("tool_calls", []), {}
        at += 1
        while calls and at < len(messages) and messages[at]["role"] in _RESULTS:
            results[at], at = messages[at], at + 1
        places: dict[str, list[int]] = {}  # the last first, as some clients give all calls one id
        for place in reversed(results):
            if (id := results[place].get("tool_call_id")) is not None:
                places.setdefault(str(id), []).append(place)
        named = [results.pop(left.pop()) if (left := places.get(str(call.get("id")))) else None for call in calls]
        others = iter(results.values())
        yield (
            message,
            [(call, result or next(others, None)) for call, result in zip(calls, named, strict=True)],
            [*others],
        )


def _as_user(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    if not any(message["role"] in roles for message in messages):
        return messages
    return _join_neighbours(rename_roles(messages, dict.fromkeys(roles, "user")))


def _join_neighbours(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last["role"] == message["role"] and message["role"] not in _RESULTS and "tool_calls" not in last:
            joined[-1] = last | message | {"content": "\n\n".join(filter(None, [last["content"], message["content"]]))}
        else:
            joined.append(message)
    return joined


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
