"""Turns a graph's nodes into kernel launches, for one shape of batch."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from tokend.kernels import graph
from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Card, Launch, Value
from tokend.kernels.gpu.matrices import FORMS, Form
from tokend.kernels.gpu.ops import attention, delta_net, experts, matmul, rope
from tokend.kernels.gpu.ops.convolve import convolve
from tokend.kernels.gpu.ops.matmul import Routes
from tokend.kernels.gpu.ops.rows import concat, given, norm, pointwise, position_factors, start_norm
from tokend.kernels.gpu.ops.scan import selective_scan
from tokend.kernels.gpu.ops.values import Halves, Result
from tokend.kernels.gpu.parameters import Parameters
from tokend.kernels.gpu.store import Pools
from tokend.kernels.graph import Linear, Node, Rows

_MAX_ROWS_WITH_PARTED_RESIDUAL = 32  # with more, a product has no registers to spare for adding the parts up


class Program(Struct, frozen=True):
    """Launches, layer by layer. Values that come in or go out are plain [rows, width] arrays."""

    layers: list[list[Launch]]
    batch: Batch
    takes: list[Value]
    gives: list[Value]


class Section:
    """Layers that run as one plan: a shard's, or the head."""

    def __init__(
        self, layers: Sequence[Sequence[Node]], takes: Sequence[Rows], gives: Sequence[Rows], embedding_width: int = 0
    ) -> None:
        self.layers, self.takes, self.gives = layers, takes, gives
        nodes = [node for layer in layers for node in layer]
        sizes = [attention.tile_tokens(node) for node in nodes if isinstance(node, graph.Attention)]
        self.tile_tokens = min(sizes, default=1)
        self.embedding_width = embedding_width if any(isinstance(node, graph.Given) for node in nodes) else 0
        self.readers: dict[Rows, list[Node]] = defaultdict(list)
        self.multiplied: set[Rows] = set()  # wanted as halves, within the layer that makes them
        self.read = set(gives)  # wanted as float32
        for layer in layers:
            made = {node.out for node in layer}
            for node in layer:
                inputs = node.inputs()
                for rows in inputs:
                    self.readers[rows].append(node)
                if isinstance(node, graph.Project | graph.Gated | graph.Experts) and node.x in made:
                    self.multiplied.add(node.x)
                    inputs.remove(node.x)
                self.read.update(inputs)


class Lowering:
    """Fuses nodes only within a layer, so that a model gives the same bits wherever it is split."""

    def __init__(self, section: Section, batch: Batch, parameters: Parameters, pools: Pools, card: Card) -> None:
        self._section = section
        self._batch = batch
        self._rows = batch.shape.rows
        self._parameters = parameters
        self._pools = pools
        self._card = card
        self._values = {rows: Value.new(self._rows, rows.width) for rows in section.takes}
        self._halves: dict[Rows, Halves] = {}
        self._head_norms: dict[Rows, graph.Norm] = {}
        self._launches: list[Launch] = []

    def program(self) -> Program:
        takes = list(self._values.values())
        layers = []
        for layer in self._section.layers:
            self._launches, self._halves = [], {}
            for node in layer:
                if node.out not in self._values:
                    self._lower(node, layer)
            layers.append(self._launches)
        return Program(layers, self._batch, takes, [self._plain(self._values[rows]) for rows in self._section.gives])

    def _lower(self, node: Node, layer: Sequence[Node]) -> None:
        values, floats, emit = self._values, self._parameters.floats, self._launches.append
        match node:
            case graph.Embed():
                indexes = self._batch.axis(node.axis) if node.by_position else self._batch["tokens"]
                padded, call = matmul.embed(self._parameters.matrix([Linear(node.table)]), indexes, self._rows)
                values[node.out] = padded.columns(0, node.out.width)
                emit(call)
            case graph.Given():
                emit(given(node, values[node.otherwise] if node.otherwise else None, self._batch, self._result(node)))
            case graph.Norm() if self._belongs_to_attention(node, layer):
                self._head_norms[node.out] = node
            case graph.Norm() if self._belongs_to_products(node):
                self._halves[node.out] = Halves.new(self._rows, node.size, eps=float(node.eps))
                emit(start_norm(values[node.x], floats(node.gain), self._halves[node.out]))
            case graph.Norm():
                emit(norm(node, values[node.x], floats(node.gain), floats(node.bias), self._result(node, scales=1)))
            case graph.Project():
                self._project(node, layer)
            case graph.ProjectHeads():
                self._project_heads(node)
            case graph.Gated():
                gate, up = self._multiply(self._as_halves(node.x), [node.gate, node.up])
                emit(pointwise(gate, self._result(node), activation=node.activation, times=up))
            case graph.Activate():
                emit(pointwise(values[node.x], self._result(node), activation=node.activation))
            case graph.Add():
                emit(pointwise(values[node.a], self._result(node), plus=values[node.b]))
            case graph.Multiply():
                emit(pointwise(values[node.a], self._result(node), times=values[node.b]))
            case graph.Scale():
                emit(pointwise(values[node.x], self._result(node), factor=node.factor))
            case graph.Clamp():
                emit(pointwise(values[node.x], self._result(node), bounds=(node.low, node.high)))
            case graph.ScaleByPosition():
                factors = self._run(position_factors(self._batch.axis(0), self._rows, node.growth, node.period))
                emit(pointwise(values[node.x], self._result(node), times=factors))
            case graph.Concat():
                values[node.out] = self._run(concat(node, values[node.a], values[node.b]))
            case graph.Columns():
                emit(pointwise(values[node.x], self._result(node), start=node.start, groups=node.groups))
            case graph.Attention():
                self._attention(node)
            case graph.Experts():
                self._experts(node)
            case graph.Convolve():
                histories, _ = self._pools.slots(node.block)
                taps, bias = floats(node.convolution), floats(node.bias)
                values[node.out] = self._run(
                    convolve(values[node.x], taps, bias, node.activation, histories, self._batch)
                )
            case graph.SelectiveScan():
                _, matrices = self._pools.slots(node.block)
                constants = [floats(array) for array in (node.decay, node.step_bias, node.skip)]
                xbc, steps = values[node.xbc], values[node.steps]
                values[node.out] = self._run(
                    selective_scan(node.block, xbc, steps, constants, matrices, self._batch, self._card)
                )
            case graph.DeltaNet():
                inputs = [values[rows] for rows in (node.qkv, node.alpha, node.beta)]
                constants = [floats(array) for array in (node.convolution, node.decay, node.alpha_bias)]
                slots = self._pools.slots(node.block)
                values[node.out], calls = delta_net.delta_net(node, inputs, constants, slots, self._batch, self._card)
                self._launches += calls
            case _:
                raise NotImplementedError(f"the GPU has no kernel for {type(node).__name__}")

    def _project(self, node: graph.Project, layer: Sequence[Node]) -> None:
        x = self._as_halves(node.x)
        if node.residual is not None:
            residual = self._values[node.residual]
            if residual.parts > 1 and self._rows > _MAX_ROWS_WITH_PARTED_RESIDUAL:
                residual = self._plain(residual)
            (self._values[node.out],) = self._multiply(x, [node.linear], residual)
            return
        # Queries, keys and values, for example, come from one product.
        projections = [other for other in layer if isinstance(other, graph.Project) and other.residual is None]
        alike = [other for other in projections if other.x == node.x]
        results = self._multiply(x, [other.linear for other in alike])
        self._values.update(zip((other.out for other in alike), results, strict=True))

    def _project_heads(self, node: graph.ProjectHeads) -> None:
        """Each head of each token is a row of its own, routed to that head's matrix."""
        routes, call = experts.route_heads(self._rows, node.x.width // node.linear.weight.columns, self._batch["live"])
        x = Halves.new(routes.pairs, node.linear.weight.columns)
        self._launches += call, pointwise(self._plain(self._values[node.x]).reshaped(x.rows), Result(halves=x))
        (products,) = self._multiply(x, [node.linear], routes=routes)
        self._values[node.out] = self._plain(products).reshaped(self._rows)

    def _multiply(
        self, x: Halves, linears: Sequence[Linear], residual: Value | None = None, routes: Routes | None = None
    ) -> list[Value]:
        by_form: dict[Form, list[Linear]] = defaultdict(list)
        for linear in linears:
            by_form[FORMS[linear.weight.type]].append(linear)
        results: dict[Linear, Value] = {}
        for stacked in by_form.values():
            out, call = matmul.multiply(self._parameters.matrix(stacked), x, self._card, residual, routes)
            self._launches.append(call)
            first = 0
            for linear in stacked:
                results[linear] = out.columns(first, linear.weight.rows)
                first += linear.weight.rows
        return [results[linear] for linear in linears]

    def _belongs_to_products(self, node: graph.Norm) -> bool:
        plain = not node.centered and node.bias is None and node.size == node.out.width
        return plain and node.out in self._section.multiplied and node.out not in self._section.read

    def _belongs_to_attention(self, node: graph.Norm, layer: Sequence[Node]) -> bool:
        readers = self._section.readers[node.out]
        if len(readers) != 1 or node.centered or node.bias is not None or node.out in self._section.gives:
            return False
        (reader,) = readers
        if not isinstance(reader, graph.Attention) or (node.gain is not None and node.gain.size != node.size):
            return False
        return reader in layer and reader.cache.head_size == reader.cache.value_size == node.size

    def _attention(self, node: graph.Attention) -> None:
        floats, (pages, _) = self._parameters.floats, self._pools.pages(node.cache)

        def heads(rows: Rows | None) -> rope.Heads:
            if rows is None:
                return rope.Heads(None)
            if pending := self._head_norms.get(rows):
                return rope.Heads(self._values[pending.x], float(pending.eps), floats(pending.gain))
            return rope.Heads(self._values[rows])

        frequencies, axes = (floats(node.rope.frequencies), floats(node.rope.axes)) if node.rope else (None, None)
        q, k, v = heads(node.q), heads(node.k), heads(node.v)
        queries, call = rope.rope_and_store(node, q, k, v, frequencies, axes, pages, self._batch)
        self._launches.append(call)
        result = self._result(node, scales=0)
        self._launches += attention.attend(node, queries, floats(node.sinks), pages, self._batch, self._card, result)

    def _experts(self, node: graph.Experts) -> None:
        scales, bias = self._parameters.floats(node.scales), self._parameters.floats(node.routing.bias)
        routes, shares, calls = experts.route(node, self._values[node.scores], scales, bias, self._batch["live"])
        self._launches += calls
        linears = [node.up] if node.gate is None else [node.gate, node.up]
        products = self._multiply(self._as_halves(node.x), linears, routes=routes)
        inner, times = Halves.new(routes.pairs, node.up.weight.rows), products[1] if node.gate else None
        self._launches.append(pointwise(products[0], Result(halves=inner), activation=node.activation, times=times))
        (results,) = self._multiply(inner, [node.down], routes=routes)
        self._values[node.out] = self._run(experts.mix(results, shares, node.used))

    def _run(self, made: tuple[Value, Launch]) -> Value:
        value, call = made
        self._launches.append(call)
        return value

    def _result(self, node: Node, scales: int | None = None) -> Result:
        """Room for a node's rows, in the forms that its readers want. `scales` is as for `Halves.new`."""
        rows = node.out
        if rows in self._section.multiplied:
            self._halves[rows] = Halves.new(self._rows, rows.width, scales)
        if rows in self._section.read or rows not in self._halves:
            self._values[rows] = Value.new(self._rows, rows.width)
        return Result(self._values.get(rows), self._halves.get(rows))

    def _as_halves(self, rows: Rows) -> Halves:
        if rows not in self._halves:
            self._halves[rows] = Halves.new(self._rows, rows.width)
            self._launches.append(pointwise(self._values[rows], Result(halves=self._halves[rows])))
        return self._halves[rows]

    def _plain(self, value: Value) -> Value:
        if value.parts == 1 and value.stride == value.width:
            return value
        plain = Value.new(value.rows, value.width)
        self._launches.append(pointwise(value, Result(plain)))
        return plain
