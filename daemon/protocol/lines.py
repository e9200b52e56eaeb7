"""Cuts a byte stream into numbered lines, holding at most one line's worth of it."""

from collections.abc import Iterator

from msgspec import Struct

from tokend.daemon.protocol import limits

_HEAD_BYTES = 1 << 16


class Line(Struct, frozen=True):
    number: int  # from 1, blank lines included
    data: bytes
    overlong: bool = False  # if so, `data` is only its head


class LineSplitter:
    def __init__(self, limit: int = limits.LINE_BYTES) -> None:
        self._limit = limit
        self._held = bytearray()
        self.number = 1  # of the line being read
        self._skipping = False

    def feed(self, chunk: bytes) -> Iterator[Line]:
        """An empty chunk ends the stream. An overlong line comes out once it passes the limit, not when it ends."""
        *ended, rest = (chunk or b"\n").split(b"\n")
        for part in ended:
            yield from self._hold(part)
            if self._held:
                yield Line(self.number, self._take(len(self._held)))
            self.number += 1
            self._skipping = False
        yield from self._hold(rest)

    def _hold(self, part: bytes) -> Iterator[Line]:
        if self._skipping:
            return
        self._held += part
        if len(self._held) - self._held.endswith(b"\r") > self._limit:
            self._skipping = True
            yield Line(self.number, self._take(_HEAD_BYTES), overlong=True)

    def _take(self, size: int) -> bytes:
        held, self._held = self._held, bytearray()
        return bytes(memoryview(held)[:size])
