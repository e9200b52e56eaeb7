"""Few tokens take other kernels than many do, and those read several panels at once if a matrix has enough."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
from op_cases import VOCAB, Maker, assert_same_bits, run_contexts, run_in_tiles

from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.library import instruction_sets, library
from tokend.kernels.graph import Activation
from tokend.kernels.weights import WeightType

COUNTS = range(1, 18)
ROWS = 34 * 16 + 5  # the last panel is partial, and one has no partner in a tile of two
LONG_STREAMS = ("Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
SHAPES = [(kind, 256) for kind in (*LONG_STREAMS, "IQ3_S", "F16")]
ONE_SLICE_LAST = [("Q8_0", 32), ("Q8_0", 1024 + 32), ("IQ4_NL", 512 + 32)]  # in the last chunk, nothing overlaps
SHAPES += ONE_SLICE_LAST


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
@pytest.mark.parametrize("tokens", [64, 65, 128, 129, 131])  # around each BLOCK_TOKENS of native/isa/
def test_tokens_are_cut_into_blocks_with_none_lost(tokens):
    assert_chunks_agree(products("Q4_K", 256), [tokens], [50])


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("kinds", ["Q4_K Q6_K", "Q4_K Q5_K", "Q4_K F16", "Q8_0 Q4_0"])
def test_a_gate_and_its_up_may_differ_in_type(kinds):
    kind, up_kind = kinds.split()
    assert_chunks_agree(products(kind, 256, up_kind), COUNTS, [sum(COUNTS)])


@pytest.fixture
def pipelines():
    """Whether AVX2 cuts tokens into pairs, for its software pipeline."""
    if "avx2" not in instruction_sets():
        pytest.skip("this CPU lacks AVX2")
    return ctypes.c_int.in_dll(library(), "tk_avx2_pipelines")


@pytest.mark.parametrize(("kind", "columns"), [("IQ4_XS", 256), *ONE_SLICE_LAST])
def test_avx2_gives_the_same_bits_with_or_without_its_pipeline(pipelines, monkeypatch, kind, columns):
    def run(pipelined):
        monkeypatch.setattr(pipelines, "value", pipelined)
        return run_in_tiles(CpuShard(products(kind, columns), range(1), 2, instruction_set="avx2"))

    assert_same_bits(run(True), run(False))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_only_amd_before_zen_3_prefers_the_pipeline(pipelines):
    cpu = Path("/proc/cpuinfo").read_text()
    assert pipelines.value == ("AuthenticAMD" in cpu and int(re.search(r"cpu family\s*: (\d+)", cpu)[1]) < 25)
