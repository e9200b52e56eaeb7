"""What the CPU backend promises beyond single ops."""

import numpy as np
import pytest
from msgspec.structs import replace
from tiny_models import FAMILIES

from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.cpu import abi, machine
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.errors import BadRequest, OutOfMemory, Unsupported
from tokend.kernels.state import PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

TOKENS = np.random.default_rng(0).integers(256, size=90).tolist()
PAGES, OTHER_PAGES = PageTables([2, 0, 1], [1, 2, 0]), PageTables([3, 4, 5], [3, 4, 5])


@pytest.fixture
def open_shard(tiny_model):
    def opened(family, threads=2):
        graph = load_model(open_gguf(tiny_model(family))).graph
        shard = CpuShard(graph, range(len(graph.layers)), threads)
        shard.state.reserve(1 << 24)
        return shard

    return opened


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_left_out_change_no_other_and_the_head_alone_gives_the_same_logits(open_shard, family):
    shard = open_shard(family)
    every = shard.start([Lane(TOKENS, 0, PAGES, range(90), 90)]).run()
    logits = np.array([every.logits.read(row) for row in (40, 89)])
    some = shard.start([Lane(TOKENS[:5], 0, PAGES), Lane(TOKENS, 0, OTHER_PAGES, [3, 40, 89], 2)]).run()
    np.testing.assert_array_equal(some.hidden, every.hidden[[3, 40, 89]])
    np.testing.assert_array_equal([some.logits.read(0), some.logits.read(1)], logits)
    np.testing.assert_array_equal(shard.head(some.hidden[2:]).read(0), logits[1])


def test_a_step_set_aside_at_every_op_ends_as_it_would_have(open_shard):
    shard, interrupt, lane = open_shard("qwen35"), Interrupt(), Lane(TOKENS, 0, PAGES, [89], 1)
    wanted = shard.start([lane]).run().hidden
    interrupt.set()
    step, pauses = shard.start([lane]), 0
    while (result := step.run(interrupt)) is None:
        shard.start([Lane(TOKENS[::-1], 0, OTHER_PAGES, [89], 1)]).run()
        pauses += 1
    assert pauses == sum(abi.OP_KINDS[op.kind] is not abi.StoreOp for op in shard.plan.ops) - 1
    np.testing.assert_array_equal(result.hidden, wanted)


@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
def test_state_exported_and_written_elsewhere_continues_exactly(open_shard, family):
    first, second = open_shard(family), open_shard(family)
    layout = first.state.layout
    saves, resume = ([(49, 1), (89, 0)], 2) if layout.blocks else ([], None)
    wanted = first.start([Lane(TOKENS, 0, PAGES, [89], saves=saves)]).run().hidden
    for cache in layout.caches:
        for start, stop in [(0, 7), (7, 50)]:
            second.state.write_kv(cache, OTHER_PAGES, start, *first.state.read_kv(cache, PAGES, start, stop))
    for block in layout.blocks:
        second.state.write_recurrent(block, 2, *first.state.read_recurrent(block, 1))
    np.testing.assert_array_equal(
        second.start([Lane(TOKENS[50:], 50, OTHER_PAGES, [39], resume=resume)]).run().hidden, wanted
    )


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"tokens": []}),
        ("llama", {"tokens": [10**6], "outputs": []}),
        ("llama", {"tokens": [-1], "outputs": []}),
        ("llama", {"start": 7}),
        ("llama", {"start": -1}),
        ("llama", {"outputs": [90]}),
        ("llama", {"outputs": [5, 5]}),
        ("llama", {"logits": 2}),
        ("llama", {"pages": PageTables([0, 1, 10**6])}),
        ("gemma3", {"pages": PageTables([0, 1, 2], [1, 2], 1)}),
        ("gemma3", {"pages": PageTables([0, 1, 2], [0, -1, 2])}),
        ("gpt2", {"start": 4090, "pages": PageTables([0] * 200)}),
        ("qwen35", {"resume": 0}),
        ("qwen35", {"saves": [(90, 0)]}),
        ("qwen35", {"saves": [(1, 0), (2, 0)]}),
        ("qwen35", {"saves": [(1, 10**6)]}),
    ],
)
def test_a_lane_that_points_outside_its_memory_never_reaches_c(open_shard, family, change):
    with pytest.raises(ValueError, match="lane 0 has"):
        open_shard(family).start([replace(Lane(TOKENS, 0, PAGES, [89]), **change)])


@pytest.mark.parametrize("method, units", [("discard", [1]), ("touch", 1)])
def test_a_discarded_or_touched_page_leaves_its_neighbours_whole(open_shard, method, units):
    shard = open_shard("llama")
    shard.start([Lane(TOKENS, 0, PAGES)]).run()
    caches = shard.state.layout.caches
    before = [shard.state.read_kv(cache, PAGES, 0, 64) for cache in caches]
    getattr(shard.state, method)(Pool.FULL, units)
    np.testing.assert_array_equal([shard.state.read_kv(cache, PAGES, 0, 64) for cache in caches], before)


def test_settings_that_cannot_work_are_named(open_shard, monkeypatch):
    with pytest.raises(BadRequest, match="--threads"):
        open_shard("llama", threads=0)
    with pytest.raises(OutOfMemory, match="--cache-bytes"):
        open_shard("llama").state.reserve(1 << 70)
    monkeypatch.setenv("TOKEND_ISA", "mmx")
    with pytest.raises(Unsupported, match="mmx"):
        open_shard("llama")


def test_cgroup_limits_bound_the_defaults(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.default_threads(tmp_path) == machine.default_threads(tmp_path / "absent")
    assert machine.available_memory(tmp_path) > 0
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (machine.default_threads(tmp_path), machine.available_memory(tmp_path)) == (1, 0)
