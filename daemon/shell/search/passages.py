"""Cuts a text into passages at places that the text itself marks, so that an edit changes only those near it."""

from collections.abc import Iterator

from msgspec import Struct

MAX_CHARS = 800  # about 200 tokens of code, which the smallest embedders take whole
# A passage ends at a blank line once it is this long. One before a line with no indent, such as the next function or
# heading, is the better place, and is taken sooner.
_ENOUGH_CHARS, _ENOUGH_BEFORE_MARGIN = 400, 60


class Passage(Struct, frozen=True):
    path: str
    line: int  # the first, counted from 1
    last_line: int
    text: str


def passages(path: str, text: str) -> Iterator[Passage]:
    """All of the text but its blank space is in one of them."""
    held, first, last = "", 0, 0
    for number, line in enumerate(text.split("\n"), 1):
        for start in range(0, len(line.rstrip()), MAX_CHARS):
            piece = line.rstrip()[start : start + MAX_CHARS]
            gap = "\n" * (number - last)
            enough = _ENOUGH_CHARS if piece[0].isspace() else _ENOUGH_BEFORE_MARGIN
            if held and (len(held + gap + piece) > MAX_CHARS or (len(gap) > 1 and len(held) >= enough)):
                yield Passage(path, first, last, held)
                held = ""
            if piece.strip():
                held, first, last = (held + gap + piece, first, number) if held else (piece, number, number)
    if held:
        yield Passage(path, first, last, held)
