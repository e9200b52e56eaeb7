from functools import partial

import numpy as np
import pytest
from op_cases import (
    CASES,
    Maker,
    assert_a_faulty_value_spares_earlier_tokens,
    assert_close,
    assert_same_bits,
    case_contexts,
    case_graph,
    expected,
    run_contexts,
)

from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.device import INTERPRETED
from tokend.kernels.gpu.ops import matmul
from tokend.kernels.graph import Activation, Rope
from tokend.kernels.reference.backend import ReferenceShard
from tokend.kernels.weights import WeightType

TOLERANCE = 4e-3  # products take float16 operands
cold_shard = partial(CudaShard, layers=range(1), index=0, warm=False)  # compiles only what the test needs


def run_case(name, **options):
    return run_contexts(cold_shard(case_graph(name)), case_contexts(name), **options)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    if INTERPRETED and name == "experts-many":
        contexts = [case_contexts(name)[0][:2]]  # the interpreter takes a fifth of a second for each expert chosen
        wanted = [(hidden[:2], logits[:2]) for hidden, logits in expected(name)]
        assert_close(run_contexts(cold_shard(case_graph(name)), contexts), wanted, TOLERANCE)
    else:
        assert_close(run_case(name), expected(name), TOLERANCE)


@pytest.mark.parametrize(
    "name, chunks",
    [
        ("attention-window-sinks", (150, 103, 1, 5, 31)),
        ("attention-long-window", (509, 91)),
        ("delta-net-odd", (1, 4)),
        ("attention-latent", (7, 1)),
        ("selective-scan-odd", (1, 4)),
    ],
)
def test_state_carries_from_chunk_to_chunk(name, chunks):
    """The short chunks spread their spans over programs, where a whole context merges them in one."""
    assert_close(run_case(name, chunks=chunks), expected(name), TOLERANCE)


@pytest.mark.skipif(INTERPRETED, reason="only a GPU promises the same bits")
@pytest.mark.parametrize("name", CASES)
def test_bits_do_not_depend_on_the_batch(name):
    whole = run_case(name)
    assert_same_bits(run_case(name, chunks=(1,), together=False), whole)
    assert_same_bits(run_case(name, chunks=(7, 33, 1, 130)), whole)


@pytest.mark.parametrize("latent", [False, True])
def test_a_faulty_value_spares_earlier_tokens(latent):
    assert_a_faulty_value_spares_earlier_tokens(cold_shard, latent)


@pytest.mark.parametrize("size", [1e-9, 1e7])
@pytest.mark.parametrize("kind", [WeightType.BF16, WeightType.Q8_0])
def test_activations_may_lie_outside_float16s_range(kind, size):
    make = Maker()
    table, gate, up, down = make.linear(9, 32), *(make.linear(32, 32, kind) for _ in range(3))
    graph = make.ops.record(
        lambda ops: ops.scale(ops.embed(table.weight), size),
        lambda ops, x, _: ops.linear(ops.gated(x, gate, up, Activation.GELU), down)[0],
        lambda ops, x: ops.linear(x, table)[0],
        1,
    )
    ours, theirs = (
        [np.array(part, np.float64) for part in run_contexts(shard, [[1, 5, 8]])[0]]
        for shard in (cold_shard(graph), ReferenceShard(graph, range(1)))
    )
    assert_close([ours], [theirs], TOLERANCE)


@pytest.mark.parametrize("tokens", [3, 70])
def test_every_reader_adds_up_a_product_in_parts(monkeypatch, tokens):
    """Only products of 1,024 columns or more are cut into parts."""
    monkeypatch.setattr(matmul, "_PROGRAMS_PER_PROCESSOR", 1000)
    make, width = Maker(), 1024
    table = make.linear(9, width)

    def layer(ops, x, _):
        q, k, v, scores, qkv, gates = make.project(x, 32, 16, 16, 2, 24, 1)
        rope = Rope(np.float32([1.0, 0.1]), interleaved=False)
        mixed = ops.attention(ops.rms_norm(q, make.vector(16), 1e-6, size=16), k, v, ops.kv_cache(1, 16), rope=rope)
        constants = {"convolution": make.vector(24, 2), "decay": np.float32([-0.1]), "alpha_bias": make.vector(1)}
        scanned = ops.delta_net(qkv, gates, gates, ops.recurrent(1, 1, 8, 8, 2), **constants, eps=1e-6)
        stacks = [make.linear(*shape, experts=2) for shape in ((8, width), (8, width), (32, 8))]
        routed = ops.experts(x, scores, 2, *stacks, Activation.SILU)
        y = ops.linear_add(x, make.linear(32, width), residual=q)
        for term in (ops.rms_norm(y, None, 1e-6), mixed, routed, *make.project(scanned, 32)):
            y = ops.add(term, y)
        return y

    graph = make.ops.record(
        lambda ops: ops.scale(ops.embed(table.weight), 32), layer, lambda _, x: make.project(x, 9)[0], 1
    )
    contexts = [make.rng.integers(9, size=tokens).tolist()]
    shards = cold_shard(graph), ReferenceShard(graph, range(1))
    assert_close(*(run_contexts(shard, contexts) for shard in shards), TOLERANCE)
