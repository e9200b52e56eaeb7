"""Pages and slots in GPU memory. Each pool is one tensor with a row per unit, so a unit is copied in one go."""

import math
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakMethod

import torch
from torch import Tensor

from tokend.kernels.backend import Halves
from tokend.kernels.gpu.budget import cache_budget, partition, size_of
from tokend.kernels.gpu.device import Device
from tokend.kernels.state import PAGE_TOKENS, KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats

_ALIGNMENT = 16  # elements


class Pools:
    def __init__(self, layout: StateLayout, units: Mapping[Pool, int], place: torch.device) -> None:
        shapes: dict[Pool, dict[object, tuple[int, ...]]] = {pool: {} for pool in Pool}
        for cache in layout.caches:
            shapes[cache.pool][cache] = (cache.heads, PAGE_TOKENS, cache.head_size)
            shapes[cache.pool][cache, "values"] = (cache.heads, PAGE_TOKENS, cache.stored_value_size)
        for block in layout.blocks:
            shapes[Pool.RECURRENT] |= {(block, "history"): block.history_shape, block: block.matrix_shape}

        self._layout = layout
        self.whole: dict[Pool, Tensor] = {}
        self._views: dict[object, Tensor] = {}
        for pool, members in shapes.items():
            sizes = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in members.values()]
            dtype = torch.float32 if pool is Pool.RECURRENT else torch.float16
            self.whole[pool] = torch.empty(units.get(pool, 0), sum(sizes), dtype=dtype, device=place)
            for (key, shape), columns in zip(members.items(), torch.split(self.whole[pool], sizes, 1), strict=True):
                self._views[key] = torch.unflatten(columns[:, : math.prod(shape)], 1, shape)

    def pages(self, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Keys and values, each [pages, heads, PAGE_TOKENS, elements]. A page's values directly follow its keys."""
        cache = self._layout.stored(cache)
        return self._views[cache], self._views[cache, "values"]

    def slots(self, block: Recurrent) -> tuple[Tensor, Tensor]:
        """Histories and matrices, by slot."""
        return self._views[block, "history"], self._views[block]


class CudaStore:
    """Every thread works on torch's default stream, so reads and writes are ordered with the steps."""

    def __init__(self, layout: StateLayout, device: Device) -> None:
        self.layout = layout
        self.capacity = dict.fromkeys(Pool, 0)
        self.pools = Pools(layout, self.capacity, device.place)
        self._device = device
        self._watchers: list[WeakMethod[Callable[[], None]]] = []

    def watch(self, method: Callable[[], None]) -> None:
        """Has `method` called after each `reserve`, for plans hold the old ones' addresses."""
        self._watchers.append(WeakMethod(method))

    def default_budget(self) -> int:
        return cache_budget(self._device.free_bytes())

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        self.allocate(budget)
        for watcher in self._watchers:
            if method := watcher():
                method()
        return self.capacity

    def allocate(self, budget: int) -> None:
        units = partition(self.layout, budget)
        with self._device.allocating("the cache", size_of(self.layout, units), "lower --cache-bytes"):
            self.pools = Pools(self.layout, units, self._device.place)
        self.capacity = units

    def copy(self, pool: Pool, source: int, target: int) -> None:
        with self._device.working():
            self.pools.whole[pool][target] = self.pools.whole[pool][source]

    def touch(self, pool: Pool, unit: int) -> None:
        """The pools were allocated whole."""

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        """A part of a GPU's allocation cannot be given back."""

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        with self._device.working():
            page, slot = self._locate(cache, pages, start, stop)
            keys, values = (part[page, :, slot].contiguous().cpu().numpy() for part in self.pools.pages(cache))
        return keys, values

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None:
        with self._device.working():
            page, slot = self._locate(cache, pages, start, start + len(keys))
            for part, array in zip(self.pools.pages(cache), (keys, values), strict=True):
                part[page, :, slot] = torch.tensor(array).to(self._device.place)

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        with self._device.working():
            history, matrices = (part[slot].to("cpu", copy=True).numpy() for part in self.pools.slots(block))
        return history, matrices

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None:
        with self._device.working():
            for part, array in zip(self.pools.slots(block), (history, matrices), strict=True):
                part[slot].copy_(torch.tensor(array))

    def _locate(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Tensor, Tensor]:
        first = start - start % PAGE_TOKENS
        table = torch.tensor([pages.page(cache.pool, at) for at in range(first, stop, PAGE_TOKENS)], dtype=torch.int64)
        offsets = torch.arange(start - first, stop - first)
        return table[offsets // PAGE_TOKENS].to(self._device.place), (offsets % PAGE_TOKENS).to(self._device.place)
