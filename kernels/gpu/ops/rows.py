"""Norms, and operations on each element alone."""

import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.launch import Launch, Value, operand
from tokend.kernels.gpu.ops.values import TILE_ELEMENTS, Result, launch_by_rows, read, write
from tokend.kernels.graph import Activation, Norm


def norm(node: Norm, x: Value, gain: Tensor | None, bias: Tensor | None, result: Result) -> Launch:
    return launch_by_rows(
        _norm,
        x.rows,
        x.width // node.size,
        node.size,
        **operand("x", x),
        gain=gain,
        bias=bias,
        eps=float(node.eps),
        **result.arguments(),
        SIZE=node.size,
        CENTERED=node.centered,
    )


def pointwise(
    x: Value,
    result: Result,
    *,
    activation: Activation | None = None,
    times: Value | None = None,
    plus: Value | None = None,
    factor: float = 1.0,
    start: int = 0,
    groups: int = 1,
) -> Launch:
    """activation(x) * times * factor + plus. `start` and `groups` choose columns of x, as a Columns node does."""
    columns = result.width if result.halves else min(result.width, TILE_ELEMENTS)
    return launch_by_rows(
        _pointwise,
        x.rows,
        1,
        columns,
        triton.cdiv(result.width, columns),
        **operand("x", x.columns(start, x.width - start)),
        **operand("times", times),
        **operand("plus", plus),
        factor=float(factor),
        **result.arguments(),
        ACTIVATION="" if activation is None else activation.name,
        BROADCAST=times is not None and times.width == 1,
        TAKEN=result.width // groups,
        SKIPPED=(x.width - result.width) // groups if groups > 1 else 0,
    )


@triton.jit(do_not_specialize=["count"])
def _norm(
    x,
    gain,
    bias,
    eps,
    out,
    halves,
    scales,
    count,
    X_STRIDE: tl.constexpr,
    X_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    head = tl.arange(0, HEADS)[None, :, None]
    element = tl.arange(0, COLUMNS)[None, None, :]
    live, inside = row < count, (head < WIDTH // SIZE) & (element < SIZE)
    y = read(x, X_STRIDE, X_PARTS, row, head * SIZE + element, live & inside)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y, axis=2, keep_dims=True) / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, axis=2, keep_dims=True) / SIZE + eps)
    if gain is not None:
        y *= tl.load(gain + element, mask=element < SIZE, other=0.0)
    if bias is not None:
        y += tl.load(bias + element, mask=element < SIZE, other=0.0)
    write(y, out, halves, scales, WIDTH, row, head * SIZE + element, live, inside)


@triton.jit(do_not_specialize=["count"])
def _pointwise(
    x,
    times,
    plus,
    factor,
    out,
    halves,
    scales,
    count,
    X_STRIDE: tl.constexpr,
    X_PARTS: tl.constexpr,
    TIMES_STRIDE: tl.constexpr,
    TIMES_PARTS: tl.constexpr,
    PLUS_STRIDE: tl.constexpr,
    PLUS_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BROADCAST: tl.constexpr,
    TAKEN: tl.constexpr,
    SKIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    live, inside = row < count, column < WIDTH
    y = read(x, X_STRIDE, X_PARTS, row, column + column // TAKEN * SKIPPED if SKIPPED else column, live & inside)
    if ACTIVATION == "SILU":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "GELU":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # 2 sqrt(2 / pi)
    elif ACTIVATION == "SIGMOID":
        y = tl.sigmoid(y)
    elif ACTIVATION == "TANH":
        y = 2.0 * tl.sigmoid(2.0 * y) - 1.0
    elif ACTIVATION == "RELU_SQUARED":
        y = tl.where(y < 0.0, 0.0, y * y)
    elif ACTIVATION == "CLAMPED_SWIGLU":
        y = tl.where(y > 7.0, 7.0, y)  # unlike tl.minimum, this keeps a NaN
        y *= tl.sigmoid(1.702 * y)
    if times is not None:
        if BROADCAST:
            other = read(times, TIMES_STRIDE, TIMES_PARTS, row, 0, live)
        else:
            other = read(times, TIMES_STRIDE, TIMES_PARTS, row, column, live & inside)
        if ACTIVATION == "CLAMPED_SWIGLU":
            other = tl.where(other > 7.0, 7.0, tl.where(other < -7.0, -7.0, other)) + 1.0
        y *= other
    y *= factor
    if plus is not None:
        y += read(plus, PLUS_STRIDE, PLUS_PARTS, row, column, live & inside)
    write(y, out, halves, scales, WIDTH, row, column, live, inside)
