"""Reads a value in JSON, or in a notation like it, and gives it as JSON text while it arrives."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokend.models.text.conventions.base.scanner import NotACall, Reading, Scanner, Sink
from tokend.models.text.conventions.base.writer import parse_json

Quotes = Mapping[str, Callable[[Scanner, str, Sink], Reading[None]]]  # by its opening quote, a string's reader

CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]\n\ud800-\udfff]*")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{same: same for same in "\"'\\/"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_escaped(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    """The rest of a string with JSON's or Python's escapes."""
    while (yield from scanner.until([quote, "\\"], sink)) == "\\":
        scanner.advance(1)
        letter = scanner.advance(len((yield from scanner.next_character())))
        if letter not in _HEX_DIGITS:
            sink(_ESCAPES.get(letter, "\\" + scanner.markers.spelled(letter)))
            continue
        code = yield from _read_hex(scanner, _HEX_DIGITS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from scanner.take("\\u")):
            code = 0x10000 + (code - 0xD800 << 10) + (yield from _read_hex(scanner, 4)) % 0x400
        sink("\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code))
    yield from scanner.expect(quote)


def read_raw(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    return scanner.enclosed(quote, sink)


JSON_QUOTES: Quotes = {'"': read_escaped}
PYTHON_QUOTES: Quotes = dict.fromkeys(['"', "'", '"""', "'''"], read_escaped)


def read_value(scanner: Scanner, sink: Sink, quotes: Quotes = JSON_QUOTES, bare_keys: bool = False) -> Reading[None]:
    closings: list[str] = []  # a stack and not recursion, or each token would cost as much as the value is deep
    comma = ""
    while True:
        if closings and (yield from scanner.accept(closings[-1])):
            sink("}" if closings.pop() == "}" else "]")
        else:
            sink(comma)
            if closings[-1:] == ["}"]:
                yield from _read_key(scanner, sink, quotes, bare_keys)
            if bracket := (yield from scanner.accept(*_CLOSING)):
                sink("{" if bracket == "{" else "[")
                closings.append(_CLOSING[bracket])
                comma = ""
                continue
            if not (yield from read_string(scanner, sink, quotes)):
                word = yield from scanner.span(_WORD)
                parse_json(word := CONSTANTS.get(word, word))
                sink(word)
        if not closings:
            return
        if not (yield from scanner.accept(",")) and not (yield from scanner.peek(closings[-1])):
            raise NotACall
        comma = ","


def read_whole(scanner: Scanner) -> Reading[Any]:
    parts: list[str] = []
    yield from read_value(scanner, parts.append)
    return parse_json("".join(parts))


def _read_key(scanner: Scanner, sink: Sink, quotes: Quotes, bare: bool) -> Reading[None]:
    if not (yield from read_string(scanner, sink, quotes)):
        if not bare:
            raise NotACall
        sink(quoted((yield from scanner.span(_BARE_KEY)).rstrip()))
    sink((yield from scanner.expect(":")))


def read_string(scanner: Scanner, sink: Sink, quotes: Quotes) -> Reading[bool]:
    if quote := (yield from scanner.take(*quotes)):
        sink('"')
        yield from quotes[quote](scanner, quote, lambda text: sink(quoted(text)[1:-1]))
        sink('"')
    return quote is not None


def _read_hex(scanner: Scanner, count: int) -> Reading[int]:
    digits = ""
    for _ in range(count):
        digits += (yield from scanner.take(*"0123456789abcdefABCDEF")) or "?"
    if "?" in digits:
        raise NotACall
    return int(digits, 16)
