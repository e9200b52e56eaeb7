"""Places a plan's values in a step's working memory. Sizes are per row, so one layout serves every batch."""

from collections import defaultdict

from tokend.kernels.cpu.abi import RowSet, Value

_ALIGNMENT = 64


def _padded(stride: int) -> int:
    return -(-stride // _ALIGNMENT) * _ALIGNMENT


class ArenaLayout:
    def __init__(self) -> None:
        self.row_bytes = [0] * len(RowSet)
        # Layers repeat the same few sizes, so exact matches are all the reuse that is needed.
        self._free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)

    def allocate(self, rows: RowSet, width: int, stride: int | None = None) -> Value:
        """Float32 unless a stride says otherwise."""
        stride = 4 * width if stride is None else stride
        if free := self._free[rows, _padded(stride)]:
            return Value(rows, free.pop(), stride, width)
        offset = self.row_bytes[rows]
        self.row_bytes[rows] += _padded(stride)
        return Value(rows, offset, stride, width)

    def release(self, value: Value) -> None:
        self._free[value.set, _padded(value.stride)].append(value.offset)
