r"""Reads a schema's `pattern`, in the syntax that JavaScript and Python share.

They differ on what `\w`, `\d`, `\s` and `$` match. So a pattern is read either narrowly, as matching only what it does
for both, or widely, as matching what it does for either.
"""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import regex  # type: ignore[import-untyped]

from tokend.daemon.decoding.constraints.expressions import Characters, Choice, Expression, Repeat, Series, span

_GROUP = re.compile(r"\((?:\?(?:[:=!]|P?<\w+>)|(?!\?))")
_QUANTIFIER = re.compile(r"(?:[*+?]|\{([0-9]+)(,?)([0-9]*)\})\??")
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[pP]\{[\w=]+\}|.)|[^\\]", re.DOTALL)
_OTHER_DIALECTS = re.compile(r"\[:\^?[a-z]+:\]|&&|\{,[0-9]")
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_DIGITS = span(48, 57)
_ASCII_CLASSES = {"d": _DIGITS, "w": _DIGITS | span(65, 90) | 1 << 95 | span(97, 122), "s": span(9, 13) | 1 << 32}


class UnknownSyntax(ValueError):
    pass


@dataclass(eq=False)
class Anchor(Expression):
    at_start: bool


@dataclass(eq=False)
class Lookahead(Expression):
    item: Expression
    wanted: bool


@cache
def parse(pattern: str, narrow: bool) -> Choice:
    """A choice among series."""
    parser = _Parser(pattern)
    tree = parser.choice(narrow)
    if parser.at < len(pattern) or _OTHER_DIALECTS.search(pattern):
        raise UnknownSyntax
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self.at = text, 0

    def choice(self, narrow: bool) -> Choice:
        options: list[Expression] = []
        while not options or self._take("|"):
            items: list[Expression] = []
            while self._text[self.at : self.at + 1] not in ("", "|", ")"):
                item = self._atom(narrow)
                if found := self._match(_QUANTIFIER):
                    least, most = _COUNTS.get(found[0][0]) or (int(found[1]), int(found[3] or found[1]))
                    if most is not None and most < least:
                        raise UnknownSyntax
                    item = Repeat(item, least, None if found[2] and not found[3] else most)
                items.append(item)
            options.append(Series(items))
        return Choice(options)

    def _atom(self, narrow: bool) -> Expression:
        if group := self._match(_GROUP):
            inside = self.choice(narrow != (group[0] == "(?!"))
            if not self._take(")"):
                raise UnknownSyntax
            return Lookahead(inside, group[0] == "(?=") if group[0] in ("(?=", "(?!") else inside
        if self._text[self.at] == "(" or self._match(_QUANTIFIER):
            raise UnknownSyntax
        if self._take("^") or self._take(r"\A"):
            return Anchor(at_start=True)
        if self._take("$"):
            end = Anchor(at_start=False)
            return end if narrow else Lookahead(Series([Repeat(Characters(1 << 10), 0, 1), end]), True)
        if self._take("."):
            return Characters(~(1 << 10))
        return Characters(self._class(narrow) if self._take("[") else self._characters(narrow))

    def _class(self, narrow: bool) -> int:
        negated, bits = self._take("^"), 0
        while not (bits and self._take("]")):
            first = self._characters(narrow != negated)
            bits |= first
            if first > 0 and first.bit_count() == 1 and not self._text.startswith("-]", self.at) and self._take("-"):
                last = self._characters(narrow != negated)
                if last < first or last.bit_count() > 1:
                    raise UnknownSyntax
                bits |= span(first.bit_length() - 1, last.bit_length() - 1)
        return ~bits if negated else bits

    def _characters(self, narrow: bool) -> int:
        if not (found := self._match(_CHARACTER)):
            raise UnknownSyntax
        spelling, letter = found[0], found[0][1:2]
        if not letter.isalnum():
            return 1 << ord(spelling[-1])
        if letter.lower() in _ASCII_CLASSES:
            name = letter.lower()
            bits = _ASCII_CLASSES[name] if narrow == (letter == name) else _unicode_class(f"\\{name}")
            return bits if letter == name else ~bits
        if letter in _CONTROLS and not (letter == "0" and self._text[self.at : self.at + 1].isdigit()):
            return 1 << _CONTROLS[letter]
        if len(spelling) == 2:
            raise UnknownSyntax
        return _unicode_class(spelling) if letter in "pP" else 1 << min(int(spelling[2:], 16), 0x110000)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self.at)
        self.at = found.end() if found else self.at
        return found

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self.at)
        self.at += len(text) * found
        return found


@cache
def _unicode_class(escape: str) -> int:
    everything = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    try:
        runs = (regex if escape[1] in "pP" else re).finditer(f"{escape}+", everything)
    except regex.error:
        raise UnknownSyntax from None
    return sum(span(run.start(), run.end() - 1) for run in runs)
