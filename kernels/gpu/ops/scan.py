"""Mamba-2's scan, one token after another, and how any scan's matrices are shared out among programs."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Card, Launch, Value, launch, operand
from tokend.kernels.gpu.ops.values import TILE_ELEMENTS, read
from tokend.kernels.state import Recurrent

_PROGRAMS_PER_PROCESSOR = 16


def launch_scan(
    kernel: Any, block: Recurrent, matrices: Tensor, batch: Batch, card: Card, **arguments: object
) -> Launch:
    """A program holds a tile of [heads, keys, values] of one lane's matrices, with all the keys in it.

    If there are more lanes than the grid has room for, it goes on to another.
    """
    keys = triton.next_power_of_2(block.key_size)
    values = min(triton.next_power_of_2(block.value_size), TILE_ELEMENTS // keys)
    heads = min(triton.next_power_of_2(block.value_heads), TILE_ELEMENTS // (keys * values))
    across, down = triton.cdiv(block.value_heads, heads), triton.cdiv(block.value_size, values)
    lanes = min(batch.shape.rows, triton.cdiv(_PROGRAMS_PER_PROCESSOR * card.processors, across * down))
    return launch(
        kernel,
        (lanes, across, down),
        **arguments,
        matrices=matrices,
        lanes=batch["lanes"],
        live_lanes=batch["live lanes"],
        resumes=batch["resumes"],
        saves=batch["saves"],
        SLOT_STRIDE=matrices.stride(0),
        KEY_HEADS=block.key_heads,
        VALUE_HEADS=block.value_heads,
        KEY_SIZE=block.key_size,
        VALUE_SIZE=block.value_size,
        HEADS=heads,
        KEYS=keys,
        VALUES=values,
    )


def selective_scan(
    block: Recurrent,
    xbc: Value,
    steps: Value,
    constants: Sequence[Tensor | None],
    matrices: Tensor,
    batch: Batch,
    card: Card,
) -> tuple[Value, Launch]:
    """`constants` are the node's, in its order."""
    decay, step_bias, skip = constants
    out = Value.new(xbc.rows, block.value_heads * block.value_size)
    inputs = operand("xbc", xbc) | operand("steps", steps)
    return out, launch_scan(
        _selective_scan,
        block,
        matrices,
        batch,
        card,
        **inputs,
        decay=decay,
        step_bias=step_bias,
        skip=skip,
        out=out.view,
    )


@triton.jit
def scan_tile(
    head_block,
    value_block,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """The indexes of a program's heads, keys and values, and then which of each exist."""
    head = head_block * HEADS + tl.arange(0, HEADS)[:, None, None]
    key = tl.arange(0, KEYS)[None, :, None]
    value = value_block * VALUES + tl.arange(0, VALUES)[None, None, :]
    heads = head < VALUE_HEADS
    keys, values = heads & (key < KEY_SIZE), heads & (value < VALUE_SIZE)
    return head, key, value, heads, keys, values


@triton.jit
def _softplus(x):
    """A small result keeps its precision, which 1 + e^x would round away."""
    power = tl.exp(x)
    series = power * (1.0 - power * (0.5 - power / 3.0))
    return tl.where(x > 20.0, x, tl.where(x < -5.0, series, tl.log(1.0 + power)))


@triton.jit
def _selective_scan(
    xbc,
    steps,
    decay,
    step_bias,
    skip,
    matrices,
    lanes,
    live_lanes,
    resumes,
    saves,
    out,
    XBC_STRIDE: tl.constexpr,
    XBC_PARTS: tl.constexpr,
    STEPS_STRIDE: tl.constexpr,
    STEPS_PARTS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    head, key, value, heads, keys, values = scan_tile(
        tl.program_id(1), tl.program_id(2), VALUE_HEADS, KEY_SIZE, VALUE_SIZE, HEADS, KEYS, VALUES
    )
    INNER: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    b_column, x_column = INNER + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key, head * VALUE_SIZE + value
    rate = tl.load(decay + head, mask=heads, other=0.0)
    bias = tl.load(step_bias + head, mask=heads, other=0.0)
    skipped = tl.load(skip + head, mask=heads, other=0.0)

    matrices += (head * KEY_SIZE + key) * VALUE_SIZE + value
    for lane in range(tl.program_id(0), tl.load(live_lanes), tl.num_programs(0)):
        first_row, rows = tl.load(lanes + 2 * lane), tl.load(lanes + 2 * lane + 1)
        resume = tl.load(resumes + first_row).to(tl.int64)
        state = tl.load(matrices + resume * SLOT_STRIDE, mask=keys & values & (resume >= 0), other=0.0)
        for index in range(rows):
            row = (first_row + index).to(tl.int64)
            x = read(xbc, XBC_STRIDE, XBC_PARTS, row, x_column, values)
            b = read(xbc, XBC_STRIDE, XBC_PARTS, row, b_column, keys)
            c = read(xbc, XBC_STRIDE, XBC_PARTS, row, b_column + KEY_HEADS * KEY_SIZE, keys)
            step = _softplus(read(steps, STEPS_STRIDE, STEPS_PARTS, row, head, heads) + bias)
            state = state * tl.exp(rate * step) + b * (step * x)
            tl.store(out + row * INNER + x_column, tl.sum(c * state, axis=1, keep_dims=True) + skipped * x, mask=values)
            save = tl.load(saves + row).to(tl.int64)
            if save >= 0:
                tl.store(matrices + save * SLOT_STRIDE, state, mask=keys & values)
