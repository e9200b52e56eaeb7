"""Norms, and operations on each element alone."""

import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Launch, Value, View, operand
from tokend.kernels.gpu.ops.values import TILE_ELEMENTS, Halves, Result, launch_by_rows, part_columns, read, write
from tokend.kernels.graph import Activation, Concat, Given, Norm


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
        GAIN_BY_HEAD=gain is not None and len(gain) > node.size,
    )


def start_norm(x: Value, gain: Tensor | None, halves: Halves) -> Launch:
    """All of an RMS norm that needs no sum over the whole row. The products that read `halves` do the rest."""
    arguments = {**operand("x", x), "gain": gain, "squares": halves.squares}
    return _launch_by_columns(_start_norm, x.rows, Result(halves=halves), **arguments)


def pointwise(
    x: Value,
    result: Result,
    *,
    activation: Activation | None = None,
    times: Value | None = None,
    plus: Value | None = None,
    factor: float = 1.0,
    bounds: tuple[float, float] | None = None,
    start: int = 0,
    groups: int = 1,
) -> Launch:
    """activation(x) * times * factor + plus, kept within `bounds`. `start` and `groups` are as a Columns node's."""
    low, high = map(float, bounds) if bounds else (None, None)
    return _launch_by_columns(
        _pointwise,
        x.rows,
        result,
        **operand("x", x.columns(start, x.width - start)),
        **operand("times", times),
        **operand("plus", plus),
        factor=float(factor),
        low=low,
        high=high,
        ACTIVATION="" if activation is None else activation.name,
        BROADCAST=times is not None and times.width == 1,
        TAKEN=result.width // groups,
        SKIPPED=(x.width - result.width) // groups if groups > 1 else 0,
    )


def given(node: Given, otherwise: Value | None, batch: Batch, result: Result) -> Launch:
    return _launch_by_columns(
        _given,
        batch.shape.rows,
        result,
        embeddings=batch.embeddings,
        brought=batch["brought"],
        **operand("otherwise", otherwise),
        START=node.start,
        EMBEDDING_WIDTH=batch.embedding_width,
    )


def _launch_by_columns(kernel: object, rows: int, result: Result, **arguments: object) -> Launch:
    """Programs divide the columns. Those that make halves take one part each, which has its own scale."""
    columns = min(part_columns(result.width), result.width if result.halves else min(result.width, TILE_ELEMENTS))
    blocks = triton.cdiv(result.width, columns)
    return launch_by_rows(kernel, rows, 1, columns, blocks, **arguments, **result.arguments(), BLOCK=columns)


def position_factors(positions: View, rows: int, growth: float, period: int) -> tuple[Value, Launch]:
    """One column, by which a ScaleByPosition node multiplies."""
    out = Value.new(rows, 1)
    arguments = {"positions": positions, "out": out.view, "growth": float(growth), "PERIOD": period}
    return out, launch_by_rows(_position_factors, rows, 1, 1, **arguments)


def concat(node: Concat, a: Value, b: Value) -> tuple[Value, Launch]:
    out, columns = Value.new(a.rows, node.out.width), min(node.out.width, TILE_ELEMENTS)
    return out, launch_by_rows(
        _concat,
        a.rows,
        1,
        columns,
        triton.cdiv(out.width, columns),
        **operand("a", a),
        **operand("b", b),
        out=out.view,
        WIDTH=out.width,
        FROM_A=(out.width - b.width) // node.groups,
        FROM_B=b.width // node.groups,
        SHARED=node.shared,
    )


@triton.jit
def _block_columns(block, WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    """And which of them exist."""
    offset = tl.arange(0, COLUMNS)[None, None, :]
    return block * BLOCK + offset, (offset < BLOCK) & (block * BLOCK + offset < WIDTH)


@triton.jit
def activate(y, ACTIVATION: tl.constexpr):
    if ACTIVATION == "SILU":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "GELU":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # 2 sqrt(2 / pi)
    elif ACTIVATION == "GELU_ERF":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "SIGMOID":
        y = tl.sigmoid(y)
    elif ACTIVATION == "TANH":
        y = 2.0 * tl.sigmoid(2.0 * y) - 1.0
    elif ACTIVATION == "RELU_SQUARED":
        y = tl.where(y < 0.0, 0.0, y * y)
    elif ACTIVATION == "CLAMPED_SWIGLU":
        y = tl.where(y > 7.0, 7.0, y)  # unlike tl.minimum, this keeps a NaN
        y *= tl.sigmoid(1.702 * y)
    return y


@triton.jit(do_not_specialize=["count"])
def _position_factors(
    positions, out, growth, count, PERIOD: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    periods = tl.load(positions + row, mask=row < count, other=0) // PERIOD
    tl.store(out + row, 1.0 + growth * tl.log(1.0 + periods.to(tl.float32)), mask=row < count)


@triton.jit(do_not_specialize=["count"])
def _given(
    embeddings,
    brought,
    otherwise,
    out,
    halves,
    scales,
    count,
    OTHERWISE_STRIDE: tl.constexpr,
    OTHERWISE_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    EMBEDDING_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    column, inside = _block_columns(tl.program_id(1), WIDTH, BLOCK, COLUMNS)
    live = row < count
    y = tl.zeros((ROWS, 1, COLUMNS), tl.float32)
    if otherwise is not None:
        y = read(otherwise, OTHERWISE_STRIDE, OTHERWISE_PARTS, row, column, live & inside)
    own = tl.load(brought + row, mask=live, other=0) != 0
    y = tl.where(own, read(embeddings, EMBEDDING_WIDTH, 1, row, START + column, own & inside), y)
    write(y, out, halves, scales, WIDTH, row, column, tl.program_id(1), live, inside)


@triton.jit(do_not_specialize=["count"])
def _concat(
    a,
    b,
    out,
    count,
    A_STRIDE: tl.constexpr,
    A_PARTS: tl.constexpr,
    B_STRIDE: tl.constexpr,
    B_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    FROM_A: tl.constexpr,
    FROM_B: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    group, element = column // (FROM_A + FROM_B), column % (FROM_A + FROM_B)
    first = read(a, A_STRIDE, A_PARTS, row, element if SHARED else group * FROM_A + element, mask & (element < FROM_A))
    second = read(b, B_STRIDE, B_PARTS, row, group * FROM_B + element - FROM_A, mask & (element >= FROM_A))
    tl.store(out + row.to(tl.int64) * WIDTH + column, tl.where(element < FROM_A, first, second), mask=mask)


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
    GAIN_BY_HEAD: tl.constexpr,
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
    if GAIN_BY_HEAD:
        y *= tl.load(gain + head * SIZE + element, mask=inside, other=0.0)
    elif gain is not None:
        y *= tl.load(gain + element, mask=element < SIZE, other=0.0)
    if bias is not None:
        y += tl.load(bias + element, mask=element < SIZE, other=0.0)
    write(y, out, halves, scales, WIDTH, row, head * SIZE + element, 0, live, inside)


@triton.jit(do_not_specialize=["count"])
def _start_norm(
    x,
    gain,
    squares,
    out,
    halves,
    scales,
    count,
    X_STRIDE: tl.constexpr,
    X_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None], tl.program_id(1)
    column, inside = _block_columns(part, WIDTH, BLOCK, COLUMNS)
    live = row < count
    y = read(x, X_STRIDE, X_PARTS, row, column, live & inside)
    tl.store(squares + row * tl.num_programs(1) + part, tl.sum(y * y, axis=2, keep_dims=True), mask=live)
    if gain is not None:
        y *= tl.load(gain + column, mask=inside, other=0.0)
    write(y, out, halves, scales, WIDTH, row, column, part, live, inside)


@triton.jit(do_not_specialize=["count"])
def _pointwise(
    x,
    times,
    plus,
    factor,
    low,
    high,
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
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    column, inside = _block_columns(tl.program_id(1), WIDTH, BLOCK, COLUMNS)
    live = row < count
    y = read(x, X_STRIDE, X_PARTS, row, column + column // TAKEN * SKIPPED if SKIPPED else column, live & inside)
    y = activate(y, ACTIVATION)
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
    if low is not None:
        y = tl.where(y > high, high, tl.where(y < low, low, y))
    write(y, out, halves, scales, WIDTH, row, column, tl.program_id(1), live, inside)
