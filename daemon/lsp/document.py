"""An open document, kept as lines so that an edit costs little in a file of any size.

pygls has such a class, but it copies the whole text at each edit, and also ends lines at form feeds and at U+2028,
which puts every later edit on the wrong line.
"""

import io
import re
from collections import deque
from typing import NamedTuple

_SURROGATE = re.compile("[\ud800-\udfff]")
_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}  # and the bytes of a unit
_EDITS_REMEMBERED = 10_000


class Point(NamedTuple):
    row: int
    column: int  # in characters


class Span(NamedTuple):
    start: Point
    end: Point


class Selection(NamedTuple):
    """Some text, and where it was at one revision of its document."""

    span: Span
    text: str
    revision: int


class _Edit(NamedTuple):
    revision: int  # the one that it made
    end_row: int  # the rows from here on
    shift: int  # moved down by this many


class Document:
    """The texts that it gives have LF line endings, whatever the editor's are."""

    def __init__(
        self, uri: str, name: str, text: str, language: str = "", version: int = 0, encoding: str = "utf-16"
    ) -> None:
        self.uri, self.name, self.language = uri, name, language
        self.version = version  # the editor's number
        self.revision = 0  # counts edits
        self.cursor = Point(0, 0)  # where the user was last seen
        self._codec, self._unit = _CODECS[encoding]
        self._lines = _split(text)
        self._edits: deque[_Edit] = deque(maxlen=_EDITS_REMEMBERED)

    def line(self, row: int) -> str:
        return self._lines[row].rstrip("\r\n")

    def point(self, row: int, units: int) -> Point:
        """From a position in the editor's encoding. One beyond the line or the document means its end."""
        if row >= len(self._lines):
            return Point(len(self._lines) - 1, len(self._lines[-1]))
        head = self.line(row)[:units]
        if not head.isascii():
            head = head.encode(self._codec)[: units * self._unit].decode(self._codec, errors="ignore")
        return Point(row, len(head))

    def units(self, point: Point) -> int:
        """The column in the editor's encoding."""
        return len(self._lines[point.row][: point.column].encode(self._codec)) // self._unit

    def edit(self, span: Span, text: str) -> None:
        (first, start), (last, end) = span
        kept_before, kept_after = self._lines[first][:start], self._lines[last][end:]
        if first and self._lines[first - 1].endswith("\r"):  # an LF may join it
            first -= 1
            kept_before = self._lines[first] + kept_before
        lines = _split(kept_before + text + kept_after)
        self._replace(first, last + 1, lines if last + 1 == len(self._lines) else lines[:-1])

    def set_text(self, text: str) -> None:
        self._replace(0, len(self._lines), _split(text))

    def before(self, point: Point, chars: int) -> str:
        """The last `chars` characters before the point."""
        row, pieces = point.row, [self._lines[point.row][max(0, point.column - chars) : point.column]]
        wanted = chars - len(pieces[0])
        while wanted > 0 and row > 0:
            row -= 1
            pieces.append(_with_lf(self._lines[row][-wanted - 1 :])[-wanted:])
            wanted -= len(pieces[-1])
        return "".join(reversed(pieces))

    def after(self, point: Point, chars: int) -> str:
        """The first `chars` characters after the point."""
        (row, column), pieces = point, []
        while chars > 0 and row < len(self._lines):
            pieces.append(_with_lf(self._lines[row][column : column + chars]))
            row, column, chars = row + 1, 0, chars - len(pieces[-1])
        return "".join(pieces)

    def select(self, span: Span) -> Selection:
        (first, start), (last, end) = span
        lines = self._lines[first : last + 1]
        lines[-1] = lines[-1][:end]
        return Selection(span, "".join(map(_with_lf, lines))[start:], self.revision)

    def find(self, selection: Selection) -> Span | None:
        """Where the selection is now. None if it has been edited."""
        (first, start), (last, end) = selection.span
        for edit in self._edits:
            if edit.revision > selection.revision and edit.end_row <= first:
                first, last = first + edit.shift, last + edit.shift
        span = Span(Point(first, start), Point(last, end))
        return span if first >= 0 and last < len(self._lines) and self.select(span).text == selection.text else None

    def with_line_endings(self, text: str, row: int) -> str:
        """`text`, with the line ending that the document has at that row."""
        line = self._lines[max(0, min(row, len(self._lines) - 2))]
        return text.replace("\n", line[len(line.rstrip("\r\n")) :] or "\n")

    def _replace(self, first: int, end: int, lines: list[str]) -> None:
        """Editors send whole lines or whole documents for one keystroke, so this looks for what really changed."""
        old = self._lines[first:end]
        head = _common_start(old, lines)
        tail = _common_start(old[head:][::-1], lines[head:][::-1])
        self._lines[first:end] = lines
        self.revision += 1
        self._edits.append(_Edit(self.revision, end - tail, len(lines) - len(old)))
        row = min(first + max(head, len(lines) - tail - 1), len(self._lines) - 1)
        was = old[-tail - 1].rstrip("\r\n") if len(old) > head + tail else ""
        self.cursor = Point(row, _end_of_change(was, self.line(row)))


def _split(text: str) -> list[str]:
    """Lines with their endings. The last has none, and may be empty."""
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text)  # JSON can hold half of a pair, and UTF-8 cannot
    lines = io.StringIO(text, newline="").readlines()
    return lines if lines and not lines[-1].endswith(("\r", "\n")) else [*lines, ""]


def _with_lf(line: str) -> str:
    return line.rstrip("\r\n") + "\n" if line.endswith(("\r", "\r\n")) else line


def _common_start(ours: list[str], theirs: list[str]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(differing, min(len(ours), len(theirs)))


def _end_of_change(old: str, new: str) -> int:
    """The column after which the new line ends as the old one did. By halves, as a line may have megabytes."""
    same, most = 0, min(len(old), len(new))
    while same < most:
        middle = (same + most + 1) // 2
        if old[-middle : len(old) - same] == new[-middle : len(new) - same]:
            same = middle
        else:
            most = middle - 1
    return len(new) - same
