"""The interface that adapters are written against. It checks every size, so that no backend has to."""

from collections.abc import Callable

from tokend.kernels import graph
from tokend.kernels.errors import BadModel
from tokend.kernels.graph import Activation, Graph, Linear, Node, Rope, Rows
from tokend.kernels.state import KVCache, Recurrent, StateLayout
from tokend.kernels.weights import Floats, Weight

MAX_HEAD_SIZE = 512
MAX_EXPERTS = 4096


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


class Ops:
    """Records one model. `graph.py` says what each operation computes."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._caches: list[KVCache] = []
        self._blocks: list[Recurrent] = []
        self._written: set[KVCache | Recurrent] = set()

    def record(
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
        for node in self._nodes:
            if isinstance(node, graph.Embed) and not node.by_position:
                name, rows = node.table.name, node.table.rows
                _require(rows == logits.width, f"{name} has {rows} rows, but the model gives {logits.width} logits")
        state = StateLayout(tuple(self._caches), tuple(self._blocks))
        return Graph(first, tuple(layers), x, last, logits, state, logits.width)

    def kv_cache(self, heads: int, head_size: int, window: int | None = None) -> KVCache:
        _require(heads > 0 and 0 < head_size <= MAX_HEAD_SIZE, f"{heads} heads of size {head_size} cannot be run")
        _require(window is None or 0 < window < 2**31, f"a window of {window} tokens cannot be run")
        self._caches.append(KVCache(len(self._caches), heads, head_size, window))
        return self._caches[-1]

    def recurrent(self, key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int) -> Recurrent:
        block = Recurrent(len(self._blocks), key_heads, value_heads, key_size, value_size, taps)
        sized = min(key_heads, value_heads, key_size, value_size, taps) > 0
        fits = sized and max(key_size, value_size) <= MAX_HEAD_SIZE and value_heads % key_heads == 0
        _require(fits, f"{block} cannot be run")
        self._blocks.append(block)
        return block

    def embed(self, table: Weight, *, by_position: bool = False) -> Rows:
        _check_linear(Linear(table), table.columns)
        return self._add(graph.Embed, table.columns, table, by_position)

    def rms_norm(self, x: Rows, gain: Floats | None, eps: float, *, size: int | None = None) -> Rows:
        """With `size`, each head of that many columns is normalized alone."""
        size = x.width if size is None else size
        _require(size > 0 and x.width % size == 0, f"{x.width} columns do not divide into heads of {size}")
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

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: Activation) -> Rows:
        return self._add(graph.Gated, _check_gated(gate, up, x.width), x, gate, up, activation)

    def activate(self, x: Rows, activation: Activation) -> Rows:
        _require(activation is not Activation.CLAMPED_SWIGLU, "a clamped SwiGLU needs a gate")
        return self._add(graph.Activate, x.width, x, activation)

    def add(self, a: Rows, b: Rows) -> Rows:
        _require(a.width == b.width, f"{b.width} columns cannot be added to {a.width}")
        return self._add(graph.Add, a.width, a, b)

    def multiply(self, a: Rows, b: Rows) -> Rows:
        _require(b.width in (1, a.width), f"{a.width} columns cannot be multiplied by {b.width}")
        return self._add(graph.Multiply, a.width, a, b)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._add(graph.Scale, x.width, x, factor)

    def columns(self, x: Rows, start: int, count: int, *, groups: int = 1) -> Rows:
        fits = groups > 0 and x.width % groups == 0 and 0 <= start < start + count <= x.width // groups
        _require(fits, f"columns {start} to {start + count} are not in each of {groups} parts of {x.width}")
        return self._add(graph.Columns, count * groups, x, start, groups)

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
    ) -> Rows:
        """`scale` is 1 / sqrt(head size) unless given."""
        width = cache.heads * cache.head_size
        heads = f"{cache.heads} heads of {cache.head_size}"
        _require(q.width % width == 0, f"{q.width} query columns do not divide among {heads}")
        if k is None and v is None:
            _require(cache in self._written, "a layer shares keys and values that no earlier layer writes")
        else:
            _require(all(x and x.width == width for x in (k, v)), f"the keys and values do not make {heads}")
            self._claim(cache)
        _require(rope is None or 2 * rope.frequencies.size <= cache.head_size, f"the rope is wider than {heads}")
        _require_shape(sinks, "the attention sinks' weight", q.width // cache.head_size)
        scale = cache.head_size**-0.5 if scale is None else scale
        return self._add(graph.Attention, q.width, q, k, v, cache, rope, scale, sinks)

    def experts(
        self,
        x: Rows,
        scores: Rows,
        used: int,
        gate: Linear,
        up: Linear,
        down: Linear,
        activation: Activation,
        *,
        scales: Floats | None = None,
    ) -> Rows:
        _require(0 < used <= scores.width <= MAX_EXPERTS, f"{used} of {scores.width} experts cannot be used")
        _require_shape(scales, "the experts' scale", scores.width)
        width = _check_linear(down, _check_gated(gate, up, x.width, scores.width), scores.width)
        return self._add(graph.Experts, width, x, scores, used, gate, up, down, activation, scales)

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
    ) -> Rows:
        fits = qkv.width == block.channels and alpha.width == beta.width == block.value_heads
        _require(fits, f"projections to {qkv.width}, {alpha.width} and {beta.width} columns do not fit {block}")
        _require_shape(convolution, "the convolution's weight", block.channels, block.taps)
        _require_shape(decay, "the decay's weight", block.value_heads)
        _require_shape(alpha_bias, "the time step's bias", block.value_heads)
        self._claim(block)
        width = block.value_heads * block.value_size
        return self._add(graph.DeltaNet, width, qkv, alpha, beta, block, convolution, decay, alpha_bias, eps)

    def _claim(self, state: KVCache | Recurrent) -> None:
        _require(state not in self._written, f"two layers write {state}")
        self._written.add(state)

    def _add(self, kind: Callable[..., Node], width: int, *fields: object) -> Rows:
        out = Rows(len(self._nodes), width)
        self._nodes.append(kind(out, *fields))
        return out
