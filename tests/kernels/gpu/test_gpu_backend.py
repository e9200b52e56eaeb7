import numpy as np
import pytest
from op_cases import Maker, assert_close, assert_same_bits, case_graph, run_contexts
from tiny_models import FAMILIES

from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.device import INTERPRETED
from tokend.kernels.graph import Activation, Linear
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Weight, WeightType
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="only a GPU promises the same bits")


def noise(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=length).tolist() for length in lengths]


def graph_of(path):
    return load_model(open_gguf(path)).graph


def ready(graph):
    shard = CudaShard(graph, range(len(graph.layers)), 0, warm=False)
    shard.state.reserve(1 << 20)
    return shard


def last_token_lane(tokens, pages=(), **fields):
    return Lane(tokens, 0, PageTables(pages, pages), [len(tokens) - 1], 1, **fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_matches_the_reference(tiny_model, family):
    graph, contexts = graph_of(tiny_model(family)), noise(24, 3)
    backends = CudaShard(graph, range(len(graph.layers)), 0, warm=False), open_backend(graph, "reference")
    ours, theirs = (run_contexts(backend, contexts) for backend in backends)
    ours, theirs = (np.concatenate([logits for _, logits in results]) for results in (ours, theirs))
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    # In a few rows, the norm after a DeltaNet magnifies the rounding of a result that is nearly zero.
    assert np.quantile(errors, 0.8) < 0.01 and errors.max() < 0.1, errors


@pytest.mark.parametrize(("family", "split"), [("qwen35moe", "cuda,cuda"), ("nemotron_h", "cuda,cuda,cuda,cuda")])
def test_a_split_gives_the_same_bits(tiny_model, family, split):
    graph, contexts = graph_of(tiny_model(family)), noise(3)
    assert_same_bits(*(run_contexts(open_backend(graph, device), contexts) for device in (split, "cuda")))


@needs_gpu
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_bits_do_not_depend_on_the_batch(tiny_model, family, kind):
    graph, contexts = graph_of(tiny_model(family, kind=kind)), noise(600, 270, 5)
    whole = run_contexts(open_backend(graph, "cuda"), contexts)
    assert_same_bits(run_contexts(open_backend(graph, "cuda"), contexts, (1,), together=False), whole)
    assert_same_bits(run_contexts(open_backend(graph, "cuda"), contexts, (7, 40, 1, 130)), whole)


@needs_gpu
@pytest.mark.parametrize("kind", [WeightType.Q4_K, WeightType.Q6_K, WeightType.Q8_0, WeightType.F16])
def test_bits_do_not_depend_on_the_batch_at_a_real_width(kind):
    make = Maker()
    table = make.linear(256, 4096, kind)

    def layer(ops, x, _):
        q, k, v = ops.linear(ops.rms_norm(x, None, 1e-5), *(make.linear(n, 4096, kind) for n in (4096, 1024, 1024)))
        x = ops.linear_add(ops.attention(q, k, v, ops.kv_cache(8, 128)), make.linear(4096, 4096, kind), residual=x)
        inner = ops.gated(x, make.linear(14336, 4096, kind), make.linear(14336, 4096, kind), Activation.SILU)
        return ops.linear_add(inner, make.linear(4096, 14336, kind), residual=x)

    graph = make.ops.record(lambda ops: ops.embed(table.weight), layer, lambda ops, x: ops.linear(x, table)[0], 1)
    whole = run_contexts(open_backend(graph, "cuda"), noise(700))
    assert_close(whole, run_contexts(open_backend(graph, "reference"), noise(700)), 1e-2)
    assert_same_bits(run_contexts(open_backend(graph, "cuda"), noise(700), (1, 1, 1, 20, 50, 100)), whole)


def test_a_step_can_be_set_aside_while_others_run(tiny_model):
    shard = ready(graph_of(tiny_model("llama")))
    long, short = noise(65, 2)
    interrupt = Interrupt()
    interrupt.set()
    step = shard.start([last_token_lane(long, [0, 1, 2])])
    assert step.run(interrupt) is None
    shard.start([last_token_lane(short, [3])]).run()
    resumed = step.run(interrupt)
    logits = resumed.logits.read(0)
    straight = shard.start([last_token_lane(long, [4, 5, 6])]).run()
    assert np.array_equal(resumed.hidden, straight.hidden) and np.array_equal(logits, straight.logits.read(0))


def test_batches_of_one_padded_shape_share_a_plan():
    shard = ready(case_graph("rms-norm-plain"))
    rows = [shard.start([last_token_lane([1] * count + [count])]).run().hidden for count in (4, 5, 7, 4)]
    assert shard.counters() == {"plan_hits": 6, "plan_misses": 2}  # of the layers, and of the head
    assert np.array_equal(rows[0], rows[3]) and not np.array_equal(rows[0], rows[1])


def test_only_the_rows_asked_for_go_through_the_head():
    shard = ready(case_graph("rms-norm-plain"))
    lanes = [Lane([1, 2, 3], 0, PageTables(), [0, 2], 1), Lane([4], 0, PageTables()), last_token_lane([5, 6])]
    result = shard.start(lanes).run()
    logits = [result.logits.read(row) for row in range(2)]
    again = shard.head(result.hidden[1:])
    assert len(result.hidden) == 3 and np.array_equal(logits, [again.read(row) for row in range(2)])
    assert shard.start(lanes[1:2]).run().hidden.shape == (0, 7)


def test_recurrent_state_is_saved_in_mid_lane_and_resumed():
    graph = case_graph("delta-net")
    shard, (block,) = ready(graph), graph.state.blocks
    whole = shard.start([last_token_lane([1, 2, 3, 4, 5], saves=[(1, 0), (4, 1)])]).run()
    shard.state.write_recurrent(block, 2, *shard.state.read_recurrent(block, 0))
    rest = shard.start([Lane([3, 4, 5], 2, PageTables(), [2], resume=2, saves=[(2, 3)])]).run()
    np.testing.assert_allclose(rest.hidden, whole.hidden, atol=1e-6)
    for ours, theirs in zip(*(shard.state.read_recurrent(block, slot) for slot in (3, 1)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_row_that_is_not_finite_spoils_no_other():
    make = Maker()
    table, stacks = make.linear(4, 8), [make.linear(8, 8, experts=3) for _ in range(3)]
    table.weight.data.view(np.float32)[3] = np.nan
    graph = make.ops.record(
        lambda ops: ops.embed(table.weight),
        lambda ops, x, _: ops.experts(x, make.project(x, 3)[0], 2, *stacks, Activation.SILU),
        lambda _, x: make.project(x, 4)[0],
        1,
    )
    hidden = ready(graph).start([last_token_lane([token]) for token in (1, 3, 2)]).run().hidden
    assert np.isfinite(hidden).all(axis=1).tolist() == [True, False, True]


def test_a_value_that_overflows_spoils_only_the_tokens_that_see_it():
    make = Maker()
    table = make.linear(4, 16)
    table.weight.data.view(np.float32)[3] = 1e6

    def layer(ops, x, _):
        normed = ops.rms_norm(x, None, 1e-6)
        return ops.attention(normed, ops.scale(normed, 0.5), x, ops.kv_cache(1, 16))

    graph = make.ops.record(lambda ops: ops.embed(table.weight), layer, lambda _, x: make.project(x, 4)[0], 1)
    hidden = ready(graph).start([Lane([1, 2, 3, 1], 0, PageTables([0]), range(4))]).run().hidden
    assert np.isfinite(hidden).all(axis=1).tolist() == [True, True, False, False]


def test_a_page_outside_the_pool_is_refused():
    with pytest.raises(ValueError, match="outside the pool"):
        ready(case_graph("attention-window-of-one")).start([last_token_lane([1], [10**6])])


def test_weights_that_do_not_fit_are_refused_before_any_is_read():
    rows = np.broadcast_to(np.uint8(0), (1 << 25, 1 << 15))
    table, make = Weight("a terabyte", WeightType.F16, rows), Maker()
    graph = make.ops.record(
        lambda ops: ops.embed(table),
        lambda ops, x, _: ops.scale(x, 2.0),
        lambda ops, x: ops.linear(x, Linear(table))[0],
        1,
    )
    with pytest.raises(OutOfMemory, match=r"needs 10\d\d\.\d\d GiB for the weights.*cuda:0,cuda:1") as refusal:
        CudaShard(graph, range(1), 0)
    assert refusal.value.details["needed"] > rows.size > refusal.value.details["available"]


def test_a_cache_that_does_not_fit_is_refused():
    with pytest.raises(OutOfMemory, match="for the cache; lower --cache-bytes"):
        CudaShard(case_graph("attention-window-of-one"), range(1), 0).state.reserve(1 << 45)
