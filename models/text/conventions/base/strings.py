"""A string schema as a regular expression, for conventions that write strings with no escapes."""

import re

from msgspec import Struct

from tokend.models.text.conventions.base.schemas import Schema, Unenforceable, require_only

ANY = "(?s:.*)"

# The usual spellings of each format.
_DATE = (
    r"[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:[12]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z\d](?:[a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "email": rf"[\w%+-]+(?:\.[\w%+-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{_URI_PART}(?:#{_URI_PART})?",
    "uuid": r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_IN_LARK = {"/": r"\x2f", r"\/": r"\x2f", "\n": r"\n", "\r": r"\r", **_ASCII_CLASSES}
_CHARACTER = re.compile(r"\\.|.", re.DOTALL)
_ATOM = re.compile(r"\[\^?(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


class Strings(Struct, frozen=True):
    """Those that all the regexes match, and whose length is within bounds."""

    regexes: tuple[str, ...] = ()
    min_length: int = 0
    max_length: int | None = None

    def terminal(self) -> str:
        length = [any_characters(self.min_length, self.max_length)] if self != Strings(self.regexes) else []
        return " & ".join(f"/(?:{regex})/" for regex in [*self.regexes, *length] or [ANY])


def strings_of(schema: Schema, *also: str) -> Strings:
    regexes = list(also)
    if "enum" in schema:
        return Strings(("|".join(map(escape, schema["enum"])), *also))
    require_only(schema, "minLength", "maxLength", "pattern", "format")
    if "pattern" in schema:
        regexes.append(_anchored(schema["pattern"]))
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise Unenforceable
        regexes.append(_for_lark(_FORMATS[schema["format"]]))
    return Strings(tuple(regexes), schema.get("minLength", 0), schema.get("maxLength"))


def any_characters(least: int, most: int | None) -> str:
    return f"(?s:.{{{least},{'' if most is None else most}}})"


def escape(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    wholes = []
    for atoms in alternatives:
        atoms = atoms[1:] if atoms[:1] == ["^"] else [ANY, *atoms]
        atoms = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, ANY]
        if {"^", "$", r"\A", r"\z"} & set(atoms):
            raise Unenforceable
        wholes.append("".join(atoms))
    return _for_lark("|".join(wholes))


def _for_lark(regex: str) -> str:
    return _CHARACTER.sub(lambda found: _IN_LARK.get(found[0], found[0]), regex)
