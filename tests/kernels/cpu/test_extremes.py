"""Inputs at the edges of what the kernels' number formats hold."""

import functools
import itertools

import gguf
import numpy as np
import pytest
from op_cases import Maker, assert_a_faulty_value_spares_earlier_tokens, run_contexts
from random_weights import random_weight, scale_bytes

from tokend.kernels.backend import Lane
from tokend.kernels.codebooks import CODEBOOK_TYPES
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.rounding import needs_bounds
from tokend.kernels.graph import Activation, Linear
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Weight, WeightType, dequantize

pytestmark = pytest.mark.usefixtures("instruction_set")
QUANTIZED = [kind for kind in WeightType if kind.block_weights > 1]


def shard_over(rows, layer):
    """Token t is `rows[t]`, and the layer's result is the hidden row."""
    make, table = Maker(), Weight("rows", WeightType.F32, np.array(rows, np.float32).view(np.uint8))
    head = lambda _, x: make.project(x, len(rows))[0]  # noqa: E731
    return CpuShard(
        make.ops.record(lambda ops: ops.embed(table), lambda ops, x, _: layer(ops, x), head, 1), range(1), 2
    )


def products(weight, rows, chunk):
    shard = shard_over(rows, lambda ops, x: ops.linear(x, Linear(weight))[0])
    return run_contexts(shard, [list(range(len(rows)))], [chunk])[0][0]


def identity(width, bounded):
    """The identity matrix times a code, in a type whose input is rounded within bounds or plainly, and that code."""
    kind, code = (WeightType.Q8_0, 127) if bounded else (WeightType.Q4_0, -8)
    data = gguf.quantize(code * np.eye(width, dtype=np.float32), gguf.GGMLQuantizationType(kind))
    return Weight("identity", kind, data), code


def rounded(rows, bounded=True):
    """As products with quantized weights see them."""
    weight, code = identity(rows.shape[1], bounded)
    return products(weight, rows, 100) / code


@functools.cache
def largest_block(kind):
    """Byte by byte, it takes the value that most raises the sum of its weights."""
    block = random_weight(np.random.default_rng(0), kind, 1, kind.block_weights).data[0]
    for at in 2 * [at for at in range(kind.block_bytes) if at not in scale_bytes(kind)]:
        trials = np.tile(block, (256, 1))
        trials[:, at] = np.arange(256)
        block = trials[dequantize(kind, trials).sum(1).argmax()]
    return block


@pytest.mark.parametrize("chunk", [1, 100])
@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(kind, chunk):
    weight = random_weight(np.random.default_rng(0), kind, 16, 256)
    blocks = weight.data.reshape(16, -1, kind.block_bytes)
    for row, byte in enumerate([0xFF, 0x7F, 0x80, 0x77, 0x00]):
        blocks[row][:, np.delete(np.arange(kind.block_bytes), scale_bytes(kind))] = byte
    if kind in CODEBOOK_TYPES:  # no one byte gives their largest codes
        blocks[5] = largest_block(kind)
    # Four values share a 16-bit sum. With one magnitude among them, only the scale is rounded.
    signs = np.array(list(itertools.product([-1, 0, 1], repeat=4)))
    rows = np.tile(signs[:, [0, 1, 0, 1, 2, 3, 2, 3]], 32)
    np.testing.assert_allclose(seen := rounded(rows, needs_bounds(weight)), rows, rtol=2e-4)
    exact = seen @ weight.floats().T.astype(np.float64)
    np.testing.assert_allclose(products(weight, rows, chunk), exact, rtol=1e-5, atol=1e-5 * np.abs(exact).max())


def test_rounded_activations_never_overflow_a_partial_sum():
    """Each slice repeats four values, so they always meet their bounds, and these weights then meet theirs."""
    rows = np.tile(np.random.default_rng(0).uniform(-1, 1, (500, 4))[:, [0, 1, 0, 1, 2, 3, 2, 3]], 4)
    codes = np.tile(np.array(list(itertools.product([-128, 127], repeat=4)), np.int8)[:, [0, 1, 0, 1, 2, 3, 2, 3]], 4)
    blocks = np.hstack([np.ones((16, 1), np.float16).view(np.uint8), codes.view(np.uint8)])
    result = products(Weight("extremes", WeightType.Q8_0, blocks), rows, 100)
    np.testing.assert_allclose(result, rounded(rows) @ codes.T.astype(np.float64), atol=0.005)


@pytest.mark.parametrize("kind", [WeightType.Q4_0, WeightType.Q4_1], ids=lambda kind: kind.name)
def test_rounded_activations_leave_room_for_a_code_of_four_bits(kind):
    """Each slice has two large values of opposite sign, in any columns. Products may add a code to each of them."""
    random = np.random.default_rng(0)
    rows = np.zeros((500, 32))
    rows[:, :2] = random.uniform(0.8, 1, (500, 2)) * [1, -1]
    rows = random.permuted(rows, axis=1)
    weight = random_weight(random, kind, 16, 32)
    weight.data[:, -16:] = 0xFF
    exact = rounded(rows, needs_bounds(weight)) @ weight.floats().T.astype(np.float64)
    np.testing.assert_allclose(products(weight, rows, 100), exact, atol=1e-4 * np.abs(weight.floats()).max())


@pytest.mark.parametrize(
    ("freedom", "bounded", "most"),
    [(3, True, 1.03), (1000, True, 1.22), (3, False, 1.02), (1000, False, 1.04)],
    ids=["outliers-bounded", "normal-bounded", "outliers-plain", "normal-plain"],
)
def test_rounding_errs_about_as_little_as_one_with_no_bounds(freedom, bounded, most):
    rows = np.random.default_rng(0).standard_t(freedom, (100, 11 * 32))
    slices = rows.reshape(-1, 32)
    steps = np.abs(slices).max(1, keepdims=True) / 127
    usual = np.linalg.norm(np.round(slices / steps) * steps - slices)
    assert np.linalg.norm(rounded(rows, bounded) - rows) < most * usual


@pytest.mark.parametrize("large", ["gate", "up", "down"])
@pytest.mark.parametrize("routed", [False, True])
def test_one_matrix_of_large_codes_among_small_ones_gets_its_bounds(large, routed):
    """Every weight and every activation is at its largest, so a product whose input lacked its bounds would wrap."""

    def linear(name):
        kind, value = (WeightType.Q8_0, 127) if name == large else (WeightType.Q4_0, -8)
        data = gguf.quantize(np.full((1, 32, 32), value, np.float32), gguf.GGMLQuantizationType(kind))
        return Linear(Weight(name, kind, data if routed else data[0]))

    def layer(ops, x):
        gate, up, down = map(linear, ["gate", "up", "down"])
        if routed:
            return ops.experts(x, ops.columns(x, 0, 1), 1, gate, up, down, Activation.SIGMOID)
        return ops.linear(ops.gated(x, gate, up, Activation.SIGMOID), down)[0]

    gate, up, down = (32 * (127 if name == large else -8) for name in ["gate", "up", "down"])
    [(hidden, _)] = run_contexts(shard_over([np.full(32, 1e-3)], layer), [[0]])
    np.testing.assert_allclose(hidden, down * up * 1e-3 / (1 + np.exp(-gate * 1e-3)), rtol=1e-3)


@pytest.mark.parametrize("in_head", [False, True])
def test_a_norm_rounds_within_the_bounds_that_its_reader_needs(in_head):
    ones = Weight("ones", WeightType.F32, np.ones((32, 32), np.float32).view(np.uint8))
    largest = Weight("largest", WeightType.Q8_0, gguf.quantize(127 * ones.floats(), gguf.GGMLQuantizationType.Q8_0))

    def product(ops, x):
        return ops.linear(ops.rms_norm(x, None, 1e-9), Linear(largest))[0]

    def copy(ops, x):
        return ops.scale(x, 1.0)

    layer, head = (copy, product) if in_head else (product, copy)
    graph = Maker().ops.record(lambda ops: ops.embed(ones), lambda ops, x, _: layer(ops, x), head, 1)
    result = CpuShard(graph, range(1), 2).start([Lane([0], 0, PageTables(), [0], 1)]).run()
    np.testing.assert_allclose(result.logits.read(0), 32 * 127, rtol=1e-3)


def test_a_value_is_rounded_alike_in_every_stage_that_reads_it():
    make, inputs = Maker(), []

    def layer(ops, x, index):
        inputs.append(x)
        return ops.linear_add(inputs[0], make.linear(64, 64, [WeightType.Q4_0, WeightType.Q8_0][index]), residual=x)

    table = make.linear(5, 64).weight
    graph = make.ops.record(lambda ops: ops.embed(table), layer, lambda _, x: make.project(x, 5)[0], 2)
    lanes = [Lane(range(5), 0, PageTables(), range(5), 0)]
    whole, first, second = (CpuShard(graph, layers, 2) for layers in (range(2), range(1), range(1, 2)))
    split = second.start(lanes, first.start(lanes).run()).run()
    np.testing.assert_array_equal(split.hidden, whole.start(lanes).run().hidden)


@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
def test_a_slice_keeps_its_precision_beside_a_value_a_thousand_times_as_large(size):
    rows = np.random.default_rng(0).normal(size=(100, 11 * 32)) * size
    alone = np.linalg.norm((rounded(rows) - rows)[:, 32:])
    rows[:, 0] = np.abs(rows).max(1) * np.linspace(500, 1000, len(rows))
    assert np.linalg.norm((rounded(rows) - rows)[:, 32:]) < 1.25 * alone


@pytest.mark.parametrize("kind", [WeightType.Q8_0, WeightType.Q4_0, WeightType.Q6_K], ids=lambda kind: kind.name)
def test_the_largest_scale_fits_its_16_bits_at_any_magnitude(kind):
    """A slice of nearly equal values spans the fewest steps, and so has the largest scale."""
    random = np.random.default_rng(0)
    rows = random.uniform(0.98, 1, (500, 256)) * np.linspace(1, 2, 500)[:, None] * random.choice([-1, 1], (500, 1))
    weight = random_weight(random, kind, 16, 256)
    np.testing.assert_allclose(seen := rounded(rows, needs_bounds(weight)), rows, rtol=0.01)
    exact = seen @ weight.floats().T.astype(np.float64)
    np.testing.assert_allclose(products(weight, rows, 100), exact, atol=1e-4 * np.abs(exact).max())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("kind", [WeightType.Q8_0, WeightType.Q4_K, WeightType.F16], ids=lambda kind: kind.name)
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(kind, poison):
    rows = np.ones((9, 256))
    for row in range(8):
        rows[row, 9 * row] = poison
    result = products(random_weight(np.random.default_rng(0), kind, 5, 256), rows, 9)
    assert not np.isfinite(result[:8]).any() and np.isfinite(result[8]).all()


def self_attention(ops, x):
    return ops.attention(x, x, x, ops.kv_cache(1, x.width))


def test_a_later_nan_does_not_reach_earlier_positions():
    [(hidden, _)] = run_contexts(shard_over([np.ones(8), np.full(8, np.nan)], self_attention), [[0, 0, 0, 0, 1, 0]])
    assert (hidden[:4] == 1).all() and np.isnan(hidden[4:]).all()


@pytest.mark.parametrize("latent", [False, True])
def test_a_faulty_value_spares_earlier_tokens(latent):
    assert_a_faulty_value_spares_earlier_tokens(lambda graph: CpuShard(graph, range(1), 2), latent)


def test_values_round_as_float16_does_and_saturate():
    every_half = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (every_half[:-1] + every_half[1:]) / 2
    rows = np.concatenate([every_half, -ties, [1e9], np.nextafter(ties, 1e9), [-1e9]], dtype=np.float32).reshape(
        -1, 512
    )
    shard = shard_over(rows, lambda ops, x: ops.attention(ops.scale(x, 0.0), x, x, ops.kv_cache(1, 512, window=1)))
    [(hidden, _)] = run_contexts(shard, [list(range(len(rows)))])
    np.testing.assert_array_equal(hidden, rows.clip(-65504, 65504).astype(np.float16))
