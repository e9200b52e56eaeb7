"""Cuts a text into passages at places that the text itself marks, so that an edit changes only those near it."""

from collections.abc import Iterator

from msgspec import Struct

MAX_CHARS = 800  # about 200 tokens of code, which the smallest embedders take whole
# A passage ends at a blank line once it is this long. One before a line with no indent, such as the next function or
# heading, is the better place, and is taken sooner.
_ENOUGH_CHARS, _ENOUGH_BEFORE_MARGIN = 400, 60
SCRAP_CHARS = 120  # the end of a function, left over by a cut, says too little alone if it is shorter


class Passage(Struct, frozen=True):
    path: str
    line: int  # the first, counted from 1
    last_line: int
    text: str


def passages(path: str, text: str) -> Iterator[Passage]:
    """All of the text but its blank space is in one of them. A scrap joins the one before, even past MAX_CHARS."""
    held = None
    for passage in _cut(path, text):
        joined = "\n" * (passage.line - held.last_line) + passage.text if held else ""
        if held and passage.text[0].isspace() and len(joined) <= SCRAP_CHARS:
            yield Passage(path, held.line, passage.last_line, held.text + joined)
            held = None
        else:
            yield from [held] if held else []
            held = passage
    yield from [held] if held else []


def _cut(path: str, text: str) -> Iterator[Passage]:
    held, first, last = "", 0, 0
    for number, line in enumerate(text.split("\n"), 1):
        for start in range(0, len(line := line.rstrip()), MAX_CHARS):
            piece = line[start : start + MAX_CHARS]
            gap = "\n" * (number - last)
            enough = _ENOUGH_CHARS if piece[0].isspace() else 0 if held[:1].isspace() else _ENOUGH_BEFORE_MARGIN
            if held and (len(held + gap + piece) > MAX_CHARS or (len(gap) > 1 and len(held) >= enough)):
                yield Passage(path, first, last, held)
                held = ""
            if piece.strip():
                held, first, last = (held + gap + piece, first, number) if held else (piece, number, number)
    if held:
        yield Passage(path, first, last, held)
