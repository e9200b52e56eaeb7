"""A vocabulary's tokens or merges, left as the bytes that the GGUF file has.

Making Python strings of them, and a dict of those, would be most of a start for a large vocabulary. A short prompt
needs a few dozen. So both are made only once there has been enough use to pay for them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

LENGTH_BYTES = 8  # before each string
INDEX_BITS = 24
_SEPARATOR = "\1" + "\0" * 7
_AT_A_TIME = 4096  # strings made in one call, which holds the GIL
_MIXER = 0x9E3779B97F4A7C15
_PROBES_PER_STRING = 0.25  # a search costs about as much as four entries of a dict


def words_of(data: bytes | bytearray) -> NDArray[np.uint64]:
    """The eight bytes that start at each offset."""
    return np.ndarray(max(0, len(data) - 7), "<u8", data, strides=1)


def _decode(data: bytes | bytearray) -> str:
    return data.decode(errors="surrogateescape")  # some tokens are not whole characters, and their bytes must survive


def _stored(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return len(data).to_bytes(LENGTH_BYTES, "little") + data


class StringTable(Sequence[str]):
    """It compares equal to a list of the same strings, and a slice of it is a list."""

    def __init__(self, data: bytes, offsets: NDArray[np.int64]) -> None:
        """`offsets` has where each string's length is, and then the end."""
        self.data, self.offsets = data, offsets
        self._bounds = offsets.data
        self._strings: list[str] | None = None

    @classmethod
    def of(cls, strings: Iterable[str]) -> "StringTable":
        pieces = list(map(_stored, strings))
        return cls(b"".join(pieces), np.cumsum([0, *map(len, pieces)]))

    def __reduce__(self) -> tuple[object, ...]:
        return StringTable, (self.data, self.offsets)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if self._strings is not None:
            return self._strings[index]
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[each] for each in found]
        return _decode(self.data[self._bounds[found] + LENGTH_BYTES : self._bounds[found + 1]])

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings())

    def __eq__(self, other: object) -> bool:
        return self.data == other.data if isinstance(other, StringTable) else self.strings() == other

    def strings(self) -> list[str]:
        if self._strings is None:
            strings: list[str] = []
            for first in range(0, len(self), _AT_A_TIME):
                strings += self._decode_many(first, min(len(self), first + _AT_A_TIME))
            self._strings = strings
        return self._strings

    def _decode_many(self, first: int, stop: int) -> list[str]:
        """Every length becomes the same separator, at which one decoded text is split."""
        window = bytearray(self.data[self._bounds[first] : self._bounds[stop]])
        words_of(window)[self.offsets[first:stop] - self.offsets[first]] = 1
        strings = _decode(window).split(_SEPARATOR)[1:]
        return strings if len(strings) == stop - first else self[first:stop]


def _hash(head: Any, tail: Any, length: Any) -> Any:
    """Of a string's first and last eight bytes, for numbers and for arrays. Its lowest bits are left for an index."""
    mixed = (head + length) * _MIXER & 2**64 - 1
    return ((mixed ^ mixed >> 29 ^ tail) * _MIXER & 2**64 - 1) >> INDEX_BITS << INDEX_BITS


class StringIndex(Mapping[str, int]):
    """Where each string is in a table: its first place if it has several, or its `last`."""

    def __init__(self, table: StringTable, *, last: bool) -> None:
        self._table, self._last = table, last
        self._probes_left = len(table) * _PROBES_PER_STRING

    def get(self, text: str, default: Any = None, /) -> Any:
        if self._probes_left <= 0:
            return self._dict.get(text, default)
        found = self._search(text)
        return found[-1 if self._last else 0] if found else default

    def __getitem__(self, text: str) -> int:
        index: int | None = self.get(text)
        if index is None:
            raise KeyError(text)
        return index

    def __iter__(self) -> Iterator[str]:
        return iter(self._dict)

    def __len__(self) -> int:
        return len(self._dict)

    def _search(self, text: str) -> list[int]:
        try:
            stored = _stored(text)
        except UnicodeEncodeError:
            return []
        keys, length = self._keys, len(stored) - LENGTH_BYTES
        head, tail = stored[min(LENGTH_BYTES, length) :][:8], stored[-8:]
        key = _hash(int.from_bytes(head, "little"), int.from_bytes(tail, "little"), length)
        first = bisect_left(keys, key)
        candidates = [each - key for each in keys[first : bisect_left(keys, key + (1 << INDEX_BITS), first)]]
        self._probes_left -= 1 + len(candidates)
        return [index for index in candidates if self._table[index] == text]

    @cached_property
    def _keys(self) -> memoryview:
        """Each string's hash and index, sorted."""
        words, offsets = words_of(self._table.data), self._table.offsets
        starts, tails = offsets[:-1] + LENGTH_BYTES, offsets[1:] - 8
        keys = _hash(words[np.minimum(starts, tails)], words[tails], (offsets[1:] - starts).view(np.uint64))
        keys |= np.arange(len(keys), dtype=np.uint64)
        keys.sort()
        return memoryview(keys)

    @cached_property
    def _dict(self) -> dict[str, int]:
        strings, found = self._table.strings(), dict[str, int]()
        order = range(len(strings))[:: 1 if self._last else -1]
        for done in range(0, len(order), _AT_A_TIME):
            indexes = order[done : done + _AT_A_TIME]
            found.update(zip(map(strings.__getitem__, indexes), indexes, strict=True))
        self.get = found.get  # type: ignore[method-assign]  # from now on, no Python runs for a lookup
        return found
