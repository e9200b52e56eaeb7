"""Few tokens take other kernels than many do, and those read several panels at once if a matrix has enough."""

import pytest
from op_cases import VOCAB, Maker, assert_same_bits, run_contexts

from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.graph import Activation
from tokend.kernels.weights import WeightType

COUNTS = range(1, 18)
BLOCK_TOKENS = 128  # as in native/ops/matmul.h
ROWS = 34 * 16 + 5  # the last panel is partial, and one has no partner in a tile of two
LONG_STREAMS = ("Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
SHAPES = [(kind, 256) for kind in (*LONG_STREAMS, "IQ3_S", "F16")]
SHAPES += [("Q8_0", 32), ("Q8_0", 1024 + 32), ("IQ4_NL", 512 + 32)]  # the last chunk is one slice: nothing overlaps


def products(kind, columns, up_kind=None):
    make = Maker()
    kinds = kind, kind, up_kind or kind
    plain, gate, up = (make.linear(ROWS, columns, WeightType[each], bias=True) for each in kinds)
    table = make.linear(VOCAB, columns).weight
    return make.ops.record(
        lambda ops: ops.embed(table),
        lambda ops, x, _: ops.concat(ops.linear(x, plain)[0], ops.gated(ops.scale(x, 2.0), gate, up, Activation.SILU)),
        lambda ops, x: ops.columns(x, 0, VOCAB),
        1,
    )


def assert_chunks_agree(graph, chunks, other_chunks):
    context = [position % VOCAB for position in range(sum(chunks))]
    runs = (1, chunks), (3, chunks), (1, other_chunks)  # threads cut a stream's runs short
    first, *others = (run_contexts(CpuShard(graph, range(1), threads), [context], each) for threads, each in runs)
    for other in others:
        assert_same_bits(first, other)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("kind", "columns"), SHAPES)
def test_every_small_count_of_tokens_gives_the_bits_of_a_large_one(kind, columns):
    assert_chunks_agree(products(kind, columns), COUNTS, [sum(COUNTS)])


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("rest", [1, 2, 6, 8, 9])
def test_a_few_tokens_may_follow_a_full_block(rest):
    assert_chunks_agree(products("Q4_K", 256), [BLOCK_TOKENS + rest], [50])


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("up_kind", ["Q6_K", "Q5_K", "F16"])
def test_a_gate_and_its_up_may_differ_in_type(up_kind):
    assert_chunks_agree(products("Q4_K", 256, up_kind), COUNTS, [sum(COUNTS)])
