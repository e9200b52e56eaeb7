"""What each node of `graph.py` computes."""

from collections.abc import Iterator, Sequence

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokend.kernels import graph
from tokend.kernels.backend import Lane, StateStore
from tokend.kernels.graph import Activation, Linear, Node, Rope, Rows
from tokend.kernels.weights import Weight


def dequantize(weight: Weight, blocks: NDArray[np.uint8]) -> Tensor:
    """`blocks` are some rows of the weight."""
    return torch.tensor(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(weight.type)))


class Matrices:
    """Dequantizes each matrix once, when it is first multiplied."""

    def __init__(self) -> None:
        self._known: dict[tuple[Weight, int | None], Tensor] = {}

    def apply(self, linear: Linear, x: Tensor, expert: int | None = None) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if (weight, expert) not in self._known:
            self._known[weight, expert] = dequantize(weight, weight.data if expert is None else weight.data[expert])
        product = x @ self._known[weight, expert].T
        return product if bias is None else product + torch.tensor(bias if expert is None else bias[expert])

    def clear(self) -> None:
        self._known.clear()


def cut(x: Tensor, size: int) -> Tensor:
    """[tokens, width] as [tokens, runs, size]."""
    return x.reshape(len(x), x.shape[1] // size, size)


def activate(x: Tensor, activation: Activation) -> Tensor:
    match activation:
        case Activation.SILU:
            return functional.silu(x)
        case Activation.GELU:
            return functional.gelu(x, approximate="tanh")
        case Activation.SIGMOID:
            return x.sigmoid()
        case Activation.TANH:
            return x.tanh()
    raise ValueError(f"{activation.name} needs a gate")


def gate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.CLAMPED_SWIGLU:
        gates = gates.clamp(max=7)
        return gates * (1.702 * gates).sigmoid() * (ups.clamp(-7, 7) + 1)
    return activate(gates, activation) * ups


def normalize(node: graph.Norm, x: Tensor) -> Tensor:
    x = cut(x, node.size)
    if node.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + node.eps).rsqrt()
    if node.gain is not None:
        x = x * torch.tensor(node.gain)
    if node.bias is not None:
        x = x + torch.tensor(node.bias)
    return x.flatten(1)


def rotate(x: Tensor, positions: Tensor, rope: Rope | None) -> Tensor:
    """x is [tokens, heads, head size]."""
    if rope is None:
        return x
    pairs = rope.frequencies.size
    angles = positions[:, None, None] * torch.tensor(rope.frequencies)
    cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    first = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


class Evaluation:
    """One batch on its way through the nodes. `values` holds a row for each token, lane after lane."""

    def __init__(self, matrices: Matrices, store: StateStore, lanes: Sequence[Lane], given: dict[Rows, Tensor]) -> None:
        self.values = given
        self._matrices = matrices
        self._store = store
        self._lanes = lanes

    def run(self, node: Node) -> None:
        self.values[node.out] = self._compute(node)

    def spans(self) -> Iterator[tuple[Lane, slice]]:
        """Each lane, and its rows."""
        first = 0
        for lane in self._lanes:
            yield lane, slice(first, first + len(lane.tokens))
            first += len(lane.tokens)

    def _compute(self, node: Node) -> Tensor:
        values = self.values
        match node:
            case graph.Embed():
                picks = [
                    position if node.by_position else token
                    for lane in self._lanes
                    for position, token in enumerate(lane.tokens, lane.start)
                ]
                return dequantize(node.table, node.table.data[picks])
            case graph.Norm():
                return normalize(node, values[node.x])
            case graph.Project():
                product = self._matrices.apply(node.linear, values[node.x])
                return product if node.residual is None else product + values[node.residual]
            case graph.Gated():
                return self._gated(node, values[node.x])
            case graph.Activate():
                return activate(values[node.x], node.activation)
            case graph.Add():
                return values[node.a] + values[node.b]
            case graph.Multiply():
                return values[node.a] * values[node.b]
            case graph.Scale():
                return values[node.x] * node.factor
            case graph.Columns():
                stop = node.start + node.out.width // node.groups
                return cut(values[node.x], node.x.width // node.groups)[..., node.start : stop].flatten(1)
            case graph.Experts():
                return self._experts(node)
            case graph.Attention():
                return torch.cat([self._attention(node, lane, rows) for lane, rows in self.spans()])
            case graph.DeltaNet():
                return torch.cat([self._delta_net(node, lane, rows) for lane, rows in self.spans()])
        raise TypeError(f"the reference backend does not define {type(node).__name__}")

    def _gated(self, node: graph.Gated | graph.Experts, x: Tensor, expert: int | None = None) -> Tensor:
        gates, ups = self._matrices.apply(node.gate, x, expert), self._matrices.apply(node.up, x, expert)
        return gate(gates, ups, node.activation)

    def _experts(self, node: graph.Experts) -> Tensor:
        x = self.values[node.x]
        scores, ranking = self.values[node.scores].sort(dim=-1, descending=True, stable=True)
        chosen, shares = ranking[:, : node.used], scores[:, : node.used].softmax(-1)
        if node.scales is not None:
            shares = shares * torch.tensor(node.scales)[chosen]
        out = torch.zeros(len(x), node.out.width)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            answer = self._matrices.apply(node.down, self._gated(node, x[rows], expert), expert)
            out[rows] += shares[rows, ranks, None] * answer
        return out

    def _attention(self, node: graph.Attention, lane: Lane, rows: slice) -> Tensor:
        cache, stop = node.cache, lane.start + len(lane.tokens)
        positions = torch.arange(lane.start, stop)

        def heads(x: Rows) -> Tensor:
            return cut(self.values[x][rows], cache.head_size)

        if node.k is not None and node.v is not None:
            k, v = rotate(heads(node.k), positions, node.rope), heads(node.v)
            self._store.write_kv(cache, lane.pages, lane.start, k.half().numpy(), v.half().numpy())

        q = rotate(heads(node.q), positions, node.rope)
        window = cache.window or stop
        first = max(0, lane.start - window + 1)
        keys, values = (
            torch.tensor(stored).float().repeat_interleave(q.shape[1] // cache.heads, dim=1)
            for stored in self._store.read_kv(cache, lane.pages, first, stop)
        )
        age = positions[:, None] - torch.arange(first, stop)
        scores = torch.einsum("qhd,khd->hqk", q, keys) * node.scale
        scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
        if node.sinks is not None:
            scores = torch.cat([scores, torch.tensor(node.sinks)[:, None, None].expand(-1, len(q), 1)], dim=-1)
        shares = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hqk,khd->qhd", shares, values).flatten(1)

    def _delta_net(self, node: graph.DeltaNet, lane: Lane, rows: slice) -> Tensor:
        block = node.block
        if lane.resume is None:
            history, matrices = torch.zeros(block.history_shape), torch.zeros(block.matrix_shape)
        else:
            history, matrices = map(torch.tensor, self._store.read_recurrent(block, lane.resume))

        inputs = torch.cat([history, self.values[node.qkv][rows]])
        mixed = functional.silu((inputs.unfold(0, block.taps, 1) * torch.tensor(node.convolution)).sum(-1))
        key_width = block.key_heads * block.key_size

        def unit_heads(start: int) -> Tensor:
            x = cut(mixed[:, start : start + key_width], block.key_size)
            x = x * (x.square().sum(-1, keepdim=True) + node.eps).rsqrt()
            return x.repeat(1, block.value_heads // block.key_heads, 1)

        q, k = unit_heads(0) * block.key_size**-0.5, unit_heads(key_width)
        v = cut(mixed[:, 2 * key_width :], block.value_size)
        step = functional.softplus(self.values[node.alpha][rows] + torch.tensor(node.alpha_bias))
        keep, rate = (torch.tensor(node.decay) * step).exp(), self.values[node.beta][rows].sigmoid()

        out, saves = torch.empty_like(v), dict(lane.saves)
        for t in range(len(lane.tokens)):
            matrices = matrices * keep[t, :, None, None]
            surprise = v[t] - (k[t, :, None] @ matrices)[:, 0]
            matrices = matrices + k[t, :, :, None] * (rate[t, :, None] * surprise)[:, None]
            out[t] = (q[t, :, None] @ matrices)[:, 0]
            if t in saves:
                self._store.write_recurrent(block, saves[t], inputs[t + 1 : t + block.taps].numpy(), matrices.numpy())
        return out.flatten(1)
