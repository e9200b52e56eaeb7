"""Products with repacked weights, and rows of them as embeddings.

The weights are the left operand and the tokens the right one. So one token and a whole chunk use the same matrix
instruction on the same 16 columns at a time, and differ only in how many tokens ride along.
"""

import triton
import triton.language as tl
from msgspec import Struct
from torch import Tensor

from tokend.kernels.gpu import matrices
from tokend.kernels.gpu.launch import Buffer, Launch, Value, View, launch, operand
from tokend.kernels.gpu.matrices import ROW_TILE, Layout
from tokend.kernels.gpu.ops.values import Halves, read

STEP = tl.constexpr(matrices.STEP_COLUMNS)
STEPS_PER_SUPER = tl.constexpr(matrices.SUPER_COLUMNS // matrices.STEP_COLUMNS)
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_BYTES = bytes(value + 128 for value in _IQ4_VALUES)
IQ4_LOW = tl.constexpr(int.from_bytes(_IQ4_BYTES[:8], "little", signed=True))
IQ4_HIGH = tl.constexpr(int.from_bytes(_IQ4_BYTES[8:], "little", signed=True))

# One token must keep enough programs busy to fill the memory bus, so a short matrix is cut along its columns too.
_WANTED_PROGRAMS = 512
_MAX_PARTS = 8
_MIN_PART_STEPS = 4
_SPARE_SHARED_BYTES = 8192
_EMBED_ROWS = 32


class Matrix(Struct, frozen=True):
    layout: Layout
    words: Tensor
    bias: Tensor | None  # [experts, layout.rows]


class Routes(Struct, frozen=True):
    """Pairs of a row and one of its experts, numbered row * used + rank, in tiles that each have one expert."""

    members: Buffer  # [tiles, tile_size] pairs
    tiles: Buffer  # [tiles, 2]: the expert, and the count of members; 0 in a tile that is not used
    tile_size: int
    pairs: int
    used: int


def token_tile(tokens: int) -> int:
    return int(min(max(triton.next_power_of_2(tokens), 16), 128))


def multiply(
    matrix: Matrix, x: Halves, shared_bytes: int, residual: Value | None = None, routes: Routes | None = None
) -> tuple[Value, Launch]:
    """With `routes`, the result has a row for each pair, and `x` one for each pair or for each token."""
    layout = matrix.layout
    programs = layout.rows // ROW_TILE * (routes.used if routes else 1)
    parts = max(1, min(_WANTED_PROGRAMS // programs, _MAX_PARTS, layout.steps // _MIN_PART_STEPS))
    part_steps = triton.cdiv(layout.steps, parts)
    parts = triton.cdiv(layout.steps, part_steps)
    out = Value.new(routes.pairs if routes else x.rows, layout.rows, parts)

    tokens = routes.tile_size if routes else token_tile(x.rows)
    tiles = routes.tiles.size // 2 if routes else triton.cdiv(x.rows, tokens)
    rows = 2 * ROW_TILE if tokens == 128 and layout.rows % (2 * ROW_TILE) == 0 else ROW_TILE
    stage_bytes = tokens * matrices.STEP_COLUMNS * 2 + rows * 4 * triton.cdiv(layout.gains_at, layout.steps)
    return out, launch(
        _multiply,
        (tiles * (layout.rows // rows), parts),
        words=matrix.words,
        bias=matrix.bias,
        x=x.data,
        scales=x.scales,
        **operand("residual", residual),
        out=out.view,
        members=routes and routes.members,
        tile_experts=routes and routes.tiles,
        count=x.rows,
        tiles=tiles,
        LAYOUT=layout,
        WIDTH=x.width,
        RESIDUAL_WIDTH=residual.width if residual else 0,
        FAN_OUT=out.rows // x.rows,
        PARTS=parts,
        PART_STEPS=part_steps,
        ROWS=rows,
        TOKENS=tokens,
        num_warps=rows // 16,
        num_stages=max(2, min(4 if tokens < 64 else 3, (shared_bytes - _SPARE_SHARED_BYTES) // stage_bytes)),
    )


def embed(matrix: Matrix, indexes: View, rows: int) -> tuple[Value, Launch]:
    layout = matrix.layout
    out = Value.new(rows, layout.steps * matrices.STEP_COLUMNS)
    grid = (triton.cdiv(rows, _EMBED_ROWS), layout.steps)
    return out, launch(
        _embed, grid, words=matrix.words, indexes=indexes, out=out.view, count=rows, LAYOUT=layout, ROWS=_EMBED_ROWS
    )


@triton.jit(do_not_specialize=["count", "tiles"])
def _multiply(
    words,
    bias,
    x,
    scales,
    residual,
    out,
    members,
    tile_experts,
    count,
    tiles,
    RESIDUAL_STRIDE: tl.constexpr,
    RESIDUAL_PARTS: tl.constexpr,
    RESIDUAL_WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    FAN_OUT: tl.constexpr,
    PARTS: tl.constexpr,
    PART_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    GROUP: tl.constexpr = LAYOUT.form.group
    # Programs that run together share their weights, which then come from memory once.
    tile = tl.program_id(0) % tiles
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.program_id(1)
    token = tile * TOKENS + tl.arange(0, TOKENS)[None, :]
    if members is not None:
        filled = tl.load(tile_experts + 2 * tile + 1)
        if filled == 0:
            return
        expert = tl.load(tile_experts + 2 * tile).to(tl.int64)
        words += expert * LAYOUT.rows * (LAYOUT.gains_at + 1)
        if bias is not None:
            bias += expert * LAYOUT.rows
        live = token < tile * TOKENS + filled
        token = tl.load(members + token, mask=live, other=0)
    else:
        live = token < count
    source = token // FAN_OUT
    x += source.to(tl.int64) * WIDTH

    total = tl.full((ROWS, TOKENS), 0.0, tl.float32)
    for step in range(part * PART_STEPS, tl.minimum((part + 1) * PART_STEPS, LAYOUT.steps)):
        for group in tl.static_range(STEP // GROUP):
            column = step * STEP + group * GROUP + tl.arange(0, GROUP)[:, None]
            inputs = tl.load(
                x + column, mask=live & (column < WIDTH) if LAYOUT.steps * STEP > WIDTH else live, other=0.0
            )
            total = tl.dot(_weights(words, LAYOUT, row, step, group), inputs, total)

    total = total * _gains(words, LAYOUT, row) * tl.load(scales + source, mask=live, other=0.0)
    if part == 0:
        if bias is not None:
            total += tl.load(bias + row)
        if residual is not None:
            total += read(residual, RESIDUAL_STRIDE, RESIDUAL_PARTS, token, row, live & (row < RESIDUAL_WIDTH))
    tl.store(out + (token.to(tl.int64) * PARTS + part) * LAYOUT.rows + row, total, mask=live)


@triton.jit(do_not_specialize=["count"])
def _embed(words, indexes, out, count, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    GROUP: tl.constexpr = LAYOUT.form.group
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.program_id(1)
    row = tl.load(indexes + token, mask=token < count, other=0)
    gains = _gains(words, LAYOUT, row)
    out += (token.to(tl.int64) * LAYOUT.steps + step) * STEP + tl.arange(0, GROUP)[None, :]
    for group in tl.static_range(STEP // GROUP):
        weights = _weights(words, LAYOUT, row, step, group)
        tl.store(out + group * GROUP, weights.to(tl.float32) * gains, mask=token < count)


@triton.jit
def _gains(words, LAYOUT: tl.constexpr, row):
    return tl.load(words + LAYOUT.gains_at * LAYOUT.rows + row).to(tl.float32, bitcast=True)


@triton.jit
def _weights(words, LAYOUT: tl.constexpr, row, step, group: tl.constexpr):
    """One group of these rows, as float16 and without their gains."""
    FORM: tl.constexpr = LAYOUT.form
    if FORM.bits == 16:
        halves = words.to(tl.pointer_type(tl.float16)) + tl.cast(step, tl.int64) * (LAYOUT.rows * STEP)
        weights = tl.load(halves + row * STEP + tl.arange(0, STEP)[None, :])
    else:
        PAIRS: tl.constexpr = FORM.group // 2
        pairs = row * PAIRS + tl.arange(0, PAIRS)[None, :]
        codes = _field(words + pairs, LAYOUT, 0, PAIRS, FORM.bits, 16, step, group) & ((1 << FORM.bits) - 1) * 0x10001
        if FORM.high_bits:
            high = _field(words + pairs, LAYOUT, LAYOUT.high_at, PAIRS, FORM.high_bits, 16, step, group)
            codes |= (high & ((1 << FORM.high_bits) - 1) * 0x10001) << FORM.bits
        if FORM.values == "e2m1":
            codes = (codes & 0x70007) << 9 | (codes & 0x80008) << 12
        if FORM.values == "iq4":
            codes = _iq4_value(codes & 15) | _iq4_value(codes >> 16) << 16
        even, odd = _halves(codes)
        values = tl.reshape(tl.join(even, odd), (row.shape[0], FORM.group))

        field = _field(words + row, LAYOUT, LAYOUT.scales_at, 1, FORM.scale_bits, 32, step, group)
        if FORM.nested:
            supers = words + tl.cast(LAYOUT.supers_at + step // STEPS_PER_SUPER, tl.int64) * LAYOUT.rows
            scale, offset = _halves(tl.load(supers + row))
            if FORM.offsets:
                scale *= (field & 15).to(tl.float16)
                offset *= (field >> 4 & 15).to(tl.float16)
            else:
                scale *= ((field & 255) - 32).to(tl.float16)
        else:
            scale, offset = _halves(field)
        if not FORM.offsets:
            offset = scale * tl.full((1, 1), -FORM.zero / 2**24, tl.float16)
        weights = tl.fma(values, scale, offset)
    return weights


@triton.jit
def _field(
    pointers,
    LAYOUT: tl.constexpr,
    PLANE_AT: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    step,
    group: tl.constexpr,
):
    """The words that hold a group, shifted down to it. Each `SPAN` bits hold fields of successive groups."""
    PER_TILE: tl.constexpr = SPAN // BITS
    PER_STEP: tl.constexpr = STEP // LAYOUT.form.group
    # Spelled so that the compiler sees which groups of a step share a tile, and loads it once.
    if PER_TILE <= PER_STEP:
        tile = step * (PER_STEP // PER_TILE) + group // PER_TILE
        shift = group % PER_TILE * BITS
    else:
        tile = step // (PER_TILE // PER_STEP)
        shift = (step * PER_STEP + group - tile * PER_TILE) * BITS
    return tl.load(pointers + tl.cast(PLANE_AT + tile * TILE_WORDS, tl.int64) * LAYOUT.rows) >> shift


@triton.jit
def _halves(word):
    if COMPILED:
        # The same split as below. Seeing through it, LLVM would mask each half alone, in twice the instructions.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (tl.float16, tl.float16), is_pure=True, pack=1
        )
    else:
        low = word.to(tl.int16).to(tl.float16, bitcast=True)
        high = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low, high


@triton.jit
def _iq4_value(code):
    table = tl.where(code < 8, tl.full((1, 1), IQ4_LOW, tl.int64), tl.full((1, 1), IQ4_HIGH, tl.int64))
    return (table >> ((code & 7) * 8).to(tl.int64)).to(tl.int32) & 255
