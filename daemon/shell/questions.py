"""Turns the options of `ask` and `chat`, and their input, into commands."""

import argparse
import math
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import replace

from tokend.daemon.defaults import MAX_TOKENS
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Ready
from tokend.daemon.shell.inputs import Document, read_documents
from tokend.kernels.errors import BadRequest

_UNCONSTRAINED = dict.fromkeys(("json_schema", "choices", "regex", "grammar"))

Content = str | list[JsonObject]  # of a message


def prompt(documents: Iterable[Document], words: str) -> str:
    """The texts go first, so that every question about them shares their cached state."""
    return "\n\n".join(filter(None, [*map(_laid_out, documents), words]))


def content_of(documents: Sequence[Document], words: str) -> Content:
    """The prompt, with any images in their places. A lone image goes unnamed, as models were trained to see it."""
    images = [
        {"type": "image_url", "image_url": {"url": each.image}, "filename": each.name or "stdin"}
        for each in documents
        if each.image
    ]
    if not images:
        return prompt(documents, words)
    given = [each for each in documents if each.image or each.text or each.name]
    # No document holds a NUL, so one stands for each image while the texts are laid out.
    marked = prompt((replace(each, text="\0") if each.image else each for each in given), words)
    texts = ["", words] if len(given) == 1 else marked.split("\0", len(images))
    parts: list[JsonObject] = []
    for text, image in zip_longest(texts, images):
        parts += [{"type": "text", "text": text}] if text else []
        parts += [image] if image else []
    return parts


def text_in(message: JsonObject) -> str:
    """For people to read: an image is its name in brackets."""
    content = message.get("content")
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text") or f"[{part.get('filename', 'image')}] ") for part in _parts(content))


def has_images(message: JsonObject) -> bool:
    return any("image_url" in part for part in _parts(message.get("content")))


def files_in(message: JsonObject) -> list[str]:
    """The names of the files that it holds."""
    images = [str(part["filename"]) for part in _parts(message.get("content")) if "filename" in part]
    return re.findall(r'^<file name="(.*)">$', text_in(message), re.MULTILINE) + images


def with_system(messages: Sequence[JsonObject], system: str | None) -> list[JsonObject]:
    """With this system prompt in place of any that they have. None leaves them as they are."""
    if system is None:
        return list(messages)
    return [{"role": "system", "content": system}, *(each for each in messages if each.get("role") != "system")]


def sampling_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those fields of a decode that were given, among the options that `ask` and `chat` share."""
    fields = {name: value for name in arguments.sampling if (value := getattr(arguments, name)) is not None}
    if "logit_bias" in fields:
        fields["logit_bias"] = dict(map(_bias, fields["logit_bias"]))
    for name, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):  # the client would send null, which means absent
            raise BadRequest(f"--{name.replace('_', '-')} is {value}; give a finite number")
    if "" in fields.get("stop", ()):
        raise BadRequest("--stop is empty; give the text to stop before")
    require_unicode(fields.get("stop"), arguments.system)
    return fields


def require_unicode(*values: object) -> None:
    try:
        msgspec.json.encode(values)
    except UnicodeEncodeError:
        raise BadRequest("the question or an option is not valid UTF-8; check the terminal's encoding") from None


def as_plain_chat(command: Generate, ready: Ready) -> Generate:
    """What looks like a tool call is a part of the answer. An older daemon would refuse to be told so."""
    return replace(command, tool_choice="none") if "reply_pieces" in ready.features else command


class Question:
    """All that `ask` was given, but for the texts to ask about."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.words = " ".join(arguments.question)
        self.raw: bool = arguments.raw
        self.system: str | None = arguments.system
        budget = max(0, arguments.reasoning_budget or 0)
        fields: dict[str, Any] = {"max_tokens": MAX_TOKENS + budget} | sampling_fields(arguments)
        constraints = {
            "json_schema": None if arguments.schema is None else _schema(arguments.schema),
            "choices": None if arguments.choices is None else _choices(arguments.choices),
            "regex": arguments.regex,
            "grammar": None if arguments.grammar is None else read_documents([arguments.grammar])[0].text + "\n",
        }
        require_unicode(self.words, constraints)
        self.is_constrained = constraints != _UNCONSTRAINED
        self.settings = Generate(
            **fields | constraints,
            special=arguments.special,
            ignore_eos=arguments.ignore_eos,
            template_args=None if self.raw else {"enable_thinking": budget > 0},  # ignored where there is no switch
            priority="background" if arguments.lines else "normal",
        )

    def messages(self, content: Content, earlier: Sequence[JsonObject] = ()) -> list[JsonObject]:
        return [*with_system(earlier, self.system), {"role": "user", "content": content}]

    def command(self, content: Content, ready: Ready, earlier: Sequence[JsonObject] = ()) -> Generate:
        if self.raw:
            if not isinstance(content, str):
                raise BadRequest("--raw continues a text, and takes no image; leave it out")
            return replace(self.settings, text=content)
        return as_plain_chat(replace(self.settings, messages=self.messages(content, earlier)), ready)


def in_free_words(command: Generate) -> Generate:
    """Without whatever shapes or ends the answer."""
    return replace(command, **_UNCONSTRAINED, stop=None, ignore_eos=False)


def _parts(content: object) -> list[JsonObject]:
    """A saved conversation may have been edited into anything."""
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _laid_out(document: Document) -> str:
    return document.text if document.name is None else f'<file name="{document.name}">\n{document.text}\n</file>'


def _bias(value: str) -> tuple[str, float]:
    token, _, bias = value.partition("=")
    try:
        if token.isdecimal() and math.isfinite(float(bias)):
            return token, float(bias)
    except ValueError:
        pass
    raise BadRequest(f"--logit-bias takes a token's id and a number, as in 42=-5, and got {value!r}")


def _schema(value: str) -> Any:
    import json

    try:
        if value.lstrip().startswith("{"):
            schema = json.loads(value)
        else:
            with open(value, "rb") as file:
                schema = json.load(file)  # which also reads a byte-order mark and UTF-16
        json.dumps(schema, allow_nan=False)  # the client would send NaN or an infinity as null
    except OSError as error:
        raise BadRequest(f"--schema takes a JSON object or a file; {value}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"--schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise BadRequest(f"--schema takes a JSON object, and {value} holds another kind of value")
    return schema


def _choices(values: list[str]) -> list[str]:
    labels = values if len(values) > 1 else [label.strip() for label in values[0].split(",")]
    if not all(labels):
        raise BadRequest("--choices has an empty label; write them as in --choices yes,no")
    return labels
