"""A small graph for each op, at awkward sizes, and a driver that runs one on any backend."""

import functools
import itertools

import numpy as np
from msgspec.structs import replace
from random_weights import random_weight

from tokend.kernels.backend import Lane
from tokend.kernels.graph import Activation, Linear, Rope, Routing
from tokend.kernels.ops import Ops
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import WeightType

VOCAB = 37
CASES = {}  # name -> (width of the input, layer, context lengths)


class Maker:
    """An `Ops`, with seeded random parameters."""

    def __init__(self):
        self.ops, self.rng = Ops(), np.random.default_rng(0)

    def vector(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def linear(self, rows, columns, kind=WeightType.F32, experts=None, bias=False):
        weight = random_weight(self.rng, kind, rows, columns, experts)
        return Linear(weight, self.vector(*weight.data.shape[:-1]) if bias else None)

    def project(self, x, *widths):
        return self.ops.linear(x, *(self.linear(width, x.width) for width in widths))


def case(name, width, lengths=(13, 1, 6), **options):
    def register(layer):
        CASES[name] = (width, functools.partial(layer, **options), lengths)
        return layer

    return register


def product(make, x, kind, rows):
    return make.ops.linear(x, make.linear(rows, x.width, kind, bias=True))[0]


def embed(make, x, kind):
    return make.ops.embed(random_weight(make.rng, kind, VOCAB, max(2 * kind.block_weights, 21)))


for kind in WeightType:
    # Past one chunk of columns, and not a whole number of panels.
    case(f"product-{kind.name}", 1280 + (3 if kind.block_weights == 1 else 0), kind=kind, rows=43)(product)
    case(f"embed-{kind.name}", 1, kind=kind)(embed)
case("product-half-a-step", 192, kind=WeightType.Q2_0, rows=5)(product)  # the GPU takes 128 columns at a time
case("product-many-rows", 64, kind=WeightType.Q4_0, rows=16 * 49 - 5)(product)
case("product-one-row", 32, kind=WeightType.Q4_0, rows=1)(product)
case("product-one-column", 1, kind=WeightType.F16, rows=17)(product)
case("product-many-tokens", 96, (131, 140), kind=WeightType.Q8_0, rows=33)(product)


@case("scaled-weights", 192)
def _(make, x):
    def scaled(rows, columns, experts=None):
        linear = make.linear(rows, columns, WeightType.NVFP4, experts, bias=True)
        scale = make.rng.uniform(0.3, 2, experts or 1).astype(np.float32)
        return Linear(replace(linear.weight, scale=scale), linear.bias)

    x = make.ops.add(x, make.ops.embed(scaled(VOCAB, 192).weight))
    left, right = make.ops.linear(x, scaled(64, 192), Linear(scaled(70, 192).weight.row_range(3, 67)))
    stacks = scaled(64, 192, 3), scaled(64, 192, 3), scaled(64, 64, 3)
    routed = make.ops.experts(x, make.project(x, 3)[0], 2, *stacks, Activation.SILU)
    return make.ops.add(routed, make.ops.add(left, right))


@case("embed-odd-e4m3-scales", 1)
def _(make, x):
    table = random_weight(make.rng, WeightType.NVFP4, VOCAB, 64)
    table.data[:, :4] = make.rng.permuted(np.tile([0x7F, 0xFF, 0xFD, 0x7E], (VOCAB, 1)), axis=1)  # NaN, or negative
    return make.ops.embed(table)


@case("experts-with-codebooks", 256, (5, 1))
def _(make, x):
    kinds = WeightType.IQ1_S, WeightType.IQ2_XXS, WeightType.IQ3_S
    stacks = [make.linear(rows, 256, kind, 3) for rows, kind in zip((256, 256, 19), kinds, strict=True)]
    return make.ops.experts(x, make.project(x, 3)[0], 2, *stacks, Activation.SILU)


@case("embed-positions", 19)
def _(make, x):
    return make.ops.add(x, make.ops.embed(random_weight(make.rng, WeightType.F16, 13, 19), by_position=True))


@case("products-of-one-input", 64)
def _(make, x):
    kinds = [WeightType.Q8_0, WeightType.F16, WeightType.Q4_0, WeightType.Q5_0, WeightType.BF16]
    return functools.reduce(make.ops.add, make.ops.linear(x, *(make.linear(23, 64, kind) for kind in kinds)))


@case("product-with-residual", 96)
def _(make, x):
    return make.ops.linear_add(x, make.linear(96, 96, WeightType.Q8_0, bias=True), residual=x)


def gated(make, x, activation, kinds):
    gate, up = (make.linear(45, x.width, kind, bias=True) for kind in kinds)
    return make.ops.gated(make.ops.scale(x, 5.0), gate, up, activation)


def activate(make, x, activation):
    return make.ops.activate(make.ops.multiply(x, make.ops.scale(x, 20.0 if activation % 2 else -20.0)), activation)


for activation in Activation:
    case(f"gated-{activation.name}", 35, activation=activation, kinds=[WeightType.F16] * 2)(gated)
    if activation is not Activation.CLAMPED_SWIGLU:
        case(f"activate-{activation.name}", 35, activation=activation)(activate)
case("gated-mixed-types", 256, activation=Activation.SILU, kinds=[WeightType.Q4_K, WeightType.F32])(gated)


@case("rms-norm", 1027, size=1027, gain=True)
@case("rms-norm-heads", 72, size=24, gain=True)
@case("rms-norm-plain", 7, size=7, gain=False)
def _(make, x, size, gain):
    return make.ops.rms_norm(x, make.vector(size) if gain else None, 1e-2, size=size)


@case("rms-norm-gain-for-each-group", 72)
def _(make, x):
    return make.ops.rms_norm(x, make.vector(72), 1e-2, size=24)


@case("scale-by-position", 11)
def _(make, x):
    return make.ops.scale_by_position(x, 0.4, 3)


@case("clamp", 19)
def _(make, x):
    return make.ops.clamp(x, -0.3, 0.7)


@case("concat", 15, groups=1)
@case("concat-heads", 15, groups=3)
@case("concat-shared", 15, groups=5, shared=True)
def _(make, x, **options):
    return make.ops.concat(make.project(x, 6)[0], x, **options)


@case("product-by-heads", 3 * 21, heads=3, rows=19, kind=WeightType.F16)
@case("product-by-heads-quantized", 5 * 96, (20, 1), heads=5, rows=40, kind=WeightType.Q8_0)
@case("product-by-many-heads", 66 * 2, (3,), heads=66, rows=3, kind=WeightType.F32)
def _(make, x, heads, rows, kind):
    return make.ops.linear_heads(x, make.linear(rows, x.width // heads, kind, heads, bias=True))


@case("layer-norm", 77)
def _(make, x):
    return make.ops.layer_norm(x, make.vector(77), make.vector(77), 1e-2)


@case("columns-and-broadcast", 42)
def _(make, x):
    return make.ops.multiply(make.ops.columns(x, 3, 9, groups=3), make.ops.columns(x, 41, 1))


@case("attention-grouped", 16, (300, 1, 33), heads=6, kv_heads=2, size=64, turned=64, interleaved=True)
@case("attention-odd-heads", 16, (70, 2), heads=3, kv_heads=3, size=20, turned=6)
@case("attention-one-kv-head", 16, (35,), heads=52, kv_heads=1, size=8, turned=0)
@case("attention-wide-heads", 16, (34,), heads=4, kv_heads=1, size=512, turned=128)
@case("attention-window-sinks", 16, (290, 9), heads=4, kv_heads=2, size=32, turned=32, window=21, sinks=True)
@case("attention-window-of-one", 16, (40,), heads=1, kv_heads=1, size=16, turned=16, window=1)
@case("attention-long-window", 16, (600,), heads=2, kv_heads=1, size=16, turned=16, window=270)
@case("attention-shared-cache", 16, (45, 3), heads=2, kv_heads=1, size=80, turned=80, shared=True)
def _(make, x, heads, kv_heads, size, turned, interleaved=False, window=None, sinks=False, shared=False):
    frequencies = (1000 ** -np.linspace(0, 1, turned // 2)).astype(np.float32)
    options = {
        "rope": Rope(frequencies, interleaved, 1.2) if turned else None,
        "sinks": make.vector(heads) if sinks else None,
    }
    cache = make.ops.kv_cache(kv_heads, size, window)
    mixed = make.ops.attention(*make.project(x, heads * size, kv_heads * size, kv_heads * size), cache, **options)
    return make.ops.attention(mixed, None, None, cache, scale=0.3, **options) if shared else mixed


@case("attention-shorter-values", 16, (70, 2), heads=4, kv_heads=2, size=96, value_size=20)
@case("attention-longer-values", 16, (40,), heads=2, kv_heads=2, size=24, value_size=160)
@case("attention-latent", 16, (9, 2), heads=20, kv_heads=1, size=576, value_size=512, latent=True)
@case("attention-latent-many-heads", 16, (3,), heads=128, kv_heads=1, size=40, value_size=32, latent=True)
@case("attention-latent-odd", 16, (290, 9), heads=2, kv_heads=2, size=77, value_size=67, latent=True, window=270)
def _(make, x, heads, kv_heads, size, **options):
    cache = make.ops.kv_cache(kv_heads, size, **options)
    q, k = make.project(x, heads * size, kv_heads * size)
    v = None if cache.latent else make.project(x, kv_heads * cache.value_size)[0]
    return make.ops.attention(q, k, v, cache, rope=Rope(np.float32([1, 0.1, 0.01, 0.001]), True, 1.2))


@case("experts", 21, count=5, used=2, inner=19, kind=WeightType.F16, activation=Activation.GELU, scaled=True)
@case("experts-all-used", 8, count=3, used=3, inner=8, kind=WeightType.F32, activation=Activation.SILU)
@case("experts-many", 32, (40,), count=256, used=8, inner=32, kind=WeightType.Q8_0, activation=Activation.SILU)
@case("experts-clamped", 96, count=6, used=3, inner=64, kind=WeightType.MXFP4, activation=Activation.CLAMPED_SWIGLU)
def _(make, x, count, used, inner, kind, activation, scaled=False):
    shapes = [(inner, x.width), (inner, x.width), (x.width, inner)]
    linears = [make.linear(*shape, kind, count, bias=activation is Activation.CLAMPED_SWIGLU) for shape in shapes]
    scales = make.vector(count) if scaled else None
    return make.ops.experts(x, make.project(x, count)[0], used, *linears, activation, scales=scales)


@case("experts-tied", 8)
@case("experts-tied-groups", 8, sigmoid=True, groups=3, groups_used=2)
def _(make, x, **routing):
    linears = [make.linear(8, 8, experts=6) for _ in range(3)]
    scores = make.ops.scale(make.project(x, 6)[0], 0.0)
    return make.ops.experts(x, scores, 3, *linears, Activation.SILU, routing=Routing(**routing))


@case("experts-sigmoid", 24, (5, 1), sigmoid=True, normalized=False)
@case("experts-sigmoid-biased", 24, (5, 1), sigmoid=True, biased=True, scale=2.5)
@case("experts-sigmoid-groups", 24, (5, 1), sigmoid=True, biased=True, groups=5, groups_used=2)
@case("experts-softmax-of-all", 24, (5, 1), normalized=False, scale=16.0)
@case("experts-softmax-groups", 24, (5, 1), groups=3, groups_used=2, group_top=1, normalized=False)
@case("experts-softmax-biased", 24, (5, 1), biased=True)
@case("experts-ungated", 24, (5, 1), gated=False)
@case("experts-ungated-many", 32, (3,), gated=False, count=512, used=22, kind=WeightType.Q8_0, sigmoid=True)
def _(make, x, count=15, used=4, kind=WeightType.F32, gated=True, biased=False, **routing):
    gate, up, down = (make.linear(x.width, x.width, kind, count) for _ in range(3))
    routing = Routing(bias=make.vector(count) / 4 - 0.5 if biased else None, **routing)
    scores = make.project(x, count)[0]
    gate, activation = (gate, Activation.SILU) if gated else (None, Activation.RELU_SQUARED)
    return make.ops.experts(x, scores, used, gate, up, down, activation, routing=routing)


@case("convolve", 35, (11, 1, 2), taps=3)
@case("convolve-biased", 1100, (7,), taps=4, biased=True, activation=Activation.SILU)
def _(make, x, taps, biased=False, activation=None):
    bias = make.vector(x.width) if biased else None
    return make.ops.convolve(x, make.vector(x.width, taps), bias=bias, activation=activation)


@case("selective-scan", 16, (9, 1, 2), groups=2, heads=4, state_size=128, head_size=64)
@case("selective-scan-odd", 16, (11, 3), groups=3, heads=6, state_size=13, head_size=59)
@case("selective-scan-wide", 16, (5,), groups=1, heads=2, state_size=256, head_size=80)
def _(make, x, groups, heads, state_size, head_size):
    xbc, steps = make.project(x, heads * head_size + 2 * groups * state_size, heads)
    xbc = make.ops.convolve(xbc, make.vector(xbc.width, 4), activation=Activation.SILU)
    vectors = {"decay": -np.abs(make.vector(heads)) / 4, "step_bias": make.vector(heads), "skip": make.vector(heads)}
    return make.ops.selective_scan(xbc, steps, groups=groups, state_size=state_size, **vectors)


@case("delta-net", 16, (37, 1, 2), sizes=(2, 4, 32, 32, 4))
@case("delta-net-odd", 16, (11, 3), sizes=(1, 3, 13, 41, 2))
@case("delta-net-wide", 16, (9,), sizes=(1, 1, 128, 128, 4))
@case("delta-net-grouped", 16, (9,), sizes=(2, 6, 16, 16, 4), grouped=True)
def _(make, x, sizes, grouped=False):
    block = make.ops.recurrent(*sizes)
    heads = block.value_heads
    return make.ops.delta_net(
        *make.project(x, block.channels, heads, heads),
        block,
        convolution=make.vector(block.channels, block.taps),
        decay=-np.abs(make.vector(heads)) / 4,
        alpha_bias=make.vector(heads),
        eps=1e-6,
        grouped=grouped,
    )


@functools.cache
def case_graph(name):
    """Random rows by token, the op, and a head. The op's result is the hidden row."""
    width, layer, _ = CASES[name]
    make = Maker()
    table = random_weight(make.rng, WeightType.F32, VOCAB, width)
    return make.ops.record(
        lambda ops: ops.scale(ops.embed(table), width**0.5),
        lambda _, x, __: layer(make, x),
        lambda _, x: make.project(x, VOCAB)[0],
        1,
    )


def case_contexts(name):
    rng = np.random.default_rng(1)
    return [rng.integers(VOCAB, size=length).tolist() for length in CASES[name][2]]


def quantizes_activations(name):
    nodes = [node for node in case_graph(name).layers[0] if not name.startswith("embed")]
    return any(weight.type.block_weights > 1 for node in nodes for weight in node.weights())


def tolerance(name):
    """Activations in 8 bits are off by under 1% a product, and a key may round to the next float16."""
    return 0.04 if quantizes_activations(name) else 1e-3 if name.startswith("attention") else 1e-5


def run_contexts(backend, contexts, chunks=(10**6,), together=True):
    """Each context's (hidden rows, logits) at every position, from a backend whose pools are not yet reserved.

    The contexts advance by the sizes in `chunks`, in turn. Their pages are scattered, and first filled with NaN.
    """
    store, layout = backend.state, backend.state.layout
    page_counts = [-(-len(tokens) // PAGE_TOKENS) for tokens in contexts]
    units = max(sum(page_counts), 2 * len(contexts))
    store.reserve(4 * units * sum(map(layout.unit_bytes, Pool)))
    free = iter(np.random.default_rng(len(chunks)).permutation(sum(page_counts)).tolist())
    tables = [PageTables(pages, pages) for pages in (list(itertools.islice(free, count)) for count in page_counts)]
    for cache, pages in itertools.product(layout.caches, tables):
        shapes = [(len(pages.full) * PAGE_TOKENS, cache.heads, n) for n in (cache.head_size, cache.stored_value_size)]
        store.write_kv(cache, pages, 0, *(np.full(shape, np.nan, np.float16) for shape in shapes))

    results = [([], []) for _ in contexts]
    start, turns = 0, enumerate(itertools.cycle(chunks))
    while start < max(map(len, contexts)):
        turn, size = next(turns)
        lanes = {}
        for number, context in enumerate(contexts):
            if tokens := context[start : start + size]:
                resume = 2 * number + turn % 2 if start and layout.blocks else None
                saves = [(len(tokens) - 1, 2 * number + 1 - turn % 2)] if layout.blocks else []
                lanes[number] = Lane(tokens, start, tables[number], range(len(tokens)), len(tokens), resume, saves)
        for batch in [list(lanes)] if together else [[number] for number in lanes]:
            step = backend.start([lanes[number] for number in batch]).run()
            owners = [results[number] for number in batch for _ in lanes[number].tokens]
            for row, (hidden, logits) in enumerate(owners):
                hidden.append(step.hidden[row])
                logits.append(np.array(step.logits.read(row)))
        start += size
    return [(np.array(hidden), np.array(logits)) for hidden, logits in results]


def run_in_tiles(backend):
    """One context, in chunks that are too long for any product to stream."""
    return run_contexts(backend, [[position % VOCAB for position in range(40)]], [17, 23])


@functools.cache
def expected(name):
    from tokend.kernels.reference.backend import ReferenceShard

    return run_contexts(ReferenceShard(case_graph(name), range(1)), case_contexts(name))


def assert_close(results, wanted, tolerance):
    """Row by row, as a share of the row's length."""
    for ours, theirs in zip(itertools.chain(*results), itertools.chain(*wanted), strict=True):
        errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1).mean()
        assert errors.max() < tolerance, f"row {errors.argmax()} is off by {errors.max():.2g}"


def assert_same_bits(results, wanted):
    for ours, theirs in zip(itertools.chain(*results), itertools.chain(*wanted), strict=True):
        np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32))


def assert_a_faulty_value_spares_earlier_tokens(open_shard, latent):
    """The NaN is in a value alone, at position 4. Earlier queries of its tile give it a weight of 0."""
    make = Maker()
    table, faults = make.linear(2, 24).weight, make.linear(6, 8).weight
    faults.data.view(np.float32)[4, 5] = np.nan

    def layer(ops, x, _):
        cache, v = ops.kv_cache(1, 24, value_size=8, latent=latent), ops.embed(faults, by_position=True)
        k = ops.concat(ops.columns(x, 0, 16), v) if latent else x
        return ops.attention(x, k, None if latent else v, cache)

    graph = make.ops.record(lambda ops: ops.embed(table), layer, lambda _, x: make.project(x, 2)[0], 1)
    [(hidden, _)] = run_contexts(open_shard(graph), [[0, 1, 0, 1, 0, 1]])
    assert np.isfinite(hidden[:4]).all() and np.isnan(hidden[4:]).any(axis=1).all()
