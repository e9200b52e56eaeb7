import gguf
import numpy as np
import pytest
import torch
from op_cases import case_graph
from random_weights import random_weight

from tokend.kernels.backend import Lane
from tokend.kernels.gpu import matrices
from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.budget import partition
from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.ops.matmul import Matrix, embed
from tokend.kernels.gpu.plan import bind
from tokend.kernels.gpu.store import CudaStore, Pools
from tokend.kernels.state import KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Weight, WeightType

LAYOUT = StateLayout(
    (KVCache(0, 2, 20, None), KVCache(1, 3, 8, 40), KVCache(2, 1, 6, None)), (Recurrent(0, 1, 3, 5, 7, 3),)
)


def packed(weights):
    words = torch.empty(matrices.packed_shape(weights), dtype=torch.int32, device=Device(0).place)
    matrices.pack(weights, words)
    return words


@pytest.mark.parametrize("kind", WeightType, ids=lambda kind: kind.name)
def test_weights_stay_near_the_files_size(kind):
    data = np.broadcast_to(np.uint8(0), (4096, 4096 // kind.block_weights * kind.block_bytes))
    assert 4 * np.prod(matrices.packed_shape([Weight("w", kind, data)])) < 1.17 * data.size


@pytest.mark.parametrize("slice_weights", [256 * 3, 256 * 14])
def test_repacking_in_slices_changes_nothing(monkeypatch, slice_weights):
    rng = np.random.default_rng(0)
    weights = [random_weight(rng, WeightType.Q5_K, 11, 256, experts=5).row_range(2, 9) for _ in range(2)]
    whole = packed(weights)
    monkeypatch.setattr(matrices, "_SLICE_WEIGHTS", slice_weights)
    assert torch.equal(packed(weights), whole)


def test_a_weight_past_4_gib_is_read_whole():
    """Of a table of more than 2**31 halves, only the last rows are written, so only they take memory."""
    device, columns, rows = Device(0), 1024, (1 << 21) + (1 << 19)
    last = random_weight(np.random.default_rng(0), WeightType.F16, 64, columns)
    table = [Weight("table", WeightType.F16, np.broadcast_to(np.uint8(0), (rows, 2 * columns)))]
    words = torch.empty(matrices.packed_shape(table), dtype=torch.int32, device=device.place)
    small, tiles = packed([last])[0], columns // matrices.STEP_COLUMNS
    words[0, :-rows].view(tiles, rows, -1)[:, -64:] = small[:-64].view(tiles, 64, -1)
    words[0, -64:] = small[-64:]

    indexes = torch.tensor([rows - 1], dtype=torch.int32, device=device.place)
    value, call = embed(Matrix(matrices.lay_out(table), words, None), indexes, 1)
    out = torch.empty(columns, device=device.place)
    with device.working():
        bind(call, {value.view.buffer: out}).run()
    assert np.array_equal(out.cpu().numpy(), gguf.dequantize(last.data[-1], gguf.GGMLQuantizationType.F16))


def test_pages_past_4_gib_work_as_the_first_do():
    graph = case_graph("attention-odd-heads")
    shard = CudaShard(graph, range(1), 0, warm=False)
    pages = (4400 << 20) // graph.state.unit_bytes(Pool.FULL)
    shard.state.capacity[Pool.FULL] = pages
    shard.state.pools = Pools(graph.state, shard.state.capacity, Device(0).place)
    first, last = (shard.start([Lane([1, 2, 3], 0, PageTables([page]), [2])]).run().hidden for page in (0, pages - 1))
    keys = [shard.state.read_kv(graph.state.caches[0], PageTables([page]), 0, 3)[0] for page in (0, pages - 1)]
    assert np.array_equal(first, last) and np.array_equal(*keys) and keys[0].any()


@pytest.mark.parametrize("budget", [0, 5000, 100_000, 10**7, 10**11])
def test_the_pools_divide_the_budget(budget):
    units = partition(LAYOUT, budget)
    spare = budget - sum(count * LAYOUT.unit_bytes(pool) for pool, count in units.items())
    assert 0 <= spare < 2 * sum(map(LAYOUT.unit_bytes, Pool))
    assert units[Pool.FULL] // 4 <= units[Pool.WINDOW] <= units[Pool.FULL]
    assert bool(units[Pool.RECURRENT]) == bool(units[Pool.FULL])


def test_a_pool_that_the_model_does_not_use_gets_nothing():
    layout = StateLayout(LAYOUT.caches[:1], ())
    assert partition(layout, 10 * layout.unit_bytes(Pool.FULL)) == {Pool.FULL: 10, Pool.WINDOW: 0, Pool.RECURRENT: 0}


def test_copied_units_hold_what_was_written():
    store, rng = CudaStore(LAYOUT, Device(0)), np.random.default_rng(0)
    store.reserve(1 << 20)
    written = {
        cache: rng.standard_normal((2, 30, cache.heads, cache.head_size)).astype("f2") for cache in LAYOUT.caches
    }
    for cache, (keys, values) in written.items():
        store.write_kv(cache, PageTables([9, 3, 1], [3, 1], 1), 50, keys, values)
    (block,) = LAYOUT.blocks
    state = [rng.standard_normal(shape, np.float32) for shape in (block.history_shape, block.matrix_shape)]
    store.write_recurrent(block, 3, *state)
    for pool in Pool:
        store.copy(pool, 3, 5)
    for cache, both in written.items():
        assert np.array_equal(store.read_kv(cache, PageTables([9, 5, 1], [5, 1], 1), 50, 80), both)
    assert all(map(np.array_equal, store.read_recurrent(block, 5), state))
