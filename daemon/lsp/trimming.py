"""Cuts what the model wrote down to what can be inserted at the cursor without repeating the text that follows."""

import re
from itertools import pairwise
from typing import NamedTuple

_OPENERS = {")": "(", "]": "[", "}": "{", ">": "<"}
_QUOTES = "\"'`"
_STRING_OR_CHARACTER = re.compile(r"""(?P<quote>["'`])(?:\\.|(?!(?P=quote)).)*(?P=quote)|.""")
_LINE_CHARS = 1000  # read on either side of the cursor
_LINES_COMPARED = 32


class Trimmed(NamedTuple):
    text: str
    final: bool  # nothing that the model adds can change it


def trim(text: str, before: str, after: str, *, block: bool, ended: bool, cut_short: bool = False) -> Trimmed:
    """Until the model has `ended`, what may yet turn out to be a repetition is held back."""
    line = before.rpartition("\n")[2][-_LINE_CHARS:]
    rest, _, below = after.partition("\n")
    lines = text.split("\n")
    if not block or rest.strip():
        ended, cut_short, lines = ended or len(lines) > 1, cut_short and len(lines) == 1, lines[:1]
    elif cut_short and "".join(lines[:-1]).strip():
        lines, cut_short = lines[:-1], False
    if rest.strip():
        lines[0], closed = _before_rest(lines[0], line, rest[:_LINE_CHARS].strip())
        ended = ended or closed
        if rest[0].isspace():
            lines[0] = lines[0].rstrip()
    whole = [line + lines[0] + rest.rstrip(), *lines[1:]]
    following = [each.rstrip() for each in below.split("\n", _LINES_COMPARED)[:_LINES_COMPARED] if each.strip()]
    complete = len(whole) if ended and not cut_short else len(whole) - 1
    count = min(_before_repetition(whole, complete, following), _before_dedent(whole))
    if complete and following and _wordy(following[0]) and _repeats(lines[0], following[0]):
        count = 0
    if count < len(whole):
        ended = True
    elif complete < count and following and following[0].lstrip().startswith(whole[-1].strip()):
        count -= 1
    kept = "\n".join(lines[:count])
    return Trimmed(kept if rest.strip() and kept.strip() else kept.rstrip(), ended)


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _before_rest(text: str, line: str, rest: str) -> tuple[str, bool]:
    """The part of `text` that goes before the rest of the cursor's line, and whether the model has come to that."""
    closer = rest[0]
    if closer in _QUOTES and len(re.findall(rf"(?<!\\){closer}", line)) % 2:
        if found := re.search(rf"(?<!\\){closer}", text):
            return text[: found.start()], True
    elif closer in _OPENERS and (closer != ">" or line.count("<") > line.count(">")):
        depth = 0
        for piece in _STRING_OR_CHARACTER.finditer(text):
            depth += (piece[0] == _OPENERS[closer]) - (piece[0] == closer)
            if depth < 0:
                return text[: piece.start()], True
        return text, False  # any closer at its end is its own
    if len(rest) >= 3 and rest in text:
        return text[: text.index(rest)], True
    end = text.rstrip()
    for size in range(min(len(end), len(rest)), 0, -1):
        if end.endswith(rest[:size]) and not re.fullmatch(r"\w\w", rest[size - 1 : size + 1]):
            return end[:-size], False
    return text, False


def _before_repetition(lines: list[str], complete: int, following: list[str]) -> int:
    """How many lines come before the next one of the document, or before a copy of those further down."""
    written = [(index, line.rstrip()) for index, line in enumerate(lines[:complete]) if line.strip()]
    pairs = {(one.strip(), other.strip()) for one, other in pairwise(following) if _wordy(one) and _wordy(other)}
    for place, (index, line) in enumerate(written):
        if following and _repeats(line, following[0]):
            return index
        if tuple(each.strip() for _, each in written[place : place + 2]) in pairs:
            return index
        # The first line may well be like one nearby. A later one shows that the model has begun to copy, or to loop.
        if place and _wordy(line) and (line in following or line == written[place - 1][1]):
            return index
    return len(lines)


def _before_dedent(lines: list[str]) -> int:
    """How many lines are in the first one's block."""
    least = len(indentation(lines[0]))
    outside = (index for index, line in enumerate(lines) if line.strip() and len(indentation(line)) < least)
    return next(outside, len(lines))


def _repeats(line: str, other: str) -> bool:
    """A bracket or an `end` at another depth closes another block."""
    return line.strip() == other.strip() if _wordy(other) else line.rstrip() == other


def _wordy(line: str) -> bool:
    return len(line.strip()) > 5 and re.search(r"\w", line) is not None
