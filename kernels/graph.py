"""A model as data: the nodes that `Ops` records and that backends run. Each node's docstring is its contract.

Every value is float32, with one row per token of the batch, and is written once.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from tokend.kernels.state import KVCache, Recurrent, StateLayout
from tokend.kernels.weights import Floats, Weight

AXES = 3  # of a row's position. They are equal for text, and an image's rows have a time, a height and a width
WHOLE_SPAN = 1 << 30  # as a lookahead


class Rows(Struct, frozen=True):
    id: int
    width: int


class Linear(Struct, frozen=True, eq=False):
    """x @ weight.T + bias. A stack of experts has a bias of [experts, rows]."""

    weight: Weight
    bias: Floats | None = None


class Rope(Struct, frozen=True, eq=False):
    """Turns pair i of each head by position * frequencies[i], and scales it by `magnitude`.

    With n frequencies, pair i is elements (2i, 2i + 1) if `interleaved`, else (i, n + i). The rest pass unchanged.
    Pair i takes its position from axis `axes[i]`, or from axis 0.
    """

    frequencies: Floats
    interleaved: bool
    magnitude: float = 1.0
    axes: NDArray[np.integer] | None = None


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # the tanh approximation
    SIGMOID = 2
    TANH = 3
    # For gated nodes alone: g * sigmoid(1.702 g) * (u + 1), with g = min(gate, 7) and u = clamp(up, -7, 7).
    CLAMPED_SWIGLU = 4
    RELU_SQUARED = 5
    GELU_ERF = 6  # x times the normal distribution function


class Routing(Struct, frozen=True, eq=False):
    """How a token's scores choose its experts, and give each a share.

    An expert's weight is the sigmoid of its score, or else the softmax of all the scores. The experts with the highest
    weight + bias are chosen. With `groups`, they come only from the `groups_used` best runs of consecutive experts,
    where a run counts for the sum of its `group_top` highest. Ties go to the lowest group and the lowest expert.
    A chosen expert's share is its weight, over the sum of the chosen weights if `normalized`, times `scale`.
    """

    sigmoid: bool = False
    bias: Floats | None = None  # [experts]
    groups: int = 1
    groups_used: int = 1
    group_top: int = 2  # 1 or 2
    normalized: bool = True
    scale: float = 1.0

    @property
    def ranks_by_score(self) -> bool:
        """Whether the highest scores win, so that no rounding of a weight need come into the choice."""
        return self.bias is None and self.groups_used == self.groups


class Node(Struct, frozen=True, eq=False):
    out: Rows

    def inputs(self) -> list[Rows]:
        return [field for field in astuple(self)[1:] if type(field) is Rows]

    def weights(self) -> list[Weight]:
        fields = [field.weight if isinstance(field, Linear) else field for field in astuple(self)]
        return [field for field in fields if isinstance(field, Weight)]


class Embed(Node, frozen=True):
    """The table's row for each token, or for each position on `axis`."""

    table: Weight
    by_position: bool
    axis: int = 0


class Given(Node, frozen=True):
    """out.width columns, from `start`, of the embedding that a row brings. Any other row is `otherwise`'s, or zeros."""

    start: int
    otherwise: Rows | None


class Norm(Node, frozen=True):
    """Each run of `size` columns, less its mean if `centered`, over sqrt(mean square + eps), * gain + bias."""

    x: Rows
    size: int
    eps: float
    gain: Floats | None  # [size], or as wide as x if each run has its own
    bias: Floats | None
    centered: bool


class Project(Node, frozen=True):
    """linear(x) + residual."""

    x: Rows
    linear: Linear
    residual: Rows | None


class ProjectHeads(Node, frozen=True):
    """x is cut into a run of columns for each matrix of a stack. Each goes through its own, and the results join."""

    x: Rows
    linear: Linear


class Gated(Node, frozen=True):
    """activation(gate(x)) * up(x)."""

    x: Rows
    gate: Linear
    up: Linear
    activation: Activation


class Activate(Node, frozen=True):
    x: Rows
    activation: Activation


class Add(Node, frozen=True):
    a: Rows
    b: Rows


class Multiply(Node, frozen=True):
    """a * b, where b is as wide as a, or one column."""

    a: Rows
    b: Rows


class Scale(Node, frozen=True):
    x: Rows
    factor: float


class Clamp(Node, frozen=True):
    x: Rows
    low: float
    high: float


class ScaleByPosition(Node, frozen=True):
    """x * (1 + growth * ln(1 + position // period)), by axis 0."""

    x: Rows
    growth: float
    period: int


class Columns(Node, frozen=True):
    """With x cut into `groups` equal runs of columns: out.width / groups columns of each, from `start`."""

    x: Rows
    start: int
    groups: int


class Concat(Node, frozen=True):
    """With a and b each cut into `groups` equal runs of columns: a's first, b's first, a's second, and so on.

    If a is `shared` it is not cut, and all of it comes before each run of b.
    """

    a: Rows
    b: Rows
    groups: int
    shared: bool


class Attention(Node, frozen=True):
    """Rope on q and k; k and v rounded to float16 and stored; then causal softmax(scale * q . k) over the cache.

    Query head h reads cache head h // (query heads / cache heads). Without k and v it reads a cache that an
    earlier layer wrote. A latent cache takes no v. A sink is one more score in its head's softmax, not scaled, with
    a value of zero. A row in a lane's span also sees up to `lookahead` later rows of that span.

    No step is set aside between storing and attending, so layers and steps can take turns with one cache.
    """

    q: Rows
    k: Rows | None
    v: Rows | None
    cache: KVCache
    rope: Rope | None
    scale: float
    sinks: Floats | None  # [query heads]
    lookahead: int = 0


class Experts(Node, frozen=True):
    """The sum of share * down(activation(gate(x)) * up(x)) over the `used` experts that `routing` chooses.

    Without a gate, an expert is down(activation(up(x))). Each share is multiplied by its expert's scale.
    """

    x: Rows
    scores: Rows
    used: int
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation
    scales: Floats | None  # [experts]
    routing: Routing


class Convolve(Node, frozen=True):
    """activation(each column's causal convolution + bias). The inputs before position 0 are zeros."""

    x: Rows
    block: Recurrent
    convolution: Floats  # [columns, taps]; the last tap meets the current token
    bias: Floats | None
    activation: Activation | None


class SelectiveScan(Node, frozen=True):
    """Mamba-2's scan, one token after another.

    x, B, C = split(xbc). The block's value heads are x's, and its key heads are the groups of B and C. Head h uses
    group h // (heads / groups), and its matrix S moves so:

        dt = softplus(steps[h] + step_bias[h])
        S = exp(decay[h] * dt) * S + outer(B, dt * x)
        out = C @ S + skip[h] * x
    """

    xbc: Rows
    steps: Rows
    block: Recurrent
    decay: Floats  # [heads], negative
    step_bias: Floats
    skip: Floats


class DeltaNet(Node, frozen=True):
    """The gated delta rule, one token after another.

    q, k, v = split(silu(causal convolution of qkv)); each head of q and k is divided by sqrt(its sum of squares
    + eps), and q by sqrt(key_size) too. Value head h uses key head h % key_heads, or if `grouped`, key head
    h // (value_heads / key_heads). Its matrix S moves so:

        S *= exp(decay[h] * softplus(alpha[h] + alpha_bias[h]))
        S += outer(k, sigmoid(beta[h]) * (v - k @ S))
        out = q @ S
    """

    qkv: Rows
    alpha: Rows
    beta: Rows
    block: Recurrent
    convolution: Floats  # [channels, taps]; the last tap meets the current token
    decay: Floats  # [value heads], negative
    alpha_bias: Floats
    eps: float
    grouped: bool


Recurrence = Convolve | SelectiveScan | DeltaNet  # the nodes that keep a recurrent block


class Stage(Struct, frozen=True, eq=False):
    """Nodes in running order. `takes` are values made by earlier stages, and `gives` are needed by later ones."""

    nodes: tuple[Node, ...]
    takes: tuple[Rows, ...]
    gives: tuple[Rows, ...]
    state: StateLayout  # what these nodes keep


class Graph(Struct, frozen=True, eq=False, dict=True):
    embed: tuple[Node, ...]
    layers: tuple[tuple[Node, ...], ...]
    hidden: Rows  # the last layer's result, and all that the head reads
    head: tuple[Node, ...]  # empty in an encoder, which ends in `hidden`
    logits: Rows
    state: StateLayout
    vocab: int
    borrowed: tuple[KVCache, ...] = ()  # caches that it reads and another graph writes. If so, it has no state itself

    def nodes(self) -> Iterator[Node]:
        for part in (self.embed, *self.layers, self.head):
            yield from part

    @cached_property
    def weights(self) -> frozenset[Weight]:
        return frozenset(weight for node in self.nodes() for weight in node.weights())

    @property
    def embedding_width(self) -> int:
        """Of the embeddings that rows may bring; 0 if the graph reads none."""
        return max((node.start + node.out.width for node in self.nodes() if isinstance(node, Given)), default=0)

    def stage(self, layers: range) -> Stage:
        """Some consecutive layers; the first layer brings the embedding with it."""
        parts = [self.embed + self.layers[0], *self.layers[1:]]

        def crossing(cut: int) -> tuple[Rows, ...]:
            read = {rows for part in parts[cut:] for node in part for rows in node.inputs()} | {self.hidden}
            return tuple(node.out for part in parts[:cut] for node in part if node.out in read)

        nodes = tuple(node for index in layers for node in parts[index])
        caches = {node.cache: None for node in nodes if isinstance(node, Attention) and node.k is not None}
        blocks = tuple(node.block for node in nodes if isinstance(node, Recurrence))
        return Stage(nodes, crossing(layers.start), crossing(layers.stop), StateLayout(tuple(caches), blocks))
