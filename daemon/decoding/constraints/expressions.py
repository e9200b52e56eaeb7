"""The syntax tree that a schema's patterns and GBNF's rules share. Nodes are compared by identity."""

from collections.abc import Iterable
from dataclasses import dataclass

# A set of characters is an int with a bit for each code point. So `~` is its complement, and -1 is all of them.
ALL = -1
NO_MATCH = r"[^\s\S]"
_SURROGATES = range(0xD800, 0xE000)
_END = 0x110000


class Expression:
    pass


@dataclass(eq=False)
class Characters(Expression):
    bits: int


@dataclass(eq=False)
class Series(Expression):
    items: list[Expression]


@dataclass(eq=False)
class Choice(Expression):
    items: list[Expression]


@dataclass(eq=False)
class Repeat(Expression):
    item: Expression
    least: int
    most: int | None

    @property
    def quantifier(self) -> str:
        short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((self.least, self.most))
        return short or f"{{{self.least},{'' if self.most is None else self.most}}}"


def span(first: int, last: int) -> int:
    """The code points from `first` to `last`; none if they are in the wrong order."""
    return (1 << last + 1) - (1 << first) if first <= last else 0


def disjoint_parts(sets: Iterable[int], within: int = ALL) -> list[int]:
    """The fewest parts of `within` such that each is wholly in or out of every set."""
    parts = [within]
    for bits in sets:
        parts = [half for part in parts for half in (part & bits, part & ~bits) if half]
    return parts


def regex_class(bits: int) -> str:
    """In Rust's syntax, which has no surrogates."""
    changes, edges = bits ^ bits << 1, [_END] * (bits < 0)
    while changes:
        edges.append(changes.bit_length() - 1)
        changes ^= 1 << edges[-1]
    edges = [_SURROGATES.stop if edge in _SURROGATES else min(edge, _END) for edge in reversed(edges)]
    ranges = [
        (start, _SURROGATES.start - 1 if stop == _SURROGATES.stop else stop - 1)
        for start, stop in zip(edges[::2], edges[1::2], strict=True)
        if start < stop
    ]
    if not ranges:
        return NO_MATCH
    inside = "".join(escaped(chr(first)) + (f"-{escaped(chr(last))}" if last > first else "") for first, last in ranges)
    return inside if bits > 0 and bits.bit_count() == 1 else f"[{inside}]"


def escaped(text: str) -> str:
    """A regular expression for just this text, which Python can read too."""
    return "".join(c if c.isalnum() else f"\\x{ord(c):02x}" if c.isascii() else f"\\U{ord(c):08x}" for c in text)
