"""An index of the positions in a growing list of tokens, by the four tokens before each."""

from array import array
from bisect import bisect_left

import numpy as np

# An entry packs hashes of the four tokens before a position, the nearest first, above the position itself. In sorted
# order, its neighbours are then the positions with the longest such match.
_HASH_BITS = (15, 9, 8, 7)
_POSITION_BITS = 24
_MULTIPLIER = 0x9E3779B1
_NEIGHBOURS = 6


class SuffixIndex:
    """Finds earlier places in `tokens` that end as it does. Its owner may append to it."""

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._indexed = len(tokens)  # every position below this has an entry
        hashes = np.array(tokens, np.int64) * _MULTIPLIER >> 16
        entries = np.zeros(len(tokens), np.int64)
        for back, bits in enumerate(_HASH_BITS, 1):
            entries <<= bits
            entries[back:] |= hashes[:-back] & (1 << bits) - 1
        entries = entries << _POSITION_BITS | np.arange(len(tokens)) % (1 << _POSITION_BITS)
        entries.sort()
        self._built = entries.data
        self._added = array("q")  # kept apart, so that adding one does not move all the others

    def candidates(self, near: int) -> list[int]:
        """Positions that may follow the same tokens as the end does. Among equals, those about `near` are chosen."""
        for position in range(self._indexed, len(self._tokens)):
            entry = self._entry(position, position)
            self._added.insert(bisect_left(self._added, entry), entry)
        self._indexed = len(self._tokens)
        wanted = self._entry(len(self._tokens), near)
        same_last_token = _POSITION_BITS + sum(_HASH_BITS[1:])
        found = []
        for entries in (self._built, self._added):
            at = bisect_left(entries, wanted)
            nearby = entries[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            found += [entry % (1 << _POSITION_BITS) for entry in nearby if not (entry ^ wanted) >> same_last_token]
        return found

    def _entry(self, end: int, position: int) -> int:
        entry = 0
        for back, bits in enumerate(_HASH_BITS, 1):
            hashed = self._tokens[end - back] * _MULTIPLIER >> 16 if back <= end else 0
            entry = entry << bits | hashed & (1 << bits) - 1
        return entry << _POSITION_BITS | position % (1 << _POSITION_BITS)
