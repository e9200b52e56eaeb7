"""Hands out a store's units, under one budget in bytes."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from operator import le
from typing import cast

from tokend.kernels.backend import StateStore
from tokend.kernels.state import PAGE_TOKENS, Pool, StateLayout

Units = Sequence[int]  # a count for each pool
NOTHING: Units = (0, 0, 0)

# The first write to a page's memory is slow, above all in a virtual machine. So a few free pages are kept resident:
# in each pool, the fewest that these three limits allow.
READY_PAGES = 32
READY_BYTES = 64 << 20
READY_SHARE = 1 / 16  # of the budget


def total(*amounts: Units) -> Units:
    full = window = slots = 0
    for more_full, more_window, more_slots in amounts:
        full, window, slots = full + more_full, window + more_window, slots + more_slots
    return [full, window, slots]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class _NoState:
    layout = StateLayout((), ())

    def reserve(self, budget: int) -> dict[Pool, int]:
        return {}


def no_pools() -> "Pools":
    """For a model that keeps no state. Nothing is ever taken from them, so their store is never asked for more."""
    return Pools(cast(StateStore, _NoState()), 0)


class Pools:
    """A pool that the model does not use has endless units of no size, so that no caller has to ask."""

    def __init__(self, store: StateStore, budget: int) -> None:
        self.store = store
        self.budget = budget
        self.window = store.layout.window
        self.sizes = [store.layout.unit_bytes(pool) for pool in Pool]
        reserved = store.reserve(budget)
        self.capacity = [reserved[pool] if self.sizes[pool] else sys.maxsize for pool in Pool]
        self.used = [0, 0, 0]
        self._warm: list[list[int]] = [[], [], []]  # free, but still resident
        self._cold: list[list[int]] = [[], [], []]  # free, and given back to the system
        self._resident = 0

    def bytes(self, units: Units) -> int:
        return units[0] * self.sizes[0] + units[1] * self.sizes[1] + units[2] * self.sizes[2]

    def lacking(self, units: Units) -> Sequence[Pool]:
        """The pools in which freeing a unit would help these to fit; none if they do."""
        if self.bytes(units) > self.budget:
            return tuple(Pool)
        if all(map(le, units, self.capacity)):  # the usual answer, asked for several times a tick
            return ()
        return [Pool(pool) for pool, count in enumerate(units) if count > self.capacity[pool]]

    def footprint(self, length: int, step: int = 1) -> Units:
        """The most that a context needs on its way to `length`, `step` tokens at a time, with a page to copy into."""
        pages = pages_for(length)
        return pages + 1, min(pages, pages_for(self.window + step - 1) + 1) + 1 if self.window else 0, 2

    def longest(self, limit: int) -> int:
        """The longest context, up to `limit`, that fits alone."""
        return bisect_left(range(1, limit + 1), True, key=lambda length: bool(self.lacking(self.footprint(length))))

    def take(self, pool: Pool) -> int:
        unit = self._warm[pool].pop() if self._warm[pool] else self._make_resident(pool)
        self.used[pool] += 1
        return unit

    def give(self, pool: Pool, unit: int) -> None:
        self.used[pool] -= 1
        self._warm[pool].append(unit)

    def warm_a_page(self) -> bool:
        """For idle moments. Returns False once enough free pages are resident, in the pools that are in use."""
        for pool in Pool.FULL, Pool.WINDOW:
            size, warm = self.sizes[pool], self._warm[pool]
            if not (size and self.used[pool]):
                continue
            wanted = min(READY_PAGES * size, READY_BYTES, READY_SHARE * self.budget)
            fits = self._resident + size <= self.budget and self.used[pool] + len(warm) < self.capacity[pool]
            if fits and (len(warm) + 1) * size <= wanted:
                warm.insert(0, self._make_resident(pool))
                self.store.touch(pool, warm[0])
                return True
        return False

    def copy(self, pool: Pool, source: int, target: int) -> None:
        if self.sizes[pool]:
            self.store.copy(pool, source, target)

    def _make_resident(self, pool: Pool) -> int:
        """Counts in a unit that was given back to the system, or else the first that was never used."""
        self._resident += self.sizes[pool]
        if self._resident > self.budget:
            self._cool()
        return self._cold[pool].pop() if self._cold[pool] else self.used[pool] + len(self._warm[pool])

    def _cool(self) -> None:
        """One pool's free units must not stay resident while another grows into their share of the budget."""
        for pool in Pool:
            excess, size, warm = self._resident - self.budget, self.sizes[pool], self._warm[pool]
            if excess > 0 and size and warm:
                units = warm[: -(-excess // size)]
                del warm[: len(units)]
                self.store.discard(pool, units)
                self._cold[pool] += units
                self._resident -= size * len(units)
