"""A bounded table of what the model expected next in earlier steps, found by n-gram.

An entry stands for one row of logits. It also has a sketch of the hidden row that its token was drawn from, which
tells apart the uses of a common n-gram.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.weights import Floats

CAPACITY = 1 << 15  # entries. The newest takes the oldest's place
RANKED = 8  # tokens in an entry
TAIL = 4  # tokens in the longest n-gram
SKETCH_BITS = 256
WAYS = (48, 16, 4)  # how many of its latest entries are listed for an n-gram of 1, 2 and TAIL tokens

Entries = NDArray[np.void]
Sketch = NDArray[np.uint64]

ENTRY = np.dtype(
    [
        ("before", "<u8", SKETCH_BITS // 64),  # the sketch of the hidden row before this one
        ("sketch", "<u8", SKETCH_BITS // 64),  # of the row itself
        ("tail", "<i4", TAIL),  # the last tokens, ending in the row's own
        ("tokens", "<i4", RANKED),  # the likeliest to come next, the best first
        ("shares", "<f4", RANKED),  # of the entry's vote, for each of those
    ]
)

_BUCKETS = 32749  # a prime
_MULTIPLIER = 20021
_CENTRE_ROWS = 2048  # whose mean is the centre. It then stays, so that old sketches can be compared with new ones
_ONES = np.ones(SKETCH_BITS // 64, np.float32)

_Tokens = TypeVar("_Tokens", int, NDArray[np.int64])


def sketched_columns(hidden: Floats) -> Floats:
    """A copy of what a sketch needs of each row. A narrow row is repeated."""
    width = hidden.shape[1]
    return hidden[:, :SKETCH_BITS].copy() if width >= SKETCH_BITS else hidden.take(range(SKETCH_BITS), 1, mode="wrap")


def _buckets_of(fourth: _Tokens, third: _Tokens, second: _Tokens, last: _Tokens) -> tuple[_Tokens, _Tokens, _Tokens]:
    """For each length of n-gram. Two that collide share their entries, whose sketches then count against them."""
    pair = (last * _MULTIPLIER + second) % _BUCKETS
    return last % _BUCKETS, pair, ((pair * _MULTIPLIER + third) * _MULTIPLIER + fourth) % _BUCKETS


class ReplyTable:
    def __init__(self) -> None:
        # Memory is touched only as entries come. Entry 0 stays empty, and is what an unused way lists.
        self._entries = np.zeros(CAPACITY + 1, ENTRY)
        self._lists = [np.zeros((_BUCKETS, ways), np.uint16) for ways in WAYS]
        self._turns = [np.zeros(_BUCKETS, np.int64) for _ in WAYS]  # the entries that each bucket has ever been given
        self._befores = np.zeros((CAPACITY + 1, SKETCH_BITS // 64), np.uint64)  # again, where `take` is quick
        self.sketches, self.tokens, self.shares = (self._entries[name] for name in ("sketch", "tokens", "shares"))
        self.centre = np.zeros(SKETCH_BITS, np.float32)
        self.num_added = 0
        self._num_centred = 0

    def sketch(self, columns: Floats) -> Sketch:
        """On which side of the centre each column lies, for one row or several."""
        return np.packbits(columns > self.centre, axis=-1).view(np.uint64)

    def move_centre(self, columns: Floats) -> None:
        if self._num_centred < _CENTRE_ROWS and np.isfinite(total := columns.sum(axis=0)).all():
            self._num_centred += len(columns)
            self.centre = self.centre + (total - len(columns) * self.centre) / self._num_centred

    def restore(self, entries: Entries, centre: Floats) -> None:
        self.centre, self._num_centred = centre, len(entries)
        self.extend(entries)

    def extend(self, entries: Entries) -> None:
        entries = entries[-CAPACITY:]
        count = np.arange(len(entries))
        indexes = (self.num_added + count) % CAPACITY + 1
        self._entries[indexes], self._befores[indexes] = entries, entries["before"]
        self.num_added += len(entries)
        each_length = _buckets_of(*entries["tail"].T.astype(np.int64))
        for buckets, lists, turns in zip(each_length, self._lists, self._turns, strict=True):
            order = buckets.astype(np.uint16).argsort(kind="stable")
            ordered = buckets[order]
            earlier = count - ordered.searchsorted(ordered)  # new entries before this one, in its bucket
            lists[ordered, (turns[ordered] + earlier) % lists.shape[1]] = indexes[order]
            np.add.at(turns, ordered, 1)

    def neighbours(self, before: Sketch, tail: Sequence[int]) -> tuple[NDArray[Any], Floats] | None:
        """Entries, once for each n-gram that they share with `tail`, and in how many bits each one's `before` differs.

        None if the last token is new.
        """
        (single, pair, long), (singles, pairs, longs) = _buckets_of(*tail), self._lists
        if not singles[single, 0]:
            return None
        indexes = np.concatenate((singles[single], pairs[pair], longs[long]))
        indexes = indexes[indexes.nonzero()]
        return indexes, np.bitwise_count(self._befores.take(indexes, 0) ^ before) @ _ONES
