"""Says why a line was refused, in terms of what its sender most likely did. Imported at the first bad line."""

import codecs
import difflib
import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, get_args

from tokend.daemon.protocol.commands import Command, Infill, InfillFile
from tokend.daemon.protocol.rules import listing
from tokend.kernels.errors import BadJson, BadRequest, TokendError, TooLarge

_FIELDS: dict[str, tuple[str, ...]] = {
    command.__struct_config__.tag: command.__struct_fields__ for command in get_args(Command)
}
_EXAMPLE = '{"op":"generate","text":"Once upon a time"}'
_NAMED_TOOL = '{"type":"function","function":{"name":"..."}}'
_ONE_A_LINE = "send each command as one JSON object on one line (`jq -c .` does that)"

# What other servers call our fields, where spelling alone would not suggest them.
_OTHER_NAMES = {
    "prompt": "text",
    "input": "text",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "temp": "temperature",
    "stop_sequences": "stop",
    "response_format": "json_schema",
    "schema": "json_schema",
    "top_logprobs": "logprobs",
    "file": "path",
}
_TYPE_NAMES = {
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_FRAGMENT = re.compile(r'\s*(?:[\[\]{}]+,?\s*$|"[^"]*"\s*[:,])')
_SURROGATE = re.compile("[\ud800-\udfff]")


def explain_undecodable(data: bytes, failure: Exception) -> tuple[object, TokendError]:
    """The error, and whatever a lenient parser makes of the line, from which its id may yet be read."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]:
        return None, BadJson("the line looks like UTF-16; send UTF-8 (`iconv -f UTF-16 -t UTF-8` converts it)")
    text = data.decode(errors="surrogateescape")
    try:
        fields = json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 300 else math.inf)
    except ValueError:
        fields = None
    try:
        data.decode()
    except UnicodeDecodeError as bad:
        return fields, BadJson(f"byte {bad.start + 1} (0x{data[bad.start]:02x}) is not valid UTF-8; send UTF-8")
    return fields, next(_unusable_values(fields, ""), None) or _explain_syntax(text, failure)


def explain_invalid(fields: Any, failure: Exception) -> TokendError:
    """For JSON that is not a command."""
    if isinstance(fields, list):
        return BadRequest("a command is a JSON object, not a list; send its items one a line (`jq -c '.[]'` does that)")
    if not isinstance(fields, dict):
        return BadRequest(f"a command is a JSON object such as {_EXAMPLE}; if it is pretty-printed, {_ONE_A_LINE}")
    op = fields.get("op")
    if not isinstance(op, str):
        return BadRequest(f"`op` must name the command, as in {_EXAMPLE}")
    if op not in _FIELDS:
        return BadRequest(f"unknown op `{_clip(op)}`; {_suggest(op, _FIELDS)}")

    problem, _, place = str(failure).rpartition(" - at ")
    path = re.sub(r"^.*`\$\.?|`$", "", place)
    if unknown := [name for name in fields if name != "op" and name not in _FIELDS[op]]:
        return _explain_unknown(unknown[0], op)
    if not problem:
        return BadRequest(f"`{op}` needs {place.removeprefix('Object missing required field ')}")
    if path.startswith("tool_choice"):
        return BadRequest(f'`tool_choice` must be "auto", "none", "required" or {_NAMED_TOOL}')
    if problem.startswith("Object contains unknown field"):
        name = problem.partition("`")[2][:-1]
        known = (Infill if path == "infill" else InfillFile).__struct_fields__
        return BadRequest(f"unknown field `{_clip(name)}` in `{path}`; {_suggest(name, known)}")
    if place.startswith("`key`"):
        return BadRequest(f'the keys of `{path}` must be token ids, as in {{"42": -5}}')
    if problem.startswith("Invalid enum value"):
        return BadRequest(f'`{path}` must be "interactive", "normal" or "background"')
    kind = TooLarge if "length <=" in problem else BadRequest
    return kind(f"`{path}`: {_plain_words(problem)}")


def _explain_syntax(text: str, failure: Exception) -> BadJson:
    reason = str(failure).removeprefix("JSON is malformed: ")
    if _FRAGMENT.match(text):
        return BadJson(f"the line looks like a part of pretty-printed JSON; {_ONE_A_LINE}")
    if "truncated" in reason:
        return BadJson(f"the line ends before its JSON does; if it is pretty-printed over several lines, {_ONE_A_LINE}")
    if "}\r{" in text:
        return BadJson("the lines end in CR alone; end them with LF or CRLF")
    if "trailing characters" in reason:
        return BadJson(f"more follows the end of the JSON value {reason[reason.index('(') :]}; {_ONE_A_LINE}")
    return BadJson(f"the line is not JSON: {reason}; send one object a line, such as {_EXAMPLE}")


def _unusable_values(value: object, path: str) -> Iterator[TokendError]:
    """What some JSON libraries write, though it is no number or no text."""
    if isinstance(value, float) and not math.isfinite(value):
        yield BadRequest(f"`{path or 'the line'}` is NaN, infinite or too large; give a finite number")
    elif isinstance(value, str) and (half := _SURROGATE.search(value)):
        yield BadRequest(
            f"`{path or 'the line'}` holds a lone surrogate (\\u{ord(half[0]):04x}); cut text between whole characters"
        )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if type(item) is not int:  # a list of tokens may be long
                yield from _unusable_values(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _unusable_values(key, path)
            yield from _unusable_values(item, f"{path}.{_clip(key)}".removeprefix("."))


def _explain_unknown(name: str, op: str) -> BadRequest:
    owners = [other for other, known in _FIELDS.items() if name in known]
    advice = f"it belongs to {listing(owners, 'and')}" if owners else _suggest(name, _FIELDS[op])
    return BadRequest(f"unknown field `{_clip(name)}` in `{op}`; {advice}")


def _suggest(name: str, known: Collection[str]) -> str:
    name = _clip(name).lower()
    meant = _OTHER_NAMES[name] if _OTHER_NAMES.get(name) in known else name
    close = difflib.get_close_matches(meant, known, n=1, cutoff=0.7)
    return f"did you mean `{close[0]}`?" if close else f"leave it out, or use one of {listing(list(known), 'or')}"


def _plain_words(problem: str) -> str:
    """Turns msgspec's "Expected `int | null`, got `str`" into "expected an integer, got a string"."""

    def spell(types: re.Match[str]) -> str:
        return " or ".join(_TYPE_NAMES.get(name, name) for name in types[1].removesuffix(" | null").split(" | "))

    return re.sub(r"`([a-z |]+)`", spell, problem[0].lower() + problem[1:]) if "Expected" in problem else problem


def _clip(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
