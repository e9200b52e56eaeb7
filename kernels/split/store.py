"""Several shards' stores as one. A unit has the same number in each, and each holds its own layers' part of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from tokend.kernels.backend import Halves, StateStore
from tokend.kernels.state import KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats


class SplitStore:
    def __init__(self, layout: StateLayout, stores: Sequence[StateStore], memories: Sequence[str]) -> None:
        """Stores whose `memories` are equal draw on the same memory."""
        self.layout = layout
        self._stores = stores
        self._memories = memories
        self._users = {pool: [store for store in stores if store.layout.unit_bytes(pool)] for pool in Pool}
        self._cache_owners = {cache.index: store for store in stores for cache in store.layout.caches}
        self._block_owners = {block.index: store for store in stores for block in store.layout.blocks}

    def default_budget(self) -> int:
        """As much as the memory that fills first allows."""
        sharing = defaultdict(list)
        for store, memory in zip(self._stores, self._memories, strict=True):
            sharing[memory].append(store)
        return min(
            int(min(store.default_budget() for store in stores) / share)
            for stores in sharing.values()
            if (share := self._share(stores))
        )

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        units: dict[Pool, list[int]] = {pool: [] for pool in Pool}
        for store in self._stores:
            for pool, count in store.reserve(math.ceil(budget * self._share([store]))).items():
                if store.layout.unit_bytes(pool):
                    units[pool].append(count)
        return {pool: min(counts, default=0) for pool, counts in units.items()}

    def copy(self, pool: Pool, source: int, target: int) -> None:
        for store in self._users[pool]:
            store.copy(pool, source, target)

    def touch(self, pool: Pool, unit: int) -> None:
        for store in self._users[pool]:
            store.touch(pool, unit)

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        for store in self._users[pool]:
            store.discard(pool, units)

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        return self._cache_owners[cache.index].read_kv(cache, pages, start, stop)

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None:
        self._cache_owners[cache.index].write_kv(cache, pages, start, keys, values)

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        return self._block_owners[block.index].read_recurrent(block, slot)

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None:
        self._block_owners[block.index].write_recurrent(block, slot, history, matrices)

    def _share(self, stores: Sequence[StateStore]) -> Fraction:
        """The most of a budget that can fall to these stores, whichever pool it is spent on."""
        shares = (
            Fraction(sum(store.layout.unit_bytes(pool) for store in stores), self.layout.unit_bytes(pool))
            for pool in Pool
            if self._users[pool]
        )
        return max(shares, default=Fraction(0))
