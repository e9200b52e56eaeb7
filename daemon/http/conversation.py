"""The parts of a conversation that all the chat dialects translate to: texts, images, tools, calls and thinking."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

import msgspec

from tokend.daemon.http.bodies import convert
from tokend.daemon.http.errors import Refusal
from tokend.daemon.http.sampling import first_given
from tokend.daemon.protocol.commands import FunctionName, JsonObject, NamedToolChoice
from tokend.daemon.protocol.events import Ready

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Content = str | list[JsonObject]

# For each effort: the level that a template such as gpt-oss's is given, and the most tokens of thought, if any.
_EFFORTS: dict[str, tuple[str, int | None]] = {
    "none": ("low", 0),
    "minimal": ("low", 512),
    "low": ("low", 2048),
    "medium": ("medium", 8192),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_SEALED = "tokend:"


def thinking_fields(
    ready: Ready, effort: Effort | None, budget: int | None = None, template_args: JsonObject | None = None
) -> JsonObject:
    """A command's `template_args` and `reasoning_budget`. A model that does not think has no use for an effort."""
    if "reasoning" not in ready.features or (effort is None and budget is None):
        return {"template_args": template_args or None}
    thinking: JsonObject = {}
    if effort is not None:
        thinking["reasoning_effort"], most = _EFFORTS.get(effort, ("high", None))
        budget = first_given(budget, most)
    thinking["enable_thinking"] = budget != 0
    # With no budget at all, the daemon would let a constrained answer have no thought.
    budget = ready.model.context if budget in (None, -1) else budget
    return {"template_args": thinking | (template_args or {}), "reasoning_budget": budget}


def function_tool(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    """In the protocol's shape. Templates print it as it is, so every dialect must give the same keys in one order."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def function_call(id: str | None, name: str, arguments: str | JsonObject) -> JsonObject:
    return {
        **({} if id is None else {"id": id}),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def is_whole(arguments: str) -> bool:
    """False for those of a call that a limit cut short."""
    try:
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def add_call(reply: JsonObject, id: str | None, name: str, arguments: str | JsonObject) -> None:
    """To an assistant's message. A client may send back a call that was cut short, which can only be shown as text."""
    if not arguments or isinstance(arguments, dict) or is_whole(arguments):
        reply.setdefault("tool_calls", []).append(function_call(id, name, arguments))
    elif isinstance(reply["content"], str) and arguments not in reply["content"]:
        reply["content"] += f"{name} {arguments}"


def named_tool(name: str) -> NamedToolChoice:
    return NamedToolChoice("function", FunctionName(name))


def built_in_tool(where: str, kind: object) -> Refusal:
    return Refusal(
        f"`{where}` is a tool of type {str(kind)[:60]!r}, which is not supported: this server runs no tool itself, and "
        "offers the model only functions; switch that tool off in the client",
        code="unsupported_value",
    )


def not_text(where: str, kind: object) -> Refusal:
    return Refusal(
        f"`{where}` is of type {str(kind)[:60]!r}, which is not supported there: this server reads text, and images "
        "from the user or a tool, but no audio or files",
        code="unsupported_value",
    )


def inline_image(url: object, where: str, detail: object = None) -> JsonObject:
    """The one way that an image reaches the daemon, which would take any other `url` for a file of this machine.

    `Body.note_images` takes off the fields that are not the daemon's.
    """
    if not (isinstance(url, str) and url.startswith("data:")):
        raise Refusal(
            f"`{where}` is not supported: this server opens no URL or file; send the image itself, in base64",
            code="unsupported_value",
        )
    return {"type": "image_url", "image_url": {"url": url}, "origin": where, "detail": detail}


def joined(pieces: Iterable[str | JsonObject], separator: str) -> Content:
    """Texts and images as a message's content, which is one string if there is no image."""
    parts: list[JsonObject] = []
    for _, group in groupby(pieces, key=type):
        run = list(group)
        texts = [piece for piece in run if isinstance(piece, str)]
        parts += [{"type": "text", "text": separator.join(texts)}] if texts else []
        parts += [piece for piece in run if not isinstance(piece, str)]
    return parts if any("text" not in part for part in parts) else "".join(part["text"] for part in parts)


def with_images(content: Content, where: str, separator: str) -> Content:
    """From a string, or from a list of texts and images in either of OpenAI's shapes."""
    if isinstance(content, str):
        return content

    def piece(part: JsonObject, here: str) -> str | JsonObject:
        if part.get("type") not in ("image_url", "input_image"):
            return _part_text(part, here)
        if isinstance(image := part.get("image_url"), dict):
            return inline_image(image.get("url"), here, image.get("detail"))
        return inline_image(image, here, part.get("detail"))

    return joined((piece(part, f"{where}[{index}]") for index, part in enumerate(content)), separator)


def part_texts(content: Content, where: str) -> list[str]:
    """The texts of a string, or of a list of parts that are all text."""
    if isinstance(content, str):
        return [content]
    return [_part_text(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _part_text(part: JsonObject, where: str) -> str:
    if (kind := part.get("type")) not in _TEXT_PARTS:
        raise not_text(where, kind)
    field = "refusal" if kind == "refusal" else "text"
    return convert(part.get(field), str, f"{where}.{field}")


def seal_thought(thought: str) -> str:
    """For a field that clients send back without showing it, so that the next prompt can hold the thought again."""
    return _SEALED + thought


def unseal_thought(sealed: str | None) -> str:
    """Nothing if another server sealed it."""
    return sealed.removeprefix(_SEALED) if sealed and sealed.startswith(_SEALED) else ""
