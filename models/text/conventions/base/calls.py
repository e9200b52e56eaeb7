"""Readers of the forms of call that several conventions have."""

import re

from tokend.models.text.conventions.base.literals import PYTHON_QUOTES, quoted, read_string, read_value, read_whole
from tokend.models.text.conventions.base.scanner import NotACall, Reading
from tokend.models.text.conventions.base.writer import JSON_CALL, ReplyWriter, compact_json, parse_json

NAME = re.compile(r"[^\s<>\[\](){}\"'=,\ud800-\udfff]*")
_KEYWORD = re.compile(r"[^=,()\n\ud800-\udfff]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_name(out: ReplyWriter) -> Reading[str]:
    """An offered tool's name may hold what would end any other, such as a space."""
    odd = yield from out.scanner.take(*(name for name in out.tools if not NAME.fullmatch(name)))
    return (odd or "") + (yield from out.scanner.span(NAME))


def read_arguments(out: ReplyWriter) -> Reading[None]:
    """An object, or a string that holds one, or null for none."""
    yield from out.scanner.space()
    if (yield from out.scanner.peek("{")):
        yield from read_value(out.scanner, out.add_arguments)
    else:
        out.add_arguments(_as_arguments((yield from read_whole(out.scanner))))


def read_named_call(out: ReplyWriter, name: str) -> Reading[None]:
    out.begin_call(name)
    yield from read_arguments(out)
    out.end_call()


def read_keywords(out: ReplyWriter, name: str) -> Reading[None]:
    """A call's arguments as Python writes them: `(port="Brest")`."""
    scanner, comma = out.scanner, ""
    yield from scanner.expect("(")
    out.begin_call(name)
    out.add_arguments("{")
    while not (yield from scanner.accept(")")):
        out.add_arguments(comma)
        if not (yield from read_string(scanner, out.add_arguments, PYTHON_QUOTES)):
            out.add_arguments(quoted((yield from scanner.span(_KEYWORD)).rstrip()))
        yield from scanner.expect("=")
        out.add_arguments(":")
        yield from read_value(scanner, out.add_arguments, PYTHON_QUOTES)
        yield from scanner.accept(comma := ",")
    out.add_arguments("}")
    out.end_call()


def read_json_call(out: ReplyWriter, tagged: bool = True) -> Reading[None]:
    """With no tag before it, only an offered tool's name with its arguments tells a call from an answer in JSON."""
    scanner, held, begun = out.scanner, out.opening is not None, False
    fields: dict[str, object] = {}
    yield from scanner.expect("{")
    while True:
        yield from scanner.space()
        if not (yield from scanner.peek('"')):
            raise NotACall
        key = yield from read_whole(scanner)
        if key in fields or not (tagged or key in ("name", "type", "id", *_ARGUMENT_KEYS)):
            raise NotACall
        yield from scanner.expect(":")
        if key in _ARGUMENT_KEYS and "name" in fields and not begun:
            if (name := str(fields["name"])) in out.tools:
                out.hold(JSON_CALL + quoted(name))
            out.begin_call(name)
            yield from read_arguments(out)
            begun = True
        else:
            fields[key] = value = yield from read_whole(scanner)
            if key == "name" and not (isinstance(value, str) and (tagged or value in out.tools)):
                raise NotACall
            if key == "type" and value != "function" and not tagged:
                raise NotACall
        if (yield from scanner.expect(",", "}")) == "}":
            break
    if not begun:
        given = [fields[key] for key in _ARGUMENT_KEYS if key in fields]
        if not given and not tagged:
            raise NotACall
        out.begin_call(str(fields.get("name", "")))
        out.add_arguments(_as_arguments(given[0] if given else None))
    out.end_call()
    if not held:
        out.release()


def read_json_calls(out: ReplyWriter, tagged: bool = True) -> Reading[None]:
    """One call, or a list of them."""
    if not (yield from out.scanner.accept("[")):
        return (yield from read_json_call(out, tagged))
    yield from read_json_call(out, tagged)
    while (yield from out.scanner.accept(",", "]")) == ",":
        yield from read_json_call(out, tagged)


def _as_arguments(value: object) -> str:
    value = parse_json(value) if isinstance(value, str) and value.strip() else value or {}
    return compact_json(value)
