"""Reads GBNF. Beyond what llama.cpp reads, a name may have `_` and any letter, and a count may span lines."""

import re
from dataclasses import dataclass, field
from typing import NoReturn

from tokend.daemon.decoding.constraints.expressions import ALL, Characters, Choice, Expression, Repeat, Series, span

MAX_DEPTH = 256  # of parentheses, as in llama.cpp

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_NUMBER = re.compile(r"[0-9]{1,9}")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_HEX = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '"\\[]-'}}
_TOKEN = re.compile(r"!?<(?:\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\]|[^\[>][^>]*)>")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Text(Expression):
    text: str


@dataclass(eq=False)
class Token(Expression):
    spelling: str  # such as <think>, <[7,10-12]> or !<think>


@dataclass(eq=False)
class Reference(Expression):
    name: str
    position: int
    body: Expression = field(init=False, repr=False)


def children(node: Expression) -> list[Expression]:
    if isinstance(node, Series | Choice):
        return node.items
    if isinstance(node, Repeat):
        return [node.item]
    return [node.body] if isinstance(node, Reference) else []


def parse(text: str) -> Expression:
    """The body of `root`, from which references lead to the other rules."""
    return _Parser(text).grammar()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._references: list[Reference] = []

    def grammar(self) -> Expression:
        rules = {}
        while self._skip(lines=True):
            name = self._match(_NAME) or self._fail("expected a rule's name")
            self._skip(lines=False)
            self._expect("::=")
            rules[name] = self._choice(0)
            if self._skip(lines=False) not in "\r\n":
                self._fail("expected the end of the rule")
        for reference in self._references:
            if reference.name not in rules:
                self._at = reference.position
                self._fail(f"the rule `{reference.name}` is not defined")
            reference.body = rules[reference.name]
        if "root" not in rules:
            raise ValueError("there is no rule named `root`")
        return rules["root"]

    def _choice(self, depth: int) -> Expression:
        options: list[Expression] = []
        while not options or self._take("|"):
            self._skip(lines=True)
            items: list[Expression] = []
            while (first := self._skip(lines=depth > 0)) not in ("", "|", ")", "\r", "\n"):
                if first in "*+?{" and items:
                    least, most = self._counts()
                    items[-1] = Text("") if most == 0 else Repeat(items[-1], least, most)
                elif self._take("("):
                    if depth == MAX_DEPTH:
                        self._fail(f"parentheses nest over {MAX_DEPTH} deep")
                    items.append(self._choice(depth + 1))
                    self._expect(")")
                else:
                    items.append(self._atom())
            options.append(Series(items) if len(items) > 1 else items[0] if items else Text(""))
        return Choice(options) if len(options) > 1 else options[0]

    def _atom(self) -> Expression:
        start = self._at
        if self._take('"'):
            pieces = []
            while not self._take('"'):
                pieces.append(self._match(_PLAIN_TEXT) or chr(self._character(start, literal=True)))
            return Text("".join(pieces))
        if self._take("["):
            return self._class(start)
        if self._take("."):
            return Characters(ALL)
        if spelling := self._match(_TOKEN):
            return Token(spelling)
        name = self._match(_NAME) or self._fail("expected a string, a class, a token, a rule's name or `(`")
        self._references.append(Reference(name, start))
        return self._references[-1]

    def _class(self, start: int) -> Expression:
        negated, bits = self._take("^"), 0
        if self._take("]"):
            return Text("")  # as llama.cpp reads [] and [^]
        while not self._take("]"):
            first = last = self._character(start)
            if not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._character(start)
            bits |= span(first, last)
        return Characters(~bits if negated else bits)

    def _character(self, start: int, literal: bool = False) -> int:
        if self._at == len(self._text):
            self._at = start
            self._fail(f"this `{self._text[start]}` is never closed")
        if spelling := self._match(_HEX):
            code = int(spelling[2:], 16)
            if literal and (code > 0x10FFFF or 0xD800 <= code < 0xE000):
                self._at -= len(spelling)
                self._fail(f"{spelling} is not a character")
            return min(code, 0x110000)
        spelling = self._text[self._at : self._at + 2]
        if spelling[0] == "\\" and spelling[1:] not in _ESCAPES:
            self._fail(f"{spelling} is not an escape sequence")
        self._at += 2 if spelling[0] == "\\" else 1
        return ord(_ESCAPES[spelling[1]] if spelling[0] == "\\" else spelling[0])

    def _counts(self) -> tuple[int, int | None]:
        start = self._at
        self._at += 1
        if self._text[start] in _COUNTS:
            return _COUNTS[self._text[start]]
        least = self._number()
        if least is None:
            self._fail("expected a number")
        most = self._number() if self._take(",") else least
        self._expect("}")
        if most is not None and most < least:
            self._at = start
            self._fail("the second count is less than the first")
        return least, most

    def _number(self) -> int | None:
        self._skip(lines=True)
        digits = self._match(_NUMBER)
        self._skip(lines=True)
        return int(digits) if digits else None

    def _skip(self, lines: bool) -> str:
        """Passes spaces and comments, and gives the character after them."""
        self._match(_SPACE_AND_LINES if lines else _SPACE)
        return self._text[self._at : self._at + 1]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected `{text}`")

    def _fail(self, problem: str) -> NoReturn:
        before = self._text[: self._at].split("\n")
        excerpt = before[-1][-40:] + self._text[self._at : self._at + 40].split("\n")[0]
        raise ValueError(f"{problem}, at line {len(before)}, column {len(before[-1]) + 1}: {excerpt.strip()}")
