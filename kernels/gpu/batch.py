"""A batch of lanes as one array of integers, in a shape padded so that plans can be reused."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.backend import Lane
from tokend.kernels.gpu.launch import Buffer, View
from tokend.kernels.graph import AXES
from tokend.kernels.lanes import later_rows, row_positions
from tokend.kernels.state import PAGE_TOKENS

_ROW_STEP = 128
_MIN_CONTEXT = 1024
_NO_SLOT = -1
_AXIS_FIELDS = [f"axis {axis}" for axis in range(AXES)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded_rows(rows: int) -> int:
    return _power_of_two(rows) if rows < _ROW_STEP else -(-rows // _ROW_STEP) * _ROW_STEP


class Shape(Struct, frozen=True):
    """Upper bounds, and the key of a plan."""

    rows: int
    lanes: int
    context: int
    embedding_width: int = 0  # unless no row brings an embedding

    @classmethod
    def of(cls, lanes: Sequence[Lane]) -> "Shape":
        context = max(_MIN_CONTEXT, *(lane.start + len(lane.tokens) for lane in lanes))
        rows = sum(len(lane.tokens) for lane in lanes)
        width = max((given.shape[1] for lane in lanes for _, given in lane.embeddings), default=0)
        return cls(padded_rows(rows), _power_of_two(len(lanes)), _power_of_two(context), width)


class Batch:
    """The fields of the array. A tile is up to `tile_tokens` rows of one lane, which share their reads of the cache."""

    def __init__(self, shape: Shape, tile_tokens: int) -> None:
        self.shape = shape
        self.tile_tokens = tile_tokens
        self.tile_count = min(shape.rows, shape.lanes + (shape.rows - shape.lanes) // tile_tokens)
        per_row = ("tokens", "positions", "offsets", "full_at", "window_at", "resumes", "saves", "outputs")
        sizes = {
            "live": 1,  # the rows that are not padding
            # `offsets` counts from the start of the lane. Position p is on page pages[full_at[row] + p // PAGE_TOKENS].
            **dict.fromkeys(per_row, shape.rows),
            # `later` counts the rows after one in its span, and `brought` is 1 where `embeddings` holds its row.
            **dict.fromkeys(("later", "brought", *_AXIS_FIELDS), shape.rows),
            "lanes": 2 * shape.lanes,  # the first row and the count of rows, as for tiles
            "tiles": 2 * self.tile_count,
            "pages": 2 * shape.lanes * shape.context // PAGE_TOKENS,
        }
        self._starts: dict[str, int] = {}
        end = 0
        for name, size in sizes.items():
            self._starts[name] = end
            end += -(-size // 4) * 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes
        self.buffer = Buffer(torch.int32, end)
        self.embeddings = Buffer(torch.float32, shape.rows * shape.embedding_width) if shape.embedding_width else None
        self.axis_stride = self.axis(1).start - self.axis(0).start

    def __getitem__(self, name: str) -> View:
        return View(self.buffer, self._starts[name])

    def axis(self, axis: int) -> View:
        """The rows' positions for rope and tables. Those in `positions` are their places in the cache."""
        return self[_AXIS_FIELDS[axis]]

    def contents(self, lanes: Sequence[Lane]) -> dict[Buffer, torch.Tensor]:
        contents = {self.buffer: torch.from_numpy(self._describe(lanes))}
        if self.embeddings is not None:
            embeddings, row = np.zeros((self.shape.rows, self.shape.embedding_width), np.float32), 0
            for lane in lanes:
                for index, given in lane.embeddings:
                    embeddings[row + index :][: len(given)] = given
                row += len(lane.tokens)
            contents[self.embeddings] = torch.from_numpy(embeddings)
        return contents

    def _describe(self, lanes: Sequence[Lane]) -> NDArray[np.int32]:
        """The array, up to the last page in use."""
        fields: dict[str, list[int]] = {name: [] for name in self._starts}
        tables: list[Sequence[int]] = []
        row = pages = 0
        for lane in lanes:
            count, skip = len(lane.tokens), lane.pages.window_skip
            needed = -(-(lane.start + count) // PAGE_TOKENS)
            full, window = lane.pages.full[:needed], lane.pages.window[: needed - skip]
            tables += full, window
            fields["tokens"] += lane.tokens
            fields["positions"] += range(lane.start, lane.start + count)
            for name, positions in zip(_AXIS_FIELDS, row_positions(lane).T.tolist(), strict=True):
                fields[name] += positions
            fields["later"] += later_rows(lane).tolist()
            fields["brought"] += [0] * count
            for index, given in lane.embeddings:
                fields["brought"][row + index : row + index + len(given)] = [1] * len(given)
            fields["offsets"] += range(count)
            fields["full_at"] += [pages] * count
            fields["window_at"] += [pages + len(full) - skip] * count
            fields["resumes"] += [_NO_SLOT if lane.resume is None else lane.resume] * count
            fields["saves"] += [_NO_SLOT] * count
            for index, slot in lane.saves:
                fields["saves"][row + index] = slot
            fields["outputs"] += [row + index for index in lane.outputs]
            fields["lanes"] += row, count
            for first in range(0, count, self.tile_tokens):
                fields["tiles"] += row + first, min(self.tile_tokens, count - first)
            row += count
            pages += len(full) + len(window)
        fields["live"].append(row)

        array = np.zeros(self._starts["pages"] + pages, np.int32)
        for name, values in fields.items():
            array[self._starts[name] :][: len(values)] = values
        at = self._starts["pages"]
        for table in tables:
            array[at : at + len(table)] = table
            at += len(table)
        return array
