"""Messages and tools in the OpenAI shape, checked and put in the shape that chat templates expect."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from tokend.kernels.errors import BadRequest, TooLarge, Unsupported
from tokend.models.cancellation import check_cancelled
from tokend.models.text.history import IMAGE_PART, REASONING_FIELDS

JsonObject = Mapping[str, Any]

# Arguments come as strings of JSON, which the limit on a line's values does not see into. Parsing 64 MiB of `{},` would
# take seconds and gigabytes.
MAX_ARGUMENT_VALUES = 1 << 21

# A closed set, because some templates spell a control token from the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image", "image")
# A model may write a number that no float holds. The template then shows it as a string.
_decode_arguments = msgspec.json.Decoder(
    float_hook=lambda text: text if math.isinf(float(text)) else float(text)
).decode


def take_images(messages: Sequence[JsonObject]) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """The messages with `IMAGE_PART` for each image, and the parts that were there, by their fields' names."""
    taken, images = [dict(message) for message in messages], {}
    for index, message in enumerate(taken):
        check_cancelled()
        if isinstance(message.get("content"), list):
            parts = message["content"] = list(message["content"])
            for place, part in enumerate(parts):
                if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
                    images[f"messages[{index}].content[{place}]"], parts[place] = part, IMAGE_PART
    return taken, images


def image_url(part: JsonObject, where: str) -> str:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} if url:
            return url
    raise BadRequest(f'`{where}` must be like {{"type": "image_url", "image_url": {{"url": "..."}}}}.')


def prepare_messages(messages: Sequence[JsonObject]) -> list[dict[str, Any]]:
    """A content is a string, unless it has an `IMAGE_PART`."""
    if not messages:
        raise BadRequest("`messages` is empty. Give at least one.")
    if sum(text.count(mark) for text in _argument_texts(messages) for mark in ",[{") > MAX_ARGUMENT_VALUES:
        raise TooLarge(f"The tool calls in `messages` hold over {MAX_ARGUMENT_VALUES:,} JSON values. Send fewer.")
    return [_prepare(message, f"messages[{index}]") for index, message in enumerate(messages)]


def check_tools(tools: Sequence[JsonObject]) -> None:
    for index, tool in enumerate(tools):
        if not _function(tool, f"tools[{index}]")["name"]:
            raise BadRequest(f"`tools[{index}]` has an empty `name`, by which it cannot be called. Give it one.")


def check_continuation(template_args: JsonObject, last: JsonObject) -> None:
    """`last` is the prepared message that `continue_final_message` would go on from."""
    field = template_args.get("continue_final_message") or False
    if field not in (True, False, "content", *REASONING_FIELDS):
        raise BadRequest('`template_args.continue_final_message` must be true, "content" or "reasoning_content".')
    if field and template_args.get("add_generation_prompt"):
        raise BadRequest("`continue_final_message` and `add_generation_prompt` cannot both be set. Give only one.")
    if field in REASONING_FIELDS and "reasoning_content" not in last:
        raise BadRequest(f"`continue_final_message` names `{field}`, but the last message has none. Give it one.")


def _argument_texts(messages: Sequence[JsonObject]) -> Iterator[str]:
    for message in messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            match call:
                case {"function": {"arguments": str(text)}} | {"arguments": str(text)}:
                    yield text


def _prepare(given: JsonObject, where: str) -> dict[str, Any]:
    check_cancelled()
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise BadRequest(f"`{where}.role` must be one of {', '.join(_ROLES)}.")
    if "content" not in given and message["role"] != "assistant":
        raise BadRequest(f"`{where}.content` is missing. Give a string, or a list of text parts.")
    message["content"] = _content(message.get("content", ""), f"{where}.content")

    # Templates test whether this key is there, so an empty list must go.
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise BadRequest(f"`{where}.tool_calls` must be a list.")
    if calls:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]

    if field := next((field for field in REASONING_FIELDS if field in message), None):
        message["reasoning_content"] = _text(message[field], f"{where}.{field}")
        if not (calls and message["content"]):  # gpt-oss reads `thinking`, and refuses all three together
            message.setdefault("thinking", message["reasoning_content"])
    return message


def _content(content: object, where: str) -> str | list[JsonObject]:
    if not isinstance(content, list) or IMAGE_PART not in content:
        return _text(content, where)
    parts: list[JsonObject] = []
    for are_images, run in groupby(enumerate(content), key=lambda entry: entry[1] == IMAGE_PART):
        if are_images:
            parts += [IMAGE_PART for _ in run]
        elif text := "".join(_part(part, f"{where}[{index}]") for index, part in run):
            parts.append({"type": "text", "text": text})
    return parts


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRequest(f"`{where}` must be a string, or a list of text parts.")
    return "".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: object, where: str) -> str:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise Unsupported(f"`{where}` is a part of type {kind[:80]!r}, which cannot be read there. Remove it.")
    raise BadRequest(f'`{where}` must be like {{"type": "text", "text": "..."}}.')


def _function(holder: object, where: str) -> dict[str, Any]:
    """A tool's or a call's function, which may be given bare."""
    function = holder.get("function", holder) if isinstance(holder, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRequest(f'`{where}` must be like {{"type": "function", "function": {{"name": "...", ...}}}}.')
    return function


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = _decode_arguments(arguments)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRequest(f"`{where}.function.arguments` is not JSON ({error}). Give a JSON object.") from None
    if not isinstance(arguments, dict):
        raise BadRequest(f"`{where}.function.arguments` must be a JSON object, or a string that holds one.")
    outer = call if "function" in call else {"type": "function"}
    return {**outer, "function": {**function, "arguments": arguments}}
