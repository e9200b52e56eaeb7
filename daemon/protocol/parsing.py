"""From a stream of bytes to lines, and from each to a checked command or the reason why it is not one."""

import codecs
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import Command, Id
from tokend.daemon.protocol.rules import check_combination
from tokend.kernels.errors import TokendError, TooLarge

_HEAD_BYTES = 1 << 16


class Line(Struct, frozen=True):
    number: int  # from 1, blank lines included
    data: bytes
    overlong: bool = False  # if so, `data` is only its head


class LineSplitter:
    """Cuts a byte stream into numbered lines, holding at most one line's worth of it."""

    def __init__(self, limit: int = limits.LINE_BYTES) -> None:
        self._limit = limit
        self._held = bytearray()
        self.number = 1  # of the line being read
        self._skipping = False

    def feed(self, chunk: bytes) -> Iterator[Line]:
        """An empty chunk ends the stream. An overlong line comes out once it passes the limit, not when it ends."""
        *ended, rest = (chunk or b"\n").split(b"\n")
        for part in ended:
            yield from self._hold(part)
            if self._held:
                yield Line(self.number, self._take(len(self._held)))
            self.number += 1
            self._skipping = False
        yield from self._hold(rest)

    def _hold(self, part: bytes) -> Iterator[Line]:
        if self._skipping:
            return
        self._held += part
        if len(self._held) - self._held.endswith(b"\r") > self._limit:
            self._skipping = True
            yield Line(self.number, self._take(_HEAD_BYTES), overlong=True)

    def _take(self, size: int) -> bytes:
        held, self._held = self._held, bytearray()
        return bytes(memoryview(held)[:size])


_COMMAND_BYTES = 2048  # what a waiting command costs whatever it says
_VALUE_BYTES = 40  # a number in a Python list

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SCALAR = rb'(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)'
_LEADING_ID = re.compile(rb'\s*\{(?:\s*"\w+"\s*:\s*%b\s*,){0,64}?\s*"id"\s*:\s*(%b)\s*[,}]' % (_SCALAR, _SCALAR))


class Parsed(Struct, frozen=True):
    id: int | str | None
    result: Command | TokendError
    weight: int = 0  # roughly the bytes that the command holds while it waits


def parse_line(line: Line) -> Parsed | None:
    """None for a blank line."""
    data = line.data.removeprefix(codecs.BOM_UTF8)
    try:
        if line.overlong:
            raise TooLarge(f"the line is longer than {limits.LINE_BYTES // limits.MIB} MiB; send less at once")
        if not data or data.isspace() or data in (b"\0", b"\0\r\0", b"\r\0"):  # the last three end UTF-16 lines
            return None
        values = _count_values(data)
    except TooLarge as error:
        return Parsed(_leading_id(data), error)

    try:
        fields = msgspec.json.decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError) as failure:
        return _refuse_undecodable(data, failure)

    id = _readable_id(fields)
    fields = _normalize(fields)
    try:
        command: Command = msgspec.convert(fields, Command)
        check_combination(command)
    except msgspec.ValidationError as failure:
        from tokend.daemon.protocol.diagnosis import explain_invalid

        return Parsed(id, explain_invalid(fields, failure))
    except TokendError as error:
        return Parsed(id, error)
    return Parsed(id, command, _COMMAND_BYTES + len(data) + _VALUE_BYTES * values)


def _refuse_undecodable(data: bytes, failure: Exception) -> Parsed:
    from tokend.daemon.protocol.diagnosis import explain_undecodable

    fields, error = explain_undecodable(data, failure)
    return Parsed(_readable_id(fields), error)


def _count_values(data: bytes) -> int:
    """Measures a line before it is parsed, since 64 MiB of `{},` would become gigabytes of objects."""
    too_many = f"the line holds more than {limits.LINE_VALUES:,} JSON values; send less at once"
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    if unescaped.count(b'"') > 2 * limits.LINE_VALUES:
        raise TooLarge(too_many)
    skeleton = b"".join(unescaped.split(b'"')[::2])
    brackets = skeleton.translate(None, _ALL_BUT_BRACKETS)
    values = skeleton.count(b",") + skeleton.count(b":") + len(brackets) // 2
    if values > limits.LINE_VALUES:
        raise TooLarge(too_many)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if len(brackets) > limits.NESTING and any(depth > limits.NESTING for depth in depths):
        raise TooLarge(f"the line's nesting is deeper than {limits.NESTING} levels; flatten it")
    return values


def _leading_id(data: bytes) -> int | str | None:
    """The id of a line too large to parse, if only plain values come before it, so that its sender is answered."""
    match = _LEADING_ID.match(data, 0, 1 << 16)
    try:
        return _readable_id({"id": msgspec.json.decode(match[1])}) if match else None
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None


def _readable_id(fields: object) -> int | str | None:
    if not isinstance(fields, dict):
        return None
    try:
        id: int | str = msgspec.convert(_integral(fields.get("id")), Id)
        str(id).encode()
    except (msgspec.ValidationError, ValueError):
        return None
    return id


def _normalize(fields: Any) -> Any:
    """Makes null absent and 8.0 the integer 8, except inside schemas and tools, where they mean what they say."""
    if not isinstance(fields, dict):
        return fields
    fields = {name: _integral(value) for name, value in fields.items() if value is not None}
    for name in fields.keys() & ("infill", "logit_bias", "template_args"):
        fields[name] = _without_nulls(fields[name])
    return fields


def _integral(value: Any) -> Any:
    if type(value) is float:
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if type(value) is list:
        return [item if type(item) is int else _integral(item) for item in value]
    return value


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
