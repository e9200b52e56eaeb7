"""Pages and slots in host memory, laid out as native/plan.h describes."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.backend import Halves
from tokend.kernels.cpu.machine import Region, available_memory
from tokend.kernels.state import PAGE_TOKENS, KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats

_READ_PAST_END = 128  # attention loads whole vectors of the last head's values


def _unit_stride(size: int) -> int:
    """One head's pages would all fall in the same few cache sets if they lay a multiple of 32 KiB apart."""
    return size + 8192 if size and size % 32768 == 0 else size


class HostStore:
    def __init__(self, layout: StateLayout, paged_weights: bool = False) -> None:
        self.layout = layout
        self._paged_weights = paged_weights
        self.strides = [_unit_stride(layout.unit_bytes(pool)) for pool in Pool]
        self.capacity = dict.fromkeys(Pool, 0)
        self.regions: dict[Pool, Region] = {}
        self.offsets: dict[KVCache | Recurrent, int] = {}  # within a unit
        ends = dict.fromkeys(Pool, 0)
        for cache in layout.caches:
            self.offsets[cache] = ends[cache.pool]
            ends[cache.pool] += cache.page_bytes
        for block in layout.blocks:
            self.offsets[block] = ends[Pool.RECURRENT]
            ends[Pool.RECURRENT] += block.slot_bytes

    def default_budget(self) -> int:
        """Where the weights do not fit, each byte of state is one more of them to read from disk."""
        return available_memory() // (4 if self._paged_weights else 2)

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        for pool in Pool:
            if self.strides[pool]:
                self.capacity[pool] = budget // self.layout.unit_bytes(pool)
                size = self.capacity[pool] * self.strides[pool] + _READ_PAST_END
                self.regions[pool] = Region(size, "model state; lower --cache-bytes")
        return self.capacity

    def copy(self, pool: Pool, source: int, target: int) -> None:
        size = self.layout.unit_bytes(pool)
        self._bytes(pool, target, 0, size)[:] = self._bytes(pool, source, 0, size)

    def touch(self, pool: Pool, unit: int) -> None:
        page = self._bytes(pool, unit, 0, self.layout.unit_bytes(pool))
        ctypes.memset(page.ctypes.data, 0, page.size)  # which does not hold the GIL

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        for unit in units:
            self.regions[pool].discard(unit * self.strides[pool], (unit + 1) * self.strides[pool])

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        keys = np.empty((stop - start, cache.heads, cache.head_size), np.float16)
        values = np.empty((stop - start, cache.heads, cache.stored_value_size), np.float16)
        for rows, page_keys, page_values in self._pieces(cache, pages, start, stop):
            keys[rows], values[rows] = page_keys, page_values
        return keys, values

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None:
        for rows, page_keys, page_values in self._pieces(cache, pages, start, start + len(keys)):
            page_keys[:], page_values[:] = keys[rows], values[rows]

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        history, matrices = self._slot(block, slot)
        return history.copy(), matrices.copy()

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None:
        own_history, own_matrices = self._slot(block, slot)
        own_history[:], own_matrices[:] = history, matrices

    def _bytes(self, pool: Pool, unit: int, offset: int, size: int) -> NDArray[np.uint8]:
        if not 0 <= unit < self.capacity[pool]:
            raise IndexError(f"{pool.name} has no unit {unit}")
        start = unit * self.strides[pool] + offset
        return self.regions[pool].bytes[start : start + size]

    def _pieces(
        self, cache: KVCache, pages: PageTables, start: int, stop: int
    ) -> Iterator[tuple[slice, Halves, Halves]]:
        """For each page: which of the positions it holds, and views of them as [positions, heads, elements]."""
        position = start
        while position < stop:
            slot = position % PAGE_TOKENS
            count = min(PAGE_TOKENS - slot, stop - position)
            page = self._bytes(cache.pool, pages.page(cache.pool, position), self.offsets[cache], cache.page_bytes)
            halves = page.view(np.float16).reshape(cache.heads, -1, PAGE_TOKENS)
            keys = halves[:, : cache.head_size, slot : slot + count]
            values = halves[:, cache.head_size :].reshape(cache.heads, PAGE_TOKENS, -1)[:, slot : slot + count]
            yield slice(position - start, position - start + count), keys.transpose(2, 0, 1), values.transpose(1, 0, 2)
            position += count

    def _slot(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        floats = self._bytes(Pool.RECURRENT, slot, self.offsets[block], block.slot_bytes).view(np.float32)
        split = (block.taps - 1) * block.channels
        return floats[:split].reshape(block.history_shape), floats[split:].reshape(block.matrix_shape)
