"""Compares an instruction set with AVX2, bit for bit, on a small graph with a model's weight types and kinds of op."""

import functools
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from random import Random

import numpy as np

from tokend.kernels.backend import Lane, StepResult
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.library import plan_runner
from tokend.kernels.cpu.screen import Screen
from tokend.kernels.cpu.screening import MAX_ROWS, screenable_head
from tokend.kernels.graph import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Graph,
    Linear,
    Node,
    Rope,
    Rows,
    SelectiveScan,
)
from tokend.kernels.ops import Ops
from tokend.kernels.state import PageTables, Pool
from tokend.kernels.weights import Floats, Weight, WeightType

_VOCAB, _WIDTH, _ROWS = 16, 256, 40  # every type's blocks divide that width; the rows are not whole panels
# The steps' bounds. They take streams of every size, and cross a segment of attention. The first step must be longer
# than any of the LONG_STREAMS in native/isa/, or some type's tiles would go untried.
_POSITIONS = (205, 222, 228, 235, 243, 257, 268, 273, 277, 280, 282, 283)
_PAGES = range(9)
_SCREENED_ROWS, _SCREENED_WIDTH = 277, 64  # more logits than screen.h scans at once, and more columns than its outliers


def matches_avx2(instruction_set: str, model: Graph) -> bool:
    nodes = list(model.nodes())
    kinds = frozenset(weight.type for weight in model.weights)
    latent = any(isinstance(node, Attention) and node.cache.latent for node in nodes)
    return _matches(instruction_set, kinds, frozenset(map(type, nodes)), latent, screenable_head(model) is not None)


@functools.cache
def _matches(
    instruction_set: str, kinds: frozenset[WeightType], ops: frozenset[type[Node]], latent: bool, screened: bool
) -> bool:
    graphs = _TrialGraphs(kinds, ops, latent)
    if screened and not _same_results(instruction_set, graphs.screened_head(), _run_screen):
        return False
    return _same_results(instruction_set, graphs.layer(), _run_layer)


def _same_results(instruction_set: str, graph: Graph, run: Callable[[CpuShard], list[bytes]]) -> bool:
    shard = CpuShard(graph, range(1), 1, instruction_set=instruction_set)
    shard.state.reserve(len(_PAGES) * sum(map(graph.state.unit_bytes, Pool)))
    tried = run(shard)  # first, so that it finds none of AVX2's results in memory
    shard.run_plan = plan_runner("avx2")
    return tried == run(shard)


def _run_layer(shard: CpuShard) -> list[bytes]:
    """The context before the first step is all zeros."""
    results = []
    for slot, (start, stop) in enumerate(pairwise(_POSITIONS)):
        tokens = [position % _VOCAB for position in range(start, stop)]
        saves = [(len(tokens) - 1, slot + 1)]
        result = shard.start([Lane(tokens, start, PageTables(_PAGES), range(len(tokens)), 0, slot, saves)]).run()
        assert isinstance(result, StepResult)
        # Random blocks hold a few scales that are not finite, and which NaN those give is not promised.
        results.append(np.where(np.isnan(result.hidden), np.float32("nan"), result.hidden).tobytes())
    return results


def _run_screen(shard: CpuShard) -> list[bytes]:
    """Builds a screen. Returns what it leaves in the logits of each count of rows, and its own copy and bounds."""
    screen = Screen(abi.ProjectOp.from_address(shard.plan.ops[-1].arguments), np.arange(float(_SCREENED_WIDTH)))
    results = []
    for count in range(1, MAX_ROWS + 1):
        step = shard.start([Lane(range(count), 0, PageTables(), range(count), count)])
        step.run()
        while not screen.is_built:
            screen.build_part(step.run_op)
        screen.estimate(step.run_op)
        results.append(step.frame.view(shard.plan.logits).tobytes())
    return [*results, screen.region.bytes.tobytes()]


class _TrialGraphs:
    def __init__(self, kinds: frozenset[WeightType], ops: frozenset[type[Node]], latent: bool) -> None:
        self._kinds, self._ops, self._latent = sorted(kinds), ops, latent
        self._random = Random(0)

    def screened_head(self) -> Graph:
        """A graph that is only a head.

        Every block's scale is 1. With random ones all estimates would be in doubt, and true logits would hide a fault.
        """
        head = self._weight(WeightType.Q8_0, _SCREENED_ROWS, _SCREENED_WIDTH)
        blocks = head.data.reshape(-1, head.type.block_bytes).copy()
        blocks.view(np.float16)[:, 0] = 1
        head = Weight(head.name, head.type, blocks.reshape(head.data.shape))
        return Ops().record(
            lambda ops: ops.embed(self._weight(WeightType.F32, _SCREENED_ROWS, _SCREENED_WIDTH)),
            lambda ops, x, _: ops.scale(x, 0.5),
            lambda ops, x: ops.linear(x, Linear(head))[0],
            1,
        )

    def layer(self) -> Graph:
        """Its result is every op's side by side, so that nothing rounds a small fault away."""
        return Ops().record(
            lambda ops: ops.embed(self._weight(WeightType.F32, _VOCAB, _WIDTH)),
            lambda ops, x, _: functools.reduce(ops.concat, [*self._common(ops, x), *self._rare(ops, x)]),
            lambda ops, x: ops.columns(x, 0, _VOCAB),
            1,
        )

    def _common(self, ops: Ops, x: Rows) -> Iterator[Rows]:
        for kind in self._kinds:
            weight = self._weight(kind, _ROWS, _WIDTH)
            own = ops.scale(x, 1.0)  # so that it is rounded as this type's inputs are
            yield from ops.linear(own, Linear(weight, self._floats(_ROWS)))
            yield ops.embed(weight.row_range(0, _VOCAB))
        part = ops.columns(x, 1, _ROWS)
        gate, up = (Linear(self._weight(WeightType.F32, _ROWS, _ROWS)) for _ in range(2))
        for activation in Activation:
            yield ops.gated(part, gate, up, activation)
        yield ops.rms_norm(x, self._floats(_WIDTH), 1e-5)
        yield ops.layer_norm(part, self._floats(_ROWS), self._floats(_ROWS), 1e-5)
        yield ops.convolve(part, self._floats(_ROWS, 3), activation=Activation.SILU)
        for interleaved in (False, True):
            rope = Rope(self._floats(_ROWS // 2), interleaved)
            cache = ops.kv_cache(1, _ROWS)
            yield ops.attention(ops.columns(x, 2, (1 + interleaved) * _ROWS), part, part, cache, rope=rope)

    def _rare(self, ops: Ops, x: Rows) -> Iterator[Rows]:
        """Those that few models have, and that only such models pay for."""
        part, pair = ops.columns(x, 3, _ROWS), ops.columns(x, 4, 2)
        if self._latent:
            yield ops.attention(
                ops.columns(x, 0, 2 * _ROWS), part, None, ops.kv_cache(1, _ROWS, value_size=32, latent=True)
            )
        if Experts in self._ops:
            stack = Linear(self._weight(WeightType.F32, 3, _ROWS, _ROWS))
            yield ops.experts(part, ops.columns(x, 5, 3), 2, stack, stack, stack, Activation.SILU)
        decay, bias = -np.abs(self._floats(2)), self._floats(2)
        if SelectiveScan in self._ops:
            yield ops.selective_scan(x, pair, groups=1, state_size=20, decay=decay, step_bias=bias, skip=bias)
        if DeltaNet in self._ops:
            block, taps = ops.recurrent(1, 2, 24, 104, 4), self._floats(_WIDTH, 4)
            yield ops.delta_net(x, pair, pair, block, convolution=taps, decay=decay, alpha_bias=bias, eps=1e-6)

    def _floats(self, *shape: int) -> Floats:
        """From -1 to 1. Importing numpy.random would take longer than the whole trial."""
        numbers = np.frombuffer(self._random.randbytes(2 * math.prod(shape)), np.int16)
        return (numbers / np.float32(32767)).astype(np.float32).reshape(shape)

    def _weight(self, kind: WeightType, *shape: int) -> Weight:
        if kind.block_weights > 1:
            size = math.prod(shape) // kind.block_weights * kind.block_bytes
            data = np.frombuffer(self._random.randbytes(size), np.uint8)
        elif kind is WeightType.BF16:
            data = self._floats(*shape).view(np.uint16)[..., 1::2].copy().view(np.uint8)
        else:
            data = self._floats(*shape).astype(np.float16 if kind is WeightType.F16 else np.float32).view(np.uint8)
        return Weight(f"the trial's {kind.name}", kind, data.reshape(*shape[:-1], -1))
