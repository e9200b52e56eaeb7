"""What every backend reads from a lane, and the last check before a batch's numbers become addresses."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.backend import Lane, Positions
from tokend.kernels.graph import AXES, Embed, Graph
from tokend.kernels.state import PAGE_TOKENS, Pool, StateLayout

_MAX_POSITION = 2**31 - PAGE_TOKENS


def is_plain(lane: Lane) -> bool:
    """Whether it is only text, which backends can describe more cheaply."""
    return lane.positions is None and not lane.embeddings and not lane.spans


def row_positions(lane: Lane) -> Positions:
    if lane.positions is not None:
        return lane.positions
    return np.arange(lane.start, lane.start + len(lane.tokens), dtype=np.int32)[:, None].repeat(AXES, axis=1)


def later_rows(lane: Lane) -> NDArray[np.int32]:
    """For each row, how many come after it in its span."""
    counts = np.zeros(len(lane.tokens), np.int32)
    for start, stop in lane.spans:
        counts[start:stop] = np.arange(stop - start)[::-1]
    return counts


def _within(numbers: Sequence[int], limit: int) -> bool:
    return not len(numbers) or (min(numbers) >= 0 and max(numbers) < limit)


def _rising(indexes: Sequence[int], limit: int) -> bool:
    return _within(indexes, limit) and all(a < b for a, b in pairwise(indexes))


def _apart(runs: Sequence[tuple[int, int]], limit: int) -> bool:
    """Whether these (start, stop) runs rise, and neither overlap nor pass the limit."""
    return all(a <= b for a, b in pairwise([0, *(edge for run in runs for edge in run), limit]))


class LaneChecker:
    """For a shard that keeps `layout`. It ignores what a lane says of pools that the shard does not use."""

    def __init__(self, graph: Graph, layout: StateLayout) -> None:
        layout = StateLayout(graph.borrowed, ()) if graph.borrowed else layout
        self._axis_limits = [_MAX_POSITION] * AXES
        for node in graph.nodes():
            if isinstance(node, Embed) and node.by_position:
                self._axis_limits[node.axis] = min(self._axis_limits[node.axis], node.table.rows)
        self._embedding_width = graph.embedding_width
        self._vocab = graph.vocab
        self._window = layout.window
        self._has_full = layout.unit_bytes(Pool.FULL) > 0
        self._has_recurrent = bool(layout.blocks)

    def check(self, lanes: Sequence[Lane], capacity: Mapping[Pool, int]) -> None:
        """A ValueError here is a fault of the caller's, never of a user's."""
        if not lanes:
            raise ValueError("a batch needs a lane")
        for number, lane in enumerate(lanes):
            if problem := self._problem(lane, capacity):
                raise ValueError(f"lane {number} has {problem}")

    def _problem(self, lane: Lane, capacity: Mapping[Pool, int]) -> str | None:
        count, pages = len(lane.tokens), lane.pages
        page_count = -(-(lane.start + count) // PAGE_TOKENS)
        if not count or not _within(lane.tokens, self._vocab):
            return "no tokens, or one outside the vocabulary"
        if not self._knows_positions(lane):
            return "a position that the model does not know"
        if lane.embeddings and not self._embeddings_fit(lane):
            return "embeddings that are not float32 rows of the model's width, among its tokens, in order"
        if lane.spans and not _apart(lane.spans, count):
            return "spans that are not among its tokens, in order"
        if not _rising(lane.outputs, count) or not 0 <= lane.logits <= len(lane.outputs):
            return "outputs that are not among its tokens, in order"
        if self._has_full and not (len(pages.full) >= page_count and _within(pages.full, capacity[Pool.FULL])):
            return "too few pages, or one outside the pool"
        if self._window:
            first_page = max(0, lane.start + 1 - self._window) // PAGE_TOKENS
            seen = pages.window[first_page - pages.window_skip : page_count - pages.window_skip]
            covered = 0 <= pages.window_skip <= first_page and len(seen) == page_count - first_page
            if not (covered and _within(seen, capacity[Pool.WINDOW])):
                return "too few window pages, or one outside the pool"
        if self._has_recurrent:
            slots = [slot for _, slot in lane.saves] + ([] if lane.resume is None else [lane.resume])
            if (lane.resume is None) != (lane.start == 0):
                return "no recurrent state to resume from, or one at position 0"
            if not _rising([index for index, _ in lane.saves], count):
                return "saves that are not among its tokens, in order"
            if not _within(slots, capacity[Pool.RECURRENT]) or len(set(slots)) < len(slots):
                return "a slot outside the pool, or the same slot twice"
        return None

    def _knows_positions(self, lane: Lane) -> bool:
        count, given = len(lane.tokens), lane.positions
        if given is None:
            return 0 <= lane.start <= min(self._axis_limits) - count
        shaped = given.shape == (count, AXES) and given.dtype == np.int32 and 0 <= lane.start <= _MAX_POSITION - count
        return shaped and bool(((given >= 0) & (given < self._axis_limits)).all())

    def _embeddings_fit(self, lane: Lane) -> bool:
        shape = (self._embedding_width,)
        shaped = all(rows.dtype == np.float32 and rows.shape[1:] == shape for _, rows in lane.embeddings)
        return shaped and _apart([(index, index + len(rows)) for index, rows in lane.embeddings], len(lane.tokens))
