import random

from tokend.daemon.engine.memory.checkpoints import on_schedule
from tokend.daemon.engine.memory.pools import Pools
from tokend.kernels.cpu.store import HostStore
from tokend.kernels.state import KVCache, Pool, StateLayout

LAYOUT = StateLayout((KVCache(0, 1, 32, None), KVCache(1, 1, 32, 64)), ())
PAGE = LAYOUT.unit_bytes(Pool.FULL)


def test_the_unit_freed_last_is_used_first():
    pools = Pools(HostStore(LAYOUT), 8 * PAGE)
    assert [pools.take(Pool.FULL) for _ in range(3)] == [0, 1, 2]
    pools.give(Pool.FULL, 0)
    pools.give(Pool.FULL, 1)
    assert [pools.take(Pool.FULL) for _ in range(3)] == [1, 0, 3]


def test_one_budget_covers_all_the_pools():
    pools = Pools(HostStore(LAYOUT), 8 * PAGE)
    assert not pools.lacking((5, 3, 99))
    assert pools.lacking((5, 4, 0))


def test_free_units_go_back_to_the_system_when_another_pool_needs_their_share():
    store, discarded = HostStore(LAYOUT), []
    store.discard = lambda pool, units: discarded.extend((pool, unit) for unit in units)
    pools = Pools(store, 4 * PAGE)
    for unit in [pools.take(Pool.FULL) for _ in range(3)]:
        pools.give(Pool.FULL, unit)
    windows = [pools.take(Pool.WINDOW) for _ in range(3)]
    assert discarded == [(Pool.FULL, 0), (Pool.FULL, 1)]
    for unit in windows:
        pools.give(Pool.WINDOW, unit)
    assert sorted(pools.take(Pool.FULL) for _ in range(4)) == [0, 1, 2, 3]


def test_a_window_costs_the_same_at_any_length():
    pools = Pools(HostStore(LAYOUT), 25 * PAGE)
    assert pools.footprint(500)[Pool.WINDOW] == pools.footprint(50_000)[Pool.WINDOW] == 4
    assert pools.longest(10**6) == 20 * 32


def test_checkpoints_are_dense_near_the_end_and_few_before_it():
    for end in (1500, 5000, 100_000):
        kept = [position for position in range(1, end + 1) if on_schedule(position, end)]
        assert all(any(0 <= edit - position < 256 for position in kept) for edit in range(end - 1024, end))
        assert len(kept) <= 20


def warm_all(pools):
    while pools.warm_a_page():
        pass


def test_idle_moments_make_the_next_pages_of_a_pool_in_use_resident():
    store, touched = HostStore(LAYOUT), []
    store.touch = lambda pool, unit: touched.append((pool, unit))
    pools = Pools(store, 64 * PAGE)
    assert not pools.warm_a_page()
    pools.take(Pool.FULL)
    warm_all(pools)
    assert touched == [(Pool.FULL, unit) for unit in range(1, 5)]
    assert [pools.take(Pool.FULL) for _ in range(6)] == [1, 2, 3, 4, 5, 6]


def test_warming_touches_only_free_pages_and_keeps_within_the_budget():
    store, rng, taken, resident = HostStore(LAYOUT), random.Random(1), set(), set()
    pools = Pools(store, 48 * PAGE)

    def touch(pool, unit):
        assert (pool, unit) not in taken and unit < store.capacity[pool]
        resident.add((pool, unit))

    store.touch = touch
    store.discard = lambda pool, units: resident.difference_update((pool, unit) for unit in units)
    for _ in range(200):
        pool = rng.choice([Pool.FULL, Pool.WINDOW])
        for _ in range(rng.randint(0, 48 - len(taken))):
            unit = pool, pools.take(pool)
            assert unit not in taken
            taken.add(unit)
        resident |= taken
        warm_all(pools)
        assert len(resident) <= 48
        for unit in rng.sample(sorted(taken), rng.randint(0, len(taken))):
            taken.remove(unit)
            pools.give(*unit)
