"""What each node of `graph.py` computes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokend.kernels import graph
from tokend.kernels.backend import Lane, StateStore
from tokend.kernels.graph import Activation, Linear, Node, Rope, Routing, Rows
from tokend.kernels.lanes import later_rows, row_positions
from tokend.kernels.state import Recurrent
from tokend.kernels.weights import Floats, Weight


class Matrices:
    """Dequantizes each matrix once, when it is first multiplied."""

    def __init__(self) -> None:
        self._known: dict[tuple[Weight, int | None], Tensor] = {}

    def apply(self, linear: Linear, x: Tensor, expert: int | None = None) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if (weight, expert) not in self._known:
            self._known[weight, expert] = torch.tensor(weight.floats(expert))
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
        case Activation.GELU_ERF:
            return functional.gelu(x)
        case Activation.SIGMOID:
            return x.sigmoid()
        case Activation.TANH:
            return x.tanh()
        case Activation.RELU_SQUARED:
            return x.relu().square()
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
        x = x * torch.tensor(node.gain).reshape(-1, node.size)
    if node.bias is not None:
        x = x + torch.tensor(node.bias)
    return x.flatten(1)


def rotate(x: Tensor, positions: Tensor, rope: Rope | None) -> Tensor:
    """x is [tokens, heads, head size], and `positions` is [tokens, axes]."""
    if rope is None:
        return x
    pairs = rope.frequencies.size
    axes = [0] * pairs if rope.axes is None else rope.axes.tolist()
    angles = positions[:, None, axes] * torch.tensor(rope.frequencies)
    cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    first = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def route(scores: Tensor, used: int, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, both [tokens, used]."""

    def best(x: Tensor, count: int) -> Tensor:
        return x.argsort(dim=-1, descending=True, stable=True)[:, :count]

    weights = scores.sigmoid() if routing.sigmoid else scores.softmax(-1)
    merits = scores if routing.ranks_by_score else weights
    if routing.bias is not None:
        merits = merits + torch.tensor(routing.bias)
    if routing.groups_used < routing.groups:
        grouped = cut(merits, scores.shape[1] // routing.groups)
        open_groups = best(grouped.topk(routing.group_top).values.sum(-1), routing.groups_used)
        barriers = torch.full(grouped.shape[:2], -torch.inf).scatter(1, open_groups, 0.0)
        merits = (grouped + barriers[..., None]).flatten(1)
    chosen = best(merits, used)
    shares = weights.gather(1, chosen)
    if routing.normalized and routing.sigmoid:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    elif routing.normalized:
        shares = scores.gather(1, chosen).softmax(-1)
    return chosen, shares * routing.scale


def convolve(inputs: Tensor, weights: Floats) -> Tensor:
    """`inputs` begins with the history, which has a row fewer than there are taps."""
    return (inputs.unfold(0, weights.shape[1], 1) * torch.tensor(weights)).sum(-1)


class Evaluation:
    """One batch on its way through the nodes. `values` holds a row for each token, lane after lane."""

    def __init__(self, matrices: Matrices, store: StateStore, lanes: Sequence[Lane], given: dict[Rows, Tensor]) -> None:
        self.values = given
        self._matrices = matrices
        self._store = store
        self._lanes = lanes

    def run(self, node: Node) -> None:
        self.values[node.out] = self._compute(node)

    def lane_rows(self) -> Iterator[tuple[Lane, slice]]:
        """Each lane, and its rows."""
        first = 0
        for lane in self._lanes:
            yield lane, slice(first, first + len(lane.tokens))
            first += len(lane.tokens)

    def _compute(self, node: Node) -> Tensor:
        values = self.values
        match node:
            case graph.Embed():
                tokens = [token for lane in self._lanes for token in lane.tokens]
                picks = self._positions(node.axis).tolist() if node.by_position else tokens
                return torch.tensor(node.table.floats(rows=picks))
            case graph.Given():
                return torch.cat([self._given(node, lane, rows) for lane, rows in self.lane_rows()])
            case graph.Norm():
                return normalize(node, values[node.x])
            case graph.Project():
                product = self._matrices.apply(node.linear, values[node.x])
                return product if node.residual is None else product + values[node.residual]
            case graph.ProjectHeads():
                heads = cut(values[node.x], node.linear.weight.columns).unbind(1)
                return torch.cat([self._matrices.apply(node.linear, x, head) for head, x in enumerate(heads)], dim=1)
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
            case graph.Clamp():
                return values[node.x].clamp(node.low, node.high)
            case graph.ScaleByPosition():
                return values[node.x] * (1 + node.growth * (self._positions(0)[:, None] // node.period).log1p())
            case graph.Concat():
                a = values[node.a].repeat(1, node.groups if node.shared else 1)
                return torch.cat([cut(x, x.shape[1] // node.groups) for x in (a, values[node.b])], dim=-1).flatten(1)
            case graph.Columns():
                stop = node.start + node.out.width // node.groups
                return cut(values[node.x], node.x.width // node.groups)[..., node.start : stop].flatten(1)
            case graph.Experts():
                return self._experts(node)
            case graph.Attention():
                return torch.cat([self._attention(node, lane, rows) for lane, rows in self.lane_rows()])
            case graph.Convolve():
                return torch.cat([self._convolve(node, lane, rows) for lane, rows in self.lane_rows()])
            case graph.SelectiveScan():
                return torch.cat([self._selective_scan(node, lane, rows) for lane, rows in self.lane_rows()])
            case graph.DeltaNet():
                return torch.cat([self._delta_net(node, lane, rows) for lane, rows in self.lane_rows()])
        raise TypeError(f"the reference backend does not define {type(node).__name__}")

    def _positions(self, axis: int) -> Tensor:
        return torch.cat([torch.tensor(row_positions(lane)[:, axis]) for lane in self._lanes])

    def _given(self, node: graph.Given, lane: Lane, rows: slice) -> Tensor:
        width = node.out.width
        out = self.values[node.otherwise][rows].clone() if node.otherwise else torch.zeros(len(lane.tokens), width)
        for index, brought in lane.embeddings:
            out[index : index + len(brought)] = torch.tensor(brought[:, node.start : node.start + width])
        return out

    def _gated(self, node: graph.Gated | graph.Experts, x: Tensor, expert: int | None = None) -> Tensor:
        ups = self._matrices.apply(node.up, x, expert)
        if node.gate is None:
            return activate(ups, node.activation)
        return gate(self._matrices.apply(node.gate, x, expert), ups, node.activation)

    def _experts(self, node: graph.Experts) -> Tensor:
        x = self.values[node.x]
        chosen, shares = route(self.values[node.scores], node.used, node.routing)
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
        positions = torch.tensor(row_positions(lane))

        def heads(x: Rows) -> Tensor:
            return cut(self.values[x][rows], cache.head_size)

        if node.k is not None:
            k = rotate(heads(node.k), positions, node.rope)
            v = k[..., :0] if node.v is None else cut(self.values[node.v][rows], cache.value_size)
            self._store.write_kv(cache, lane.pages, lane.start, k.half().numpy(), v.half().numpy())

        q = rotate(heads(node.q), positions, node.rope)
        window = cache.window or stop
        first = max(0, lane.start - window + 1)
        keys, values = (
            torch.tensor(stored).float().repeat_interleave(q.shape[1] // cache.heads, dim=1)
            for stored in self._store.read_kv(cache, lane.pages, first, stop)
        )
        if cache.latent:
            values = keys[..., -cache.value_size :]
        age = torch.arange(lane.start, stop)[:, None] - torch.arange(first, stop)
        ahead = torch.tensor(later_rows(lane)).clamp(max=node.lookahead)[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, keys) * node.scale
        scores = scores.masked_fill((age < -ahead) | (age >= window), -torch.inf)
        if node.sinks is not None:
            scores = torch.cat([scores, torch.tensor(node.sinks)[:, None, None].expand(-1, len(q), 1)], dim=-1)
        shares = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hqk,khd->qhd", shares, values).flatten(1)

    def _resume(self, block: Recurrent, lane: Lane) -> tuple[Tensor, Tensor]:
        if lane.resume is None:
            return torch.zeros(block.history_shape), torch.zeros(block.matrix_shape)
        history, matrices = self._store.read_recurrent(block, lane.resume)
        return torch.tensor(history), torch.tensor(matrices)

    def _convolve(self, node: graph.Convolve, lane: Lane, rows: slice) -> Tensor:
        history, no_matrices = self._resume(node.block, lane)
        inputs = torch.cat([history, self.values[node.x][rows]])
        for t, slot in lane.saves:
            recent = inputs[t + 1 : t + node.block.taps]
            self._store.write_recurrent(node.block, slot, recent.numpy(), no_matrices.numpy())
        out = convolve(inputs, node.convolution)
        if node.bias is not None:
            out = out + torch.tensor(node.bias)
        return out if node.activation is None else activate(out, node.activation)

    def _selective_scan(self, node: graph.SelectiveScan, lane: Lane, rows: slice) -> Tensor:
        block, xbc, inner = node.block, self.values[node.xbc][rows], node.out.width
        no_history, matrices = self._resume(block, lane)
        x = cut(xbc[:, :inner], block.value_size)
        b, c = cut(xbc[:, inner:], block.key_size).repeat_interleave(x.shape[1] // block.key_heads, 1).chunk(2, 1)
        step = functional.softplus(self.values[node.steps][rows] + torch.tensor(node.step_bias))
        keep, written = (torch.tensor(node.decay) * step).exp(), step[..., None] * x

        out, saves = x * torch.tensor(node.skip)[:, None], dict(lane.saves)
        for t in range(len(lane.tokens)):
            matrices = matrices * keep[t, :, None, None] + b[t, :, :, None] * written[t, :, None]
            out[t] += (c[t, :, None] @ matrices)[:, 0]
            if t in saves:
                self._store.write_recurrent(block, saves[t], no_history.numpy(), matrices.numpy())
        return out.flatten(1)

    def _delta_net(self, node: graph.DeltaNet, lane: Lane, rows: slice) -> Tensor:
        block = node.block
        history, matrices = self._resume(block, lane)
        inputs = torch.cat([history, self.values[node.qkv][rows]])
        mixed = functional.silu(convolve(inputs, node.convolution))
        key_width = block.key_heads * block.key_size

        def unit_heads(start: int) -> Tensor:
            x = cut(mixed[:, start : start + key_width], block.key_size)
            x = x * (x.square().sum(-1, keepdim=True) + node.eps).rsqrt()
            copies = block.value_heads // block.key_heads
            return x.repeat_interleave(copies, 1) if node.grouped else x.repeat(1, copies, 1)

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
