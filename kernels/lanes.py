"""The last check before a batch's numbers become addresses."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from tokend.kernels.backend import Lane
from tokend.kernels.graph import Embed, Graph
from tokend.kernels.state import PAGE_TOKENS, Pool, StateLayout


def _within(numbers: Sequence[int], limit: int) -> bool:
    return not len(numbers) or (min(numbers) >= 0 and max(numbers) < limit)


def _rising(indexes: Sequence[int], limit: int) -> bool:
    return _within(indexes, limit) and all(a < b for a, b in pairwise(indexes))


class LaneChecker:
    """For a shard that keeps `layout`. It ignores what a lane says of pools that the shard does not use."""

    def __init__(self, graph: Graph, layout: StateLayout) -> None:
        tables = [node.table for node in graph.nodes() if isinstance(node, Embed) and node.by_position]
        self._positions = min((table.rows for table in tables), default=2**31 - PAGE_TOKENS)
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
        if not 0 <= lane.start <= self._positions - count:
            return "a position that the model does not know"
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
