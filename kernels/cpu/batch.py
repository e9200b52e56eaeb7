"""Lanes as the flat tables of native/plan.h."""

from array import array
from collections.abc import Sequence

import numpy as np

from tokend.kernels.backend import Lane
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.abi import RowSet
from tokend.kernels.graph import AXES
from tokend.kernels.lanes import is_plain, later_rows, row_positions
from tokend.kernels.weights import Floats

_ROW_WORDS = 4
_EXTRAS = np.dtype([("embedding", np.uintp), ("axes", np.int32, AXES), ("later_rows", np.int32)])


class BatchTables:
    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.rows = every, outputs, logits = [array("i") for _ in RowSet]
        self.lanes, self.tables = array("i"), array("i")
        for number, lane in enumerate(lanes):
            first_row = len(every) // _ROW_WORDS
            for index, token in enumerate(lane.tokens):
                every.extend((token, lane.start + index, number, 0))
            for rank, index in enumerate(lane.outputs, -len(lane.outputs)):
                row = lane.tokens[index], lane.start + index, number
                if -rank <= lane.logits:
                    logits.extend((*row, len(outputs) // _ROW_WORDS))
                outputs.extend((*row, first_row + index))
            full = self._add(lane.pages.full)
            window = self._add(lane.pages.window) - lane.pages.window_skip
            saves = self._add([number for save in lane.saves for number in save])
            resume = -1 if lane.resume is None else lane.resume
            self.lanes.extend((first_row, len(lane.tokens), full, window, resume, saves, len(lane.saves)))
        self.counts = [len(rows) // _ROW_WORDS for rows in self.rows]
        self._lane_count = len(lanes)
        self._embeddings: list[Floats] = []  # kept alive for the addresses in `_extras`
        self._extras = None if all(map(is_plain, lanes)) else np.concatenate(list(map(self._extras_of, lanes)))

    def _extras_of(self, lane: Lane) -> np.ndarray:
        extras = np.zeros(len(lane.tokens), _EXTRAS)
        extras["axes"], extras["later_rows"] = row_positions(lane), later_rows(lane)
        for index, given in lane.embeddings:
            rows = np.ascontiguousarray(given)
            self._embeddings.append(rows)
            extras["embedding"][index : index + len(rows)] = rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]
        return extras

    def _add(self, numbers: Sequence[int]) -> int:
        start = len(self.tables)
        self.tables.extend(numbers)
        return start

    def describe(self, batch: abi.Batch) -> None:
        batch.rows[:] = [rows.buffer_info()[0] for rows in self.rows]
        batch.lane_count = self._lane_count
        batch.extras = None if self._extras is None else self._extras.ctypes.data
        batch.lanes, batch.tables = self.lanes.buffer_info()[0], self.tables.buffer_info()[0]
