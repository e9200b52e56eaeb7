"""Turns graph nodes into the flat list of ops that C runs."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tokend.kernels import graph
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.abi import RowSet, Value
from tokend.kernels.cpu.arena import ArenaLayout
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.cpu.rounding import bounded_values, input_linears, is_quantized, needs_bounds
from tokend.kernels.cpu.store import HostStore
from tokend.kernels.graph import Activation, Graph, Linear, Node, Rows, Stage
from tokend.kernels.weights import Floats

Product = graph.Project | graph.Gated


def _reads(node: Node, rows: RowSet) -> Iterator[tuple[Rows, RowSet]]:
    """What the node reads when it gives these rows. Keys and values are stored for every row regardless."""
    if isinstance(node, graph.Attention):
        yield node.q, rows
        yield from ((x, RowSet.ALL) for x in (node.k, node.v) if x is not None)
    else:
        yield from ((x, rows) for x in node.inputs())


def _rows_needed(nodes: Sequence[Node], wanted: dict[Rows, RowSet]) -> dict[Rows, RowSet]:
    """The smallest set of rows that each value is read for. Past the last stored state, that is the outputs alone."""
    needed = dict(wanted)
    for node in reversed(nodes):
        if isinstance(node, graph.Recurrence):
            needed[node.out] = RowSet.ALL
        for x, rows in _reads(node, needed.setdefault(node.out, RowSet.OUTPUTS)):
            needed[x] = min(rows, needed.get(x, rows))
    return needed


class Plan:
    """The ops of a stage and, after the last layer, of the head."""

    def __init__(self, model: Graph, stage: Stage, with_head: bool, weights: PackedWeights, store: HostStore) -> None:
        self.layout = ArenaLayout()
        self.referenced: list[ctypes.Structure | np.ndarray] = []  # all that the ops point to, but for weights
        self._weights, self._store = weights, store
        self._bounded = bounded_values(model)
        self._ops: list[abi.Op] = []
        self._values: dict[Rows, Value] = {}  # as computed
        self._derived: dict[Rows, dict[tuple[RowSet, bool], Value]] = {}  # by (rows, whether quantized)
        self._turns: dict[tuple[bytes, bytes, float, RowSet], Value] = {}
        self._working: list[Value] = []

        self.takes = [self._define(x, RowSet.ALL) for x in stage.takes]
        self._compile(stage.nodes, dict.fromkeys(stage.gives, RowSet.OUTPUTS if with_head else RowSet.ALL))
        self.gives = [self._floats(x, RowSet.OUTPUTS if with_head else RowSet.ALL) for x in stage.gives]
        self.head_input = self._floats(model.hidden, RowSet.LOGITS) if with_head else Value()
        self.head_start = len(self._ops)
        if with_head:
            self._compile(model.head, {model.logits: RowSet.LOGITS}, keep=[model.hidden])
        self.logits = self._floats(model.logits, RowSet.LOGITS) if with_head else Value()
        self.ops = (abi.Op * len(self._ops))(*self._ops)

    def _compile(self, nodes: Sequence[Node], wanted: dict[Rows, RowSet], keep: Iterable[Rows] = ()) -> None:
        needed = _rows_needed(nodes, wanted)
        inputs = {node: node.inputs() for node in nodes}
        readers = Counter([*wanted, *keep, *(x for node in nodes for x in inputs[node])])
        quantized = {
            (node.x, needed[node.out])
            for node in nodes
            if isinstance(node, Product) and any(is_quantized(linear.weight) for linear in input_linears(node))
        }
        for group in self._groups(nodes, needed):
            first, rows = group[0], needed[group[0].out]
            if isinstance(first, Product):
                self._project([node for node in group if isinstance(node, Product)], rows)
            elif isinstance(first, graph.Norm):
                self._emit(self._norm(first, rows, quantizes=(first.out, rows) in quantized))
            else:
                self._emit(self._arguments(first, rows))
            for x in (x for node in group for x in inputs[node]):
                readers[x] -= 1
                if not readers[x]:
                    self._working += [self._values.pop(x), *self._derived.pop(x).values()]
            while self._working:
                self.layout.release(self._working.pop())

    @staticmethod
    def _groups(nodes: Sequence[Node], needed: dict[Rows, RowSet]) -> list[list[Node]]:
        """Neighbouring products of one input run as one op, so that threads meet less often."""
        groups: list[list[Node]] = []
        for node in nodes:
            first = groups[-1][0] if groups and len(groups[-1]) < abi.MAX_PROJECTIONS else None
            if (
                isinstance(first, Product)
                and isinstance(node, Product)
                and (node.inputs(), needed[node.out]) == ([first.x], needed[first.out])
            ):
                groups[-1].append(node)
            else:
                groups.append([node])
        return groups

    def _norm(self, node: graph.Norm, rows: RowSet, quantizes: bool) -> abi.NormOp:
        out, x = self._define(node.out, rows), self._floats(node.x, rows)
        quants = self._define_quants(node.out, rows) if quantizes else Value()
        vectors = self._vector(node.gain), self._vector(node.bias)
        gain_width = 0 if node.gain is None else node.gain.size
        bounded = node.out in self._bounded
        return abi.NormOp(out, quants, x, bounded, node.size, node.centered, gain_width, node.eps, *vectors)

    def _arguments(self, node: Node, rows: RowSet) -> ctypes.Structure:
        out = self._define(node.out, rows)
        read: Callable[[Rows], Value] = lambda x: self._floats(x, rows)  # noqa: E731
        match node:
            case graph.Embed():
                return abi.EmbedOp(out, self._matrix(Linear(node.table)), node.by_position, node.axis)
            case graph.Given():
                return abi.GivenOp(out, read(node.otherwise) if node.otherwise else Value(), node.start)
            case graph.ProjectHeads():
                return abi.ProjectHeadsOp(out, self._input(node.x, rows, [node.linear]), self._matrix(node.linear))
            case graph.Activate():
                return abi.ActivateOp(out, read(node.x), node.activation)
            case graph.Add():
                return abi.AddOp(out, read(node.a), read(node.b))
            case graph.Multiply():
                return abi.MultiplyOp(out, read(node.a), read(node.b))
            case graph.Scale():
                return abi.ScaleOp(out, read(node.x), node.factor)
            case graph.Clamp():
                return abi.ClampOp(out, read(node.x), node.low, node.high)
            case graph.ScaleByPosition():
                return abi.ScaleByPositionOp(out, read(node.x), node.period, node.growth)
            case graph.Concat():
                return abi.ConcatOp(out, read(node.a), read(node.b), node.groups, node.shared)
            case graph.Columns():
                return abi.ColumnsOp(out, read(node.x), node.start, node.groups)
            case graph.Attention():
                return self._attention(node, out, rows)
            case graph.Experts():
                return self._experts(node, out, rows)
            case graph.Convolve():
                return self._convolve(node, out, node.x, node.bias, node.activation)
            case graph.SelectiveScan():
                return self._selective_scan(node, out)
            case graph.DeltaNet():
                return self._delta_net(node, out)
        raise TypeError(f"the CPU backend has no op for {type(node).__name__}")

    def _project(self, nodes: Sequence[Product], rows: RowSet) -> None:
        linears = [linear for node in nodes for linear in input_linears(node)]
        op = abi.ProjectOp(self._input(nodes[0].x, rows, linears), len(nodes))
        for node, projection in zip(nodes, op.projections, strict=False):
            projection.out, projection.matrix = self._define(node.out, rows), self._matrix(input_linears(node)[0])
            if isinstance(node, graph.Gated):
                projection.up, projection.activation = self._matrix(node.up), node.activation
            elif node.residual is not None:
                projection.residual = self._floats(node.residual, rows)
        self._emit(op)

    def _attention(self, node: graph.Attention, out: Value, rows: RowSet) -> abi.AttendOp:
        kv = node.cache
        sizes = kv.heads, kv.head_size, kv.value_size
        cache = abi.Cache(
            kv.pool, self._store.offsets[self._store.layout.stored(kv)], *sizes, kv.latent, kv.window or 0
        )
        q, rope = self._floats(node.q, rows), self._rope(node.rope, rows)
        if node.k is not None:  # last, so that no op comes between storing and attending
            k, v = self._floats(node.k, RowSet.ALL), self._floats(node.v, RowSet.ALL) if node.v else Value()
            self._emit(abi.StoreOp(k, v, cache, self._rope(node.rope, RowSet.ALL)))
        blocks = self._space(rows, 3 * node.q.width // kv.head_size)
        return abi.AttendOp(out, q, cache, rope, node.scale, node.lookahead, self._vector(node.sinks), blocks)

    def _experts(self, node: graph.Experts, out: Value, rows: RowSet) -> abi.ExpertsOp:
        scores, x = self._floats(node.scores, rows), self._input(node.x, rows, input_linears(node))
        matrices = [self._matrix(linear) if linear else abi.Matrix() for linear in (node.gate, node.up, node.down)]
        spaces = [self._space(rows, node.used * words) for words in (3, 1, node.out.width)]
        width = node.used * node.up.weight.rows
        inner = abi.Input(self._space(rows, width))
        if is_quantized(node.down.weight):
            inner.quants = self._space(rows, width, _quants_bytes(width))
        scales, how = self._vector(node.scales), node.routing
        groups = how.groups, how.groups_used, how.group_top
        routing = abi.Routing(how.sigmoid, *groups, how.normalized, how.scale, self._vector(how.bias))
        settings = node.used, node.activation, needs_bounds(node.down.weight), self._weights.paged
        return abi.ExpertsOp(out, scores, x, *matrices, *settings, scales, routing, *spaces, inner)

    def _convolve(
        self,
        node: graph.Convolve | graph.DeltaNet,
        out: Value,
        x: Rows,
        bias: Floats | None,
        activation: Activation | None,
    ) -> abi.ConvolveOp:
        settings = (
            self._store.offsets[node.block],
            node.block.taps,
            abi.NO_ACTIVATION if activation is None else activation,
        )
        vectors = self._vector(node.convolution.T), self._vector(bias)
        return abi.ConvolveOp(out, self._floats(x, RowSet.ALL), *settings, *vectors)

    def _selective_scan(self, node: graph.SelectiveScan, out: Value) -> abi.ScanOp:
        block = node.block
        inputs = [self._floats(x, RowSet.ALL) for x in (node.xbc, node.steps)]
        gates = self._space(RowSet.ALL, 2 * block.value_heads)
        sizes = block.key_heads, block.key_size, block.value_size
        vectors = [self._vector(vector) for vector in (node.decay, node.step_bias, node.skip)]
        return abi.ScanOp(out, *inputs, gates, self._store.offsets[block], *sizes, *vectors)

    def _delta_net(self, node: graph.DeltaNet, out: Value) -> abi.DeltaOp:
        block = node.block
        inputs = [self._floats(x, RowSet.ALL) for x in (node.alpha, node.beta)]
        mixed = self._space(RowSet.ALL, block.channels + 2 * block.value_heads)
        convolution = self._convolve(node, mixed, node.qkv, None, Activation.SILU)
        sizes = block.key_heads, block.value_heads, block.key_size, block.value_size
        vectors = self._vector(node.decay), self._vector(node.alpha_bias)
        return abi.DeltaOp(out, *inputs, convolution, *sizes, node.grouped, *vectors, node.eps)

    def _rope(self, rope: graph.Rope | None, rows: RowSet) -> abi.Rope:
        if rope is None or not rope.frequencies.size:
            return abi.Rope()
        axes = np.zeros(rope.frequencies.size, np.int32) if rope.axes is None else rope.axes.astype(np.int32)
        key = rope.frequencies.tobytes(), axes.tobytes(), rope.magnitude, rows
        if key not in self._turns:
            self._turns[key] = self.layout.allocate(rows, 2 * rope.frequencies.size)
            self.referenced.append(axes)
            self._emit(abi.TurnsOp(self._turns[key], self._vector(rope.frequencies), axes.ctypes.data, rope.magnitude))
        return abi.Rope(self._turns[key], rope.interleaved)

    def _define(self, x: Rows, rows: RowSet) -> Value:
        self._values[x], self._derived[x] = self.layout.allocate(rows, x.width), {}
        return self._values[x]

    def _define_quants(self, x: Rows, rows: RowSet) -> Value:
        self._derived[x][rows, True] = self.layout.allocate(rows, x.width, _quants_bytes(x.width))
        return self._derived[x][rows, True]

    def _space(self, rows: RowSet, width: int, size: int | None = None) -> Value:
        """For the op being built alone, which may use it as one flat array."""
        self._working.append(self.layout.allocate(rows, width, size, contiguous=True))
        return self._working[-1]

    def _floats(self, x: Rows, rows: RowSet) -> Value:
        if self._values[x].set == rows:
            return self._values[x]
        if (rows, False) not in self._derived[x]:
            larger = self._floats(x, RowSet(rows - 1))
            self._derived[x][rows, False] = self.layout.allocate(rows, x.width)
            self._emit(abi.GatherOp(self._derived[x][rows, False], larger))
        return self._derived[x][rows, False]

    def _input(self, x: Rows, rows: RowSet, linears: Sequence[Linear]) -> abi.Input:
        floats = self._floats(x, rows)
        if any(is_quantized(linear.weight) for linear in linears) and (rows, True) not in self._derived[x]:
            self._emit(abi.QuantizeOp(self._define_quants(x, rows), floats, x in self._bounded))
        return abi.Input(floats, self._derived[x].get((rows, True), Value()))

    def _matrix(self, linear: Linear) -> abi.Matrix:
        return self._weights.matrix(linear.weight, self._vector(linear.bias))

    def _vector(self, vector: Floats | None) -> int | None:
        if vector is None:
            return None
        own = np.array(vector, np.float32, order="C")
        self.referenced.append(own)
        return own.ctypes.data

    def _emit(self, arguments: ctypes.Structure) -> None:
        self.referenced.append(arguments)
        self._ops.append(abi.op_for(arguments))


def _quants_bytes(width: int) -> int:
    return width // abi.SLICE_COLUMNS * abi.QUANTS_BYTES
