"""Rules that end a decode by its text. Each is fed the text piece by piece, and answers in offsets into all of it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

from tokend.daemon.protocol.commands import SamplingCommand
from tokend.models.text.tokenizer import Tokenizer


class StopRule(Protocol):
    safe: int  # no later cut falls before this

    def feed(self, text: str, offset: int) -> int | None:
        """Take the text that starts at `offset`. Returns where to cut, if the decode is to stop."""


def stop_rules(command: SamplingCommand, tokenizer: Tokenizer) -> list[StopRule]:
    rules: list[StopRule] = []
    if stops := [command.stop] if isinstance(command.stop, str) else command.stop:
        rules.append(StopStrings(stops))
        if spelling_controls := [stop for stop in stops if tokenizer.controls.find(stop, 0)]:
            rules.append(ControlStops(spelling_controls))
    if command.max_lines is not None:
        rules.append(MaxLines(command.max_lines))
    if command.min_indent:
        rules.append(MinIndent(command.min_indent))
    return rules


class StopStrings:
    """Cuts where the earliest stop string begins."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.safe = 0
        self.matched: str | None = None  # of two that begin together, the shorter
        self._stops = sorted(stops)
        self._tail = ""  # the text from `safe` on: the beginning of a stop string

    def feed(self, text: str, offset: int) -> int | None:
        tail = self._tail + text
        found = [(tail.index(stop), stop) for stop in self._stops if stop in tail]
        if found:
            index, self.matched = min(found)
            return self.safe + index
        start = 0
        while start < len(tail) and not self._begins_a_stop(tail[start:]):
            start += 1
        self.safe += start
        self._tail = tail[start:]
        return None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class ControlStops:
    """Stop strings that spell a control token. Such a token has no text, so they are matched against its spelling."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.safe = 0
        self._spelled = StopStrings(stops)
        self._offsets: list[int] = []  # in the text, of each character that `_spelled` has been fed

    @property
    def matched(self) -> str | None:
        return self._spelled.matched

    def feed(self, text: str, offset: int) -> int | None:
        return self._feed(text, range(offset, offset + len(text)), offset + len(text))

    def feed_control(self, spelling: str, offset: int) -> int | None:
        return self._feed(spelling, [offset] * len(spelling), offset)

    def _feed(self, text: str, offsets: Sequence[int], end: int) -> int | None:
        self._offsets += offsets
        cut = self._spelled.feed(text, 0)
        self.safe = self._offsets[self._spelled.safe] if self._spelled.safe < len(self._offsets) else end
        return None if cut is None else self._offsets[cut]


class MaxLines:
    """Cuts before the LF or CRLF that ends the last line."""

    def __init__(self, lines: int) -> None:
        self.safe = 0
        self._lines_left = lines

    def feed(self, text: str, offset: int) -> int | None:
        for at, character in enumerate(text, offset):
            if character == "\n":
                self._lines_left -= 1
                if not self._lines_left:
                    return self.safe
            self.safe = at if character == "\r" and self._lines_left == 1 else at + 1
        return None


class MinIndent:
    """Cuts off a line that is indented too little, with the blank lines and the line ending before it."""

    def __init__(self, columns: int) -> None:
        self.safe = 0
        self._columns = columns
        self._indent: int | None = None  # of a later line that is blank so far

    def feed(self, text: str, offset: int) -> int | None:
        for at, character in enumerate(text, offset):
            if character == "\n":
                self._indent = 0
            elif self._indent is None:
                self.safe = at if character == "\r" else at + 1
            elif character in " \t":
                self._indent += 1
            elif character != "\r":
                if self._indent < self._columns:
                    return self.safe
                self._indent, self.safe = None, at + 1
        return None
