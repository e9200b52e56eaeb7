"""From a request's bytes to its dialect's type, with every field accounted for."""

import codecs
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from tokend.daemon.http import limits
from tokend.daemon.http.errors import Refusal, unsupported

Kind = TypeVar("Kind")
BodyKind = TypeVar("BodyKind", bound="Body")

NumChoices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
NumAlternatives = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]

_MOST_NAMED = 16  # unknown fields in one warning
_SHOWN_CHARS = 60


class Body(Struct, kw_only=True, dict=True):
    """A field of a request is declared, and so honoured; or IGNORED; or REFUSED; or unknown, which is a warning.

    One that only another route declares is refused too, as it is known to change an answer.
    """

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # they cannot change the answer
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # they would, unless they have one of these values
    NAMES: ClassVar[Mapping[str, str]] = {}  # the dialect's names for the protocol's fields, where they differ

    model: str | None = None
    stream: bool = False

    def __post_init__(self) -> None:
        self.warnings: list[str] = []  # for the answer to carry
        self.names = dict(self.NAMES)

    def note_origin(self, num_messages: int, where: str) -> None:
        """The translated messages up to this count that have no origin yet came from `where` in the request."""
        while num_messages and (name := f"messages[{num_messages - 1}]") not in self.names:
            self.names[name] = where
            num_messages -= 1

    def note_images(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Notes where in the request each image of the translated messages came from, for an error to name."""
        details = []
        for index, message in enumerate(messages):
            for place, part in enumerate(message["content"] if isinstance(message["content"], list) else ()):
                if "origin" in part:
                    self.names[f"messages[{index}].content[{place}]"] = part.pop("origin")
                    details.append(part.pop("detail"))
        if "low" in details:
            self.warnings.append("an image's `detail` was ignored: the model's encoder decides how it is scaled")

    @property
    def num_copies(self) -> int:
        """How many commands each of its prompts becomes."""
        return 1


async def read_body(request: Request, kind: type[BodyKind]) -> BodyKind:
    data = await _read_bytes(request)
    fields = _decode(data)
    refused = _refused_fields(kind)
    for name in fields:
        if name in refused and fields[name] not in refused[name]:
            raise unsupported(name, "leave it out of requests to this route")
    body = convert(fields, kind)
    if len(data) * body.num_copies > limits.COPIED_BYTES:
        most = limits.COPIED_BYTES // limits.MIB
        raise Refusal(f"the body's size times the number of choices passes {most} MiB; ask for fewer at once", 413)
    if unknown := sorted(fields.keys() - {*kind.__struct_fields__, *kind.IGNORED, *refused}):
        body.warnings.append(f"unknown fields were ignored: {', '.join(map(quoted, unknown[:_MOST_NAMED]))}")
    return body


def convert(value: object, kind: type[Kind], where: str = "") -> Kind:
    """Checks a part of a request, whose path is `where`. Null means absent."""
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        path = where + re.sub(r"^.*`\$|`$", "", place)
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise Refusal(f"`{f'{path}.{missing[1]}'.lstrip('.')}` is missing") from None
        raise Refusal(f"`{path.lstrip('.')}` is not valid: {problem[:200]}") from None


def quoted(name: object) -> str:
    """Something of the client's, short enough for a message."""
    return f"`{str(name)[:_SHOWN_CHARS]}`"


@cache
def _refused_fields(kind: type[Body]) -> dict[str, tuple[object, ...]]:
    """Each with the values at which it changes nothing."""
    refused: dict[str, tuple[object, ...]] = {}
    kinds: list[type[Body]] = [Body]
    for other in kinds:
        kinds += other.__subclasses__()
        refused |= {field.name: (field.default, [], {}, "") for field in msgspec.structs.fields(other)}
    for other in (*kinds, kind):
        refused |= other.REFUSED
    return {name: values for name, values in refused.items() if name not in {*kind.__struct_fields__, *kind.IGNORED}}


async def _read_bytes(request: Request) -> bytearray:
    too_large = Refusal(f"the body is larger than {limits.BODY_BYTES // limits.MIB} MiB; send less at once", 413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal("the body has a Content-Encoding; send it uncompressed", 415)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limits.BODY_BYTES:
            raise too_large
    return data


def _decode(data: bytearray) -> dict[str, Any]:
    """Makes null absent and 8.0 the integer 8, as the protocol does."""
    if len(data) > limits.BODY_VALUES and sum(map(data.count, b",[{")) > limits.BODY_VALUES:
        raise Refusal(f"the body holds more than {limits.BODY_VALUES:,} commas and brackets; send less at once", 413)
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"the body is not a JSON object in UTF-8: {str(error).replace('`', '')}") from None
    return {
        name: int(value) if type(value) is float and value.is_integer() and abs(value) <= 2**53 else value
        for name, value in fields.items()
        if value is not None
    }
