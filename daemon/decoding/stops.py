"""Rules that end a decode by its text. Each is fed the text piece by piece, and answers in offsets into all of it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

from tokend.daemon.protocol.commands import SamplingCommand


class StopRule(Protocol):
    safe: int  # no later cut falls before this

    def feed(self, text: str, offset: int) -> int | None:
        """Take the text that starts at `offset`. Returns where to cut, if the decode is to stop."""


def stop_rules(command: SamplingCommand) -> list[StopRule]:
    rules: list[StopRule] = []
    if command.stop:
        rules.append(StopStrings([command.stop] if isinstance(command.stop, str) else command.stop))
    if command.max_lines is not None:
        rules.append(MaxLines(command.max_lines))
    if command.min_indent:
        rules.append(MinIndent(command.min_indent))
    return rules


class StopStrings:
    """Cuts where the earliest stop string begins."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.safe = 0
        self._stops = sorted(stops)
        self._tail = ""  # the text from `safe` on: the beginning of a stop string

    def feed(self, text: str, offset: int) -> int | None:
        tail = self._tail + text
        found = [tail.index(stop) for stop in self._stops if stop in tail]
        if found:
            return self.safe + min(found)
        start = 0
        while start < len(tail) and not self._begins_a_stop(tail[start:]):
            start += 1
        self.safe += start
        self._tail = tail[start:]
        return None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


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
