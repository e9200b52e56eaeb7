"""Places a plan's values in a step's working memory. Sizes are per row, so one layout serves every batch."""

from collections import defaultdict

from tokend.kernels.cpu.abi import RowSet, Value

_CACHE_LINE = 64
# A product passes down a column of rows. At a multiple of this distance, they would crowd a few sets of each cache.
_CROWDING_STRIDE = 512


def _padded(stride: int) -> int:
    return -(-stride // _CACHE_LINE) * _CACHE_LINE


class ArenaLayout:
    def __init__(self) -> None:
        self.row_bytes = [0] * len(RowSet)
        # Layers repeat the same few sizes, so exact matches are all the reuse that is needed.
        self._free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)

    def allocate(self, rows: RowSet, width: int, size: int | None = None, *, contiguous: bool = False) -> Value:
        """`size` is a row's bytes, if it is not float32. Unless `contiguous`, there may be gaps between rows."""
        size = 4 * width if size is None else size
        stride = size if contiguous or size % _CROWDING_STRIDE else size + _CACHE_LINE
        if free := self._free[rows, _padded(stride)]:
            return Value(rows, free.pop(), stride, width, size)
        offset = self.row_bytes[rows]
        self.row_bytes[rows] += _padded(stride)
        return Value(rows, offset, stride, width, size)

    def release(self, value: Value) -> None:
        self._free[value.set, _padded(value.stride)].append(value.offset)
