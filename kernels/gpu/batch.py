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

CHUNK_ROWS = 1024  # the most that the engine puts in a batch, but for a span that cannot be cut

_ROW_STEP = 128
_USUAL_PAGES = 1 << 20  # listed by all the lanes of a batch
_NO_SLOT = -1
_AXIS_FIELDS = [f"axis {axis}" for axis in range(AXES)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def padded_rows(rows: int) -> int:
    return _power_of_two(rows) if rows < _ROW_STEP else -(-rows // _ROW_STEP) * _ROW_STEP


class Shape(Struct, frozen=True):
    """Upper bounds, and the key of a plan. A context that grows, or a lane that joins, seldom needs another."""

    rows: int
    pages: int = _USUAL_PAGES

    @classmethod
    def of(cls, lanes: Sequence[Lane]) -> "Shape":
        pages = sum(len(lane.pages.full) + len(lane.pages.window) for lane in lanes)
        return cls(padded_rows(sum(len(lane.tokens) for lane in lanes)), max(_USUAL_PAGES, _power_of_two(pages)))


def usual_shapes(most_rows: int = CHUNK_ROWS) -> list[Shape]:
    return [Shape(rows) for rows in sorted(set(map(padded_rows, range(1, most_rows + 1))))]


class Batch:
    """The fields of the array. A tile is up to `tile_tokens` rows of one lane, which share their reads of the cache."""

    def __init__(self, shape: Shape, tile_tokens: int, embedding_width: int) -> None:
        self.shape = shape
        self.tile_tokens = tile_tokens
        self.embedding_width = embedding_width
        per_row = ("tokens", "positions", "offsets", "full_at", "window_at", "resumes", "saves", "outputs")
        sizes = {
            "live": 1,  # the rows that are not padding
            **dict.fromkeys(("live lanes", "live tiles", "longest"), 1),  # the last is the length of a context
            "scored": shape.rows,  # the rows that go through the head
            # `offsets` counts from the start of the lane. Position p is on page pages[full_at[row] + p // PAGE_TOKENS].
            **dict.fromkeys(per_row, shape.rows),
            # `later` counts the rows after one in its span, and `brought` is 1 where `embeddings` holds its row.
            **dict.fromkeys(("later", "brought", *_AXIS_FIELDS), shape.rows),
            "lanes": 2 * shape.rows,  # the first row and the count of rows, as for tiles
            "tiles": 2 * shape.rows,
            "pages": shape.pages,
        }
        self._starts: dict[str, int] = {}
        end = 0
        for name, size in sizes.items():
            self._starts[name] = end
            end += -(-size // 4) * 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes
        self.buffer = Buffer(torch.int32, end)
        self.embeddings = Buffer(torch.float32, shape.rows * embedding_width) if embedding_width else None
        self.axis_stride = self.axis(1).start - self.axis(0).start

    def __getitem__(self, name: str) -> View:
        return View(self.buffer, self._starts[name])

    def axis(self, axis: int) -> View:
        """The rows' positions for rope and tables. Those in `positions` are their places in the cache."""
        return self[_AXIS_FIELDS[axis]]

    def contents(self, lanes: Sequence[Lane]) -> dict[Buffer, torch.Tensor]:
        contents = {self.buffer: torch.from_numpy(self._describe(lanes))}
        if self.embeddings is not None and any(lane.embeddings for lane in lanes):
            embeddings, row = np.zeros((self.shape.rows, self.embedding_width), np.float32), 0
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
            fields["scored"] += [row + index for index in lane.outputs[len(lane.outputs) - lane.logits :]]
            fields["lanes"] += row, count
            for first in range(0, count, self.tile_tokens):
                fields["tiles"] += row + first, min(self.tile_tokens, count - first)
            row += count
            pages += len(full) + len(window)
        fields["live"].append(row)
        fields["live lanes"].append(len(lanes))
        fields["live tiles"].append(len(fields["tiles"]) // 2)
        fields["longest"].append(max(lane.start + len(lane.tokens) for lane in lanes))

        array = np.zeros(self._starts["pages"] + pages, np.int32)
        for name, values in fields.items():
            array[self._starts[name] :][: len(values)] = values
        at = self._starts["pages"]
        for table in tables:
            array[at : at + len(table)] = table
            at += len(table)
        return array
