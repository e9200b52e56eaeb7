"""Pages and slots as numpy arrays, each made when it is first written."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokend.kernels.backend import Halves
from tokend.kernels.state import PAGE_TOKENS, KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats


def _runs(cache: KVCache, pages: PageTables, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """For each page that these positions touch: its number, their place in it, and its part's place among them."""
    for base in range(start - start % PAGE_TOKENS, stop, PAGE_TOKENS):
        low, high = max(start, base), min(stop, base + PAGE_TOKENS)
        if low < high:
            yield pages.page(cache.pool, low), slice(low - base, high - base), slice(low - start, high - start)


class ReferenceStore:
    """Keys and values that were never written read as NaN, so that a wrong page table shows in the logits."""

    def __init__(self, layout: StateLayout) -> None:
        self.layout = layout
        self.capacity = dict.fromkeys(Pool, 0)
        self._pages: dict[KVCache, dict[int, Halves]] = {cache: {} for cache in layout.caches}
        self._slots: dict[Recurrent, dict[int, tuple[Floats, Floats]]] = {block: {} for block in layout.blocks}

    def default_budget(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        sizes = {pool: self.layout.unit_bytes(pool) for pool in Pool}
        self.capacity = {pool: budget // size if size else 0 for pool, size in sizes.items()}
        return self.capacity

    def copy(self, pool: Pool, source: int, target: int) -> None:
        for cache, pages in self._pages.items():
            if cache.pool is pool:
                pages[target] = self._page(cache, source).copy()
        if pool is Pool.RECURRENT:
            for block in self._slots:
                self.write_recurrent(block, target, *self.read_recurrent(block, source))

    def touch(self, pool: Pool, unit: int) -> None:
        """Speed is no concern here."""

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        for unit in units:
            for cache, pages in self._pages.items():
                if cache.pool is pool:
                    pages.pop(unit, None)
            if pool is Pool.RECURRENT:
                for slots in self._slots.values():
                    slots.pop(unit, None)

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        both = np.empty((stop - start, cache.heads, cache.head_size + cache.stored_value_size), np.float16)
        for page, inside, among in _runs(cache, pages, start, stop):
            both[among] = self._page(cache, page)[inside]
        return both[..., : cache.head_size], both[..., cache.head_size :]

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None:
        for page, inside, among in _runs(cache, pages, start, start + len(keys)):
            self._page(cache, page)[inside] = np.concatenate([keys[among], values[among]], axis=-1)

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        history, matrices = self._slots[block][slot]
        return history.copy(), matrices.copy()

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None:
        self._slots[block][slot] = history.copy(), matrices.copy()

    def _page(self, cache: KVCache, number: int) -> Halves:
        """[position, head, the key's elements and then the value's]"""
        pages = self._pages[self.layout.stored(cache)]
        if number not in pages:
            shape = PAGE_TOKENS, cache.heads, cache.head_size + cache.stored_value_size
            pages[number] = np.full(shape, np.nan, np.float16)
        return pages[number]
