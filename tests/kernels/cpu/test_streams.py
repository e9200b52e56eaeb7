"""Few tokens take other kernels than many do, and those read several panels at once if a matrix has enough."""

import pytest
from op_cases import VOCAB, Maker, assert_same_bits, run_contexts

from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.graph import Activation
from tokend.kernels.weights import WeightType

COUNTS = range(1, 13)
ROWS = 34 * 16 + 5  # the last panel is partial, and one has no partner in a tile of two
SHAPES = [(kind, 256) for kind in ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "Q5_K", "IQ3_S", "IQ4_XS", "F16")]
SHAPES += [("Q8_0", 32), ("Q8_0", 1024 + 32), ("IQ4_NL", 512 + 32)]  # the last chunk is one slice: nothing overlaps


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("kind", "columns"), SHAPES)
def test_every_small_count_of_tokens_gives_the_bits_of_a_large_one(kind, columns):
    make = Maker()
    plain, gate, up = (make.linear(ROWS, columns, WeightType[kind], bias=True) for _ in range(3))
    table = make.linear(VOCAB, columns).weight
    graph = make.ops.record(
        lambda ops: ops.embed(table),
        lambda ops, x, _: ops.concat(ops.linear(x, plain)[0], ops.gated(ops.scale(x, 2.0), gate, up, Activation.SILU)),
        lambda ops, x: ops.columns(x, 0, VOCAB),
        1,
    )
    context = [position % VOCAB for position in range(sum(COUNTS))]
    few, many = (run_contexts(CpuShard(graph, range(1), 1), [context], chunks) for chunks in (COUNTS, [len(context)]))
    assert_same_bits(few, many)
