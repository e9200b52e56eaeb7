"""The interface that adapters are written against. It checks every size, so that no backend has to."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from tokend.kernels import graph
from tokend.kernels.errors import BadModel
from tokend.kernels.graph import AXES, WHOLE_SPAN, Activation, Graph, Linear, Node, Rope, Routing, Rows
from tokend.kernels.state import KVCache, Recurrent, StateLayout
from tokend.kernels.weights import Floats, Weight

MAX_HEAD_SIZE = 512
MAX_LATENT_SIZE = 640  # a latent key: values of up to MAX_HEAD_SIZE, after at most 128 other elements
MAX_EXPERTS = 4096
MAX_TAPS = 64


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise BadModel(problem)


def _require_shape(array: Floats | None, what: str, *shape: int) -> None:
    if array is not None:
        _require(array.shape == shape, f"{what} has shape {list(array.shape)}, where {list(shape)} is needed")


def _check_linear(linear: Linear, width: int, experts: int | None = None) -> int:
    """Returns the width of its result."""
    weight = linear.weight
    _require(weight.columns == width, f"{weight.name} has {weight.columns} columns, where {width} are needed")
    _require(weight.experts == experts, f"{weight.name} holds {weight.experts or 'no'} experts, not {experts or 0}")
    _require(weight.data.size > 0, f"{weight.name} is empty")
    _require_shape(linear.bias, f"the bias of {weight.name}", *weight.data.shape[:-1])
    return weight.rows


def _check_gated(gate: Linear, up: Linear, width: int, experts: int | None = None) -> int:
    inner = _check_linear(gate, width, experts)
    _require(_check_linear(up, width, experts) == inner, f"{gate.weight.name} and {up.weight.name} differ in rows")
    return inner


def _check_ungated(activation: Activation | None) -> None:
    _require(activation is not Activation.CLAMPED_SWIGLU, "a clamped SwiGLU needs a gate")


def _check_routing(routing: Routing, experts: int, used: int) -> None:
    _require(0 < used <= experts <= MAX_EXPERTS, f"{used} of {experts} experts cannot be used")
    _require_shape(routing.bias, "the experts' selection bias", experts)
    groups, chosen = routing.groups, routing.groups_used
    _require(groups > 0 and experts % groups == 0, f"{experts} experts do not divide into {groups} groups")
    size = experts // groups
    _require(chosen <= groups and used <= chosen * size, f"{chosen} of {groups} groups cannot supply {used} experts")
    ranked = chosen == groups or 0 < routing.group_top <= min(2, size)
    _require(ranked, f"groups of {size} experts cannot be ranked by their best {routing.group_top}")


class Ops:
    """Records one model. `graph.py` says what each operation computes."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._caches: list[KVCache] = []
        self._blocks: list[Recurrent] = []
        self._borrowed: dict[KVCache, None] = {}
        self._written: set[KVCache | Recurrent] = set()
        self._scratch: dict[tuple[int, int, int | None], KVCache] = {}

    def record(
        self,
        embed: Callable[["Ops"], Rows],
        layer: Callable[["Ops", Rows, int], Rows],
        head: Callable[["Ops", Rows], Rows],
        layer_count: int,
    ) -> Graph:
        model = self._record(embed, layer, head, layer_count)
        for table in self._token_tables():
            name, rows = table.name, table.rows
            _require(rows == model.vocab, f"{name} has {rows} rows, but the model gives {model.vocab} logits")
        return model

    def record_encoder(
        self, embed: Callable[["Ops"], Rows], layer: Callable[["Ops", Rows, int], Rows], layer_count: int
    ) -> Graph:
        """A graph that ends in its last layer's rows, for `kernels/encoder.py`."""
        model = self._record(embed, layer, lambda _, x: x, layer_count)
        _require(not self._blocks, "an encoder cannot have recurrent layers")
        return replace(model, vocab=min((table.rows for table in self._token_tables()), default=1))

    def _token_tables(self) -> list[Weight]:
        return [node.table for node in self._nodes if isinstance(node, graph.Embed) and not node.by_position]

    def _record(
        self,
        embed: Callable[["Ops"], Rows],
        layer: Callable[["Ops", Rows, int], Rows],
        head: Callable[["Ops", Rows], Rows],
        layer_count: int,
    ) -> Graph:
        _require(layer_count > 0, "the model has no layers")
        x = embed(self)
        ends = [len(self._nodes)]
        for index in range(layer_count):
            x = layer(self, x, index)
            ends.append(len(self._nodes))
        logits = head(self, x)
        first, *layers, last = (tuple(self._nodes[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True))
        state = StateLayout(tuple(self._caches), tuple(self._blocks))
        _require(not (self._borrowed and (self._caches or self._blocks)), "a graph cannot both keep and borrow state")
        return Graph(first, tuple(layers), x, last, logits, state, logits.width, tuple(self._borrowed))

    def kv_cache(
        self,
        heads: int,
        head_size: int,
        window: int | None = None,
        *,
        value_size: int | None = None,
        latent: bool = False,
    ) -> KVCache:
        """Values are as long as keys unless `value_size` is given. If `latent`, they are each key's last elements."""
        most = MAX_LATENT_SIZE if latent else MAX_HEAD_SIZE
        _require(heads > 0 and 0 < head_size <= most, f"{heads} heads of size {head_size} cannot be run")
        value_size = None if value_size == head_size else value_size
        size = head_size if value_size is None else value_size
        fits = 0 < size <= MAX_HEAD_SIZE and (not latent or 0 < head_size - size <= MAX_LATENT_SIZE - MAX_HEAD_SIZE)
        _require(fits, f"values of size {size} cannot be run with keys of size {head_size}")
        _require(window is None or 0 < window < 2**31, f"a window of {window} tokens cannot be run")
        self._caches.append(KVCache(len(self._caches), heads, head_size, window, value_size, latent))
        return self._caches[-1]

    def scratch_cache(self, heads: int, head_size: int, window: int | None = None) -> KVCache:
        """For an encoder, whose lanes are whole inputs: each layer overwrites the one before's keys and values."""
        key = heads, head_size, window
        if key not in self._scratch:
            self._scratch[key] = self.kv_cache(*key)
        return self._scratch[key]

    def borrow_cache(self, cache: KVCache, window: int | None) -> KVCache:
        """To read a cache of the model that this graph runs beside. `window` may be narrower than the cache's own."""
        fits = window == cache.window or (window is not None and 0 < window <= (cache.window or 0))
        _require(fits, f"a window of {window} tokens cannot be read from one of {cache.window}")
        cache = replace(cache, window=window)
        self._borrowed[cache] = None
        self._written.add(cache)
        return cache

    def recurrent(self, key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int) -> Recurrent:
        block = Recurrent(len(self._blocks), key_heads, value_heads, key_size, value_size, taps)
        sized = min(key_heads, value_heads, key_size, value_size, taps) > 0
        fits = sized and max(key_size, value_size) <= MAX_HEAD_SIZE and value_heads % key_heads == 0
        _require(fits, f"{block} cannot be run")
        self._blocks.append(block)
        return block

    def embed(self, table: Weight, *, by_position: bool = False, axis: int = 0) -> Rows:
        _check_linear(Linear(table), table.columns)
        _require(0 <= axis < AXES, f"positions have no axis {axis}")
        return self._add(graph.Embed, table.columns, table, by_position, axis)

    def given(self, width: int, start: int = 0, otherwise: Rows | None = None) -> Rows:
        """Columns of the embeddings that rows bring, as an image's do."""
        _require(width > 0 and start >= 0, f"an embedding has no columns {start} to {start + width}")
        fits = otherwise is None or otherwise.width == width
        _require(fits, f"embeddings of {width} columns cannot stand in for {otherwise and otherwise.width}")
        return self._add(graph.Given, width, start, otherwise)

    def rms_norm(self, x: Rows, gain: Floats | None, eps: float, *, size: int | None = None) -> Rows:
        """With `size`, each head of that many columns is normalized alone, with one gain for all or one for each."""
        size = x.width if size is None else size
        _require(size > 0 and x.width % size == 0, f"{x.width} columns do not divide into heads of {size}")
        if gain is not None and gain.shape != (x.width,):
            _require_shape(gain, "a norm's weight", size)
        return self._add(graph.Norm, x.width, x, size, eps, gain, None, False)

    def layer_norm(self, x: Rows, gain: Floats, bias: Floats, eps: float) -> Rows:
        _require_shape(gain, "a norm's weight", x.width)
        _require_shape(bias, "a norm's bias", x.width)
        return self._add(graph.Norm, x.width, x, x.width, eps, gain, bias, True)

    def linear(self, x: Rows, *linears: Linear) -> list[Rows]:
        return [self._add(graph.Project, _check_linear(linear, x.width), x, linear, None) for linear in linears]

    def linear_add(self, x: Rows, linear: Linear, *, residual: Rows) -> Rows:
        width = _check_linear(linear, x.width)
        _require(width == residual.width, f"{linear.weight.name} has {width} rows, where {residual.width} are needed")
        return self._add(graph.Project, width, x, linear, residual)

    def linear_heads(self, x: Rows, linear: Linear) -> Rows:
        """`linear` is a stack with a matrix for each head of x."""
        name, heads = linear.weight.name, linear.weight.experts or 0
        _require(
            heads > 0 and x.width % heads == 0, f"{name} does not hold a matrix for each head of {x.width} columns"
        )
        return self._add(graph.ProjectHeads, heads * _check_linear(linear, x.width // heads, heads), x, linear)

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: Activation) -> Rows:
        return self._add(graph.Gated, _check_gated(gate, up, x.width), x, gate, up, activation)

    def activate(self, x: Rows, activation: Activation) -> Rows:
        _check_ungated(activation)
        return self._add(graph.Activate, x.width, x, activation)

    def add(self, a: Rows, b: Rows) -> Rows:
        _require(a.width == b.width, f"{b.width} columns cannot be added to {a.width}")
        return self._add(graph.Add, a.width, a, b)

    def multiply(self, a: Rows, b: Rows) -> Rows:
        _require(b.width in (1, a.width), f"{a.width} columns cannot be multiplied by {b.width}")
        return self._add(graph.Multiply, a.width, a, b)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._add(graph.Scale, x.width, x, factor)

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        _require(low <= high, f"nothing lies between {low} and {high}")
        return self._add(graph.Clamp, x.width, x, low, high)

    def scale_by_position(self, x: Rows, growth: float, period: int) -> Rows:
        _require(0 < period < 2**31, f"a scale cannot step every {period} tokens")
        return self._add(graph.ScaleByPosition, x.width, x, growth, period)

    def columns(self, x: Rows, start: int, count: int, *, groups: int = 1) -> Rows:
        fits = groups > 0 and x.width % groups == 0 and 0 <= start < start + count <= x.width // groups
        _require(fits, f"columns {start} to {start + count} are not in each of {groups} parts of {x.width}")
        return self._add(graph.Columns, count * groups, x, start, groups)

    def concat(self, a: Rows, b: Rows, *, groups: int = 1, shared: bool = False) -> Rows:
        fits = groups > 0 and b.width % groups == 0 and (shared or a.width % groups == 0)
        _require(fits, f"{a.width} and {b.width} columns do not divide into {groups} parts")
        return self._add(graph.Concat, a.width * (groups if shared else 1) + b.width, a, b, groups, shared)

    def attention(
        self,
        q: Rows,
        k: Rows | None,
        v: Rows | None,
        cache: KVCache,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        sinks: Floats | None = None,
        lookahead: int = 0,
    ) -> Rows:
        """`scale` is 1 / sqrt(head size) unless given."""
        width = cache.heads * cache.head_size
        heads = f"{cache.heads} heads of {cache.head_size}"
        _require(q.width % width == 0, f"{q.width} query columns do not divide among {heads}")
        if k is None and v is None:
            _require(cache in self._written, "a layer shares keys and values that no earlier layer writes")
        else:
            widths = [x.width if x else 0 for x in (k, v)]
            fits = widths == [width, cache.heads * cache.stored_value_size]
            _require(fits, f"the keys and values do not make {heads}")
            if cache not in self._scratch.values():
                self._claim(cache)
        _require(rope is None or 2 * rope.frequencies.size <= cache.head_size, f"the rope is wider than {heads}")
        if rope is not None and rope.axes is not None:
            fits = rope.axes.shape == rope.frequencies.shape and set(rope.axes.tolist()) <= set(range(AXES))
            _require(fits, f"the rope does not give each pair one of {AXES} axes")
        _require(0 <= lookahead <= WHOLE_SPAN, f"attention cannot look {lookahead} tokens ahead")
        _require_shape(sinks, "the attention sinks' weight", q.width // cache.head_size)
        scale = 1 / math.sqrt(cache.head_size) if scale is None else scale
        out_width = q.width // cache.head_size * cache.value_size
        return self._add(graph.Attention, out_width, q, k, v, cache, rope, scale, sinks, lookahead)

    def experts(
        self,
        x: Rows,
        scores: Rows,
        used: int,
        gate: Linear | None,
        up: Linear,
        down: Linear,
        activation: Activation,
        *,
        scales: Floats | None = None,
        routing: Routing | None = None,
    ) -> Rows:
        """Unless `routing` says otherwise, the highest scores are chosen, and their softmax gives the shares."""
        routing = routing or Routing()
        _check_routing(routing, scores.width, used)
        if gate is None:
            _check_ungated(activation)
        _require_shape(scales, "the experts' scale", scores.width)
        width = _check_linear(down, _check_gated(gate or up, up, x.width, scores.width), scores.width)
        return self._add(graph.Experts, width, x, scores, used, gate, up, down, activation, scales, routing)

    def convolve(
        self, x: Rows, weights: Floats, *, bias: Floats | None = None, activation: Activation | None = None
    ) -> Rows:
        """`weights` is [columns, taps]. The state is declared here."""
        taps = weights.shape[-1]
        _require(1 < taps <= MAX_TAPS, f"a convolution of {taps} taps cannot be run, only of 2 to {MAX_TAPS}")
        _require_shape(weights, "the convolution's weight", x.width, taps)
        _require_shape(bias, "the convolution's bias", x.width)
        _check_ungated(activation)
        self._blocks.append(Recurrent(len(self._blocks), 0, 1, 0, x.width, taps))
        return self._add(graph.Convolve, x.width, x, self._blocks[-1], weights, bias, activation)

    def selective_scan(
        self, xbc: Rows, steps: Rows, *, groups: int, state_size: int, decay: Floats, step_bias: Floats, skip: Floats
    ) -> Rows:
        """`steps` has a column for each head. The state is declared here."""
        heads, inner = steps.width, xbc.width - 2 * groups * state_size
        fits = inner > 0 and inner % heads == 0
        _require(fits, f"{xbc.width} columns do not make {heads} heads and {groups} groups of {state_size}")
        block = self.recurrent(groups, heads, state_size, inner // heads, 1)
        for what, vector in ("the decay's weight", decay), ("the time step's bias", step_bias), ("the skip", skip):
            _require_shape(vector, what, heads)
        return self._add(graph.SelectiveScan, inner, xbc, steps, block, decay, step_bias, skip)

    def delta_net(
        self,
        qkv: Rows,
        alpha: Rows,
        beta: Rows,
        block: Recurrent,
        *,
        convolution: Floats,
        decay: Floats,
        alpha_bias: Floats,
        eps: float,
        grouped: bool = False,
    ) -> Rows:
        fits = qkv.width == block.channels and alpha.width == beta.width == block.value_heads
        _require(fits, f"projections to {qkv.width}, {alpha.width} and {beta.width} columns do not fit {block}")
        _require_shape(convolution, "the convolution's weight", block.channels, block.taps)
        _require_shape(decay, "the decay's weight", block.value_heads)
        _require_shape(alpha_bias, "the time step's bias", block.value_heads)
        self._claim(block)
        width = block.value_heads * block.value_size
        return self._add(graph.DeltaNet, width, qkv, alpha, beta, block, convolution, decay, alpha_bias, eps, grouped)

    def _claim(self, state: KVCache | Recurrent) -> None:
        _require(state not in self._written, f"two layers write {state}")
        self._written.add(state)

    def _add(self, kind: Callable[..., Node], width: int, *fields: object) -> Rows:
        out = Rows(len(self._nodes), width)
        self._nodes.append(kind(out, *fields))
        return out
