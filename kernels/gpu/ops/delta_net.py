"""The gated delta rule: a convolution of all tokens at once, then a scan of each lane, one token after another."""

import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Card, Launch, Value, operand
from tokend.kernels.gpu.ops.convolve import convolve
from tokend.kernels.gpu.ops.scan import launch_scan, scan_tile
from tokend.kernels.gpu.ops.values import launch_by_rows, read
from tokend.kernels.graph import Activation, DeltaNet


def delta_net(
    node: DeltaNet,
    inputs: list[Value],
    constants: list[Tensor | None],
    state: tuple[Tensor, Tensor],
    batch: Batch,
    card: Card,
) -> tuple[Value, list[Launch]]:
    """`inputs` and `constants` are the node's, in its order. `state` is the histories and the matrices, by slot."""
    block, rows = node.block, batch.shape.rows
    qkv, alpha, beta = inputs
    convolution, decay, alpha_bias = constants
    histories, matrices = state
    gates = Value.new(rows, 2 * block.value_heads)
    out = Value.new(rows, node.out.width)

    mixed, mix = convolve(qkv, convolution, None, Activation.SILU, histories, batch)
    open_gates = launch_by_rows(
        _gates,
        rows,
        1,
        block.value_heads,
        **operand("alpha", alpha),
        **operand("beta", beta),
        decay=decay,
        alpha_bias=alpha_bias,
        out=gates.view,
        VALUE_HEADS=block.value_heads,
    )

    scan = launch_scan(
        _scan,
        block,
        matrices,
        batch,
        card,
        mixed=mixed.view,
        gates=gates.view,
        out=out.view,
        eps=float(node.eps),
        GROUPED=node.grouped,
    )
    return out, [mix, open_gates, scan]


@triton.jit(do_not_specialize=["count"])
def _gates(
    alpha,
    beta,
    decay,
    alpha_bias,
    out,
    count,
    ALPHA_STRIDE: tl.constexpr,
    ALPHA_PARTS: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    BETA_PARTS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """For each row: how much of each head's state lasts, and then how much of its correction is taken."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, COLUMNS)[None, :]
    inside = head < VALUE_HEADS
    mask = (row < count) & inside
    time = read(alpha, ALPHA_STRIDE, ALPHA_PARTS, row, head, mask) + tl.load(alpha_bias + head, mask=inside, other=0.0)
    softplus = tl.where(time > 20.0, time, tl.log(1.0 + tl.exp(time)))
    out += row * (2 * VALUE_HEADS) + head
    tl.store(out, tl.exp(tl.load(decay + head, mask=inside, other=0.0) * softplus), mask=mask)
    tl.store(out + VALUE_HEADS, tl.sigmoid(read(beta, BETA_STRIDE, BETA_PARTS, row, head, mask)), mask=mask)


@triton.jit
def _scan(
    mixed,
    gates,
    matrices,
    lanes,
    live_lanes,
    resumes,
    saves,
    out,
    eps,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUPED: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    head, key, value, heads, keys, values = scan_tile(
        tl.program_id(1), tl.program_id(2), VALUE_HEADS, KEY_SIZE, VALUE_SIZE, HEADS, KEYS, VALUES
    )
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    key_head = head // (VALUE_HEADS // KEY_HEADS) if GROUPED else head % KEY_HEADS
    key_column, value_column = key_head * KEY_SIZE + key, head * VALUE_SIZE + value

    matrices += (head * KEY_SIZE + key) * VALUE_SIZE + value
    for lane in range(tl.program_id(0), tl.load(live_lanes), tl.num_programs(0)):
        first_row, rows = tl.load(lanes + 2 * lane), tl.load(lanes + 2 * lane + 1)
        resume = tl.load(resumes + first_row).to(tl.int64)
        state = tl.full((HEADS, KEYS, VALUES), 0.0, tl.float32)
        if resume >= 0:
            state = tl.load(matrices + resume * SLOT_STRIDE, mask=keys & values, other=0.0)
        for row in range(first_row, first_row + rows):
            inputs = mixed + tl.cast(row, tl.int64) * (2 * KEY_WIDTH + VALUE_WIDTH)
            q = tl.load(inputs + key_column, mask=keys, other=0.0)
            k = tl.load(inputs + KEY_WIDTH + key_column, mask=keys, other=0.0)
            v = tl.load(inputs + 2 * KEY_WIDTH + value_column, mask=values, other=0.0)
            lasting = tl.load(gates + row * (2 * VALUE_HEADS) + head, mask=heads, other=0.0)
            taken = tl.load(gates + row * (2 * VALUE_HEADS) + VALUE_HEADS + head, mask=heads, other=0.0)
            save = tl.load(saves + row).to(tl.int64)

            q *= tl.rsqrt((tl.sum(q * q, axis=1, keep_dims=True) + eps) * KEY_SIZE)
            k *= tl.rsqrt(tl.sum(k * k, axis=1, keep_dims=True) + eps)
            state *= lasting
            state += k * (taken * (v - tl.sum(k * state, axis=1, keep_dims=True)))
            y = tl.sum(q * state, axis=1, keep_dims=True)
            tl.store(out + tl.cast(row, tl.int64) * VALUE_WIDTH + value_column, y, mask=values)
            if save >= 0:
                tl.store(matrices + save * SLOT_STRIDE, state, mask=keys & values)
