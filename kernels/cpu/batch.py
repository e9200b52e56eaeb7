"""Lanes as the flat tables of native/plan.h."""

from array import array
from collections.abc import Sequence

from tokend.kernels.backend import Lane
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.abi import RowSet

_ROW_WORDS = 4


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

    def _add(self, numbers: Sequence[int]) -> int:
        start = len(self.tables)
        self.tables.extend(numbers)
        return start

    def describe(self, batch: abi.Batch) -> None:
        batch.rows[:] = [rows.buffer_info()[0] for rows in self.rows]
        batch.lane_count = self._lane_count
        batch.lanes, batch.tables = self.lanes.buffer_info()[0], self.tables.buffer_info()[0]
