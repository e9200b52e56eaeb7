"""Products with repacked weights, and rows of them as embeddings.

The weights are the left operand and the tokens the right one. So one token and a whole chunk use the same matrix
instruction on the same 16 columns at a time, and differ only in how many tokens ride along.
"""

import triton
import triton.language as tl
from msgspec import Struct
from torch import Tensor

from tokend.kernels.gpu import matrices
from tokend.kernels.gpu.batch import CHUNK_ROWS
from tokend.kernels.gpu.launch import Buffer, Card, Launch, Value, View, launch, operand
from tokend.kernels.gpu.matrices import ROW_TILE, Layout
from tokend.kernels.gpu.ops.values import COMPILED, MAX_PARTS, Halves, accumulate, count_parts, part_columns, read

STEP = tl.constexpr(matrices.STEP_COLUMNS)
TERNARY_GROUPS = tl.constexpr(matrices.TERNARY_GROUPS)
POWERS_OF_3 = tl.constexpr(int.from_bytes(bytes([1, 3, 9, 27, 81]), "little"))

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_BYTES = bytes(value + 128 for value in _IQ4_VALUES)
IQ4_LOW = tl.constexpr(int.from_bytes(_IQ4_BYTES[:8], "little", signed=True))
IQ4_HIGH = tl.constexpr(int.from_bytes(_IQ4_BYTES[8:], "little", signed=True))

_PROGRAMS_PER_PROCESSOR = 2  # of ROW_TILE rows each, below which a product does not fill the card
_SPARE_SHARED_BYTES = 8192
_EMBED_ROWS = 32


class Matrix(Struct, frozen=True):
    layout: Layout
    words: Tensor
    bias: Tensor | None  # [experts, layout.rows]

    @property
    def codebook(self) -> Tensor | None:
        kind = self.layout.form.codebook
        return None if kind is None else matrices.codebook_words(kind, self.words.device)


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
    matrix: Matrix, x: Halves, card: Card, residual: Value | None = None, routes: Routes | None = None
) -> tuple[Value, Launch]:
    """With `routes`, the result has a row for each pair, and `x` one for each pair or for each token."""
    layout = matrix.layout
    tokens = routes.tile_size if routes else token_tile(x.rows)
    tiles = routes.tiles.size // 2 if routes else triton.cdiv(x.rows, tokens)
    # With too few programs, each part gets its own, and the readers add them up. Otherwise one program does, in the
    # same order. From a whole chunk on it always does, so that no larger batch needs a kernel of its own.
    few = tiles * (layout.rows // ROW_TILE) < _PROGRAMS_PER_PROCESSOR * card.processors
    spread = few and (routes.pairs // routes.used if routes else x.rows) < CHUNK_ROWS
    parts = count_parts(x.width) if spread else 1
    out = Value.new(routes.pairs if routes else x.rows, layout.rows, parts)

    rows, stages = _tile_rows_and_stages(layout, tokens, card.shared_bytes - _SPARE_SHARED_BYTES)
    return out, launch(
        _multiply,
        (tiles * (layout.rows // rows), parts),
        words=matrix.words,
        codebook=matrix.codebook,
        bias=matrix.bias,
        x=x.data,
        scales=x.scales,
        squares=x.squares,
        eps=x.eps,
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
        SCALES=x.scales.size // x.rows if x.scales else 0,
        PARTS=count_parts(x.width),
        PART_STEPS=part_columns(x.width) // matrices.STEP_COLUMNS,
        OUT_PARTS=parts,
        ROWS=rows,
        TOKENS=tokens,
        num_warps=rows // 16,
        num_stages=stages,
    )


def _tile_rows_and_stages(layout: Layout, tokens: int, shared_bytes: int) -> tuple[int, int]:
    # A ternary step does not line up with its tiles, so each group stages a whole one. So do a codebook's entries.
    bulky = layout.form.values == "ternary" or layout.form.codebook is not None
    step_words = triton.cdiv(layout.gains_at, layout.steps) + bulky * matrices.STEP_COLUMNS // 2

    def stages(rows: int) -> int:
        return int(shared_bytes // (tokens * matrices.STEP_COLUMNS * 2 + rows * 4 * step_words))

    tall = tokens == 128 and layout.rows % (2 * ROW_TILE) == 0 and (not bulky or stages(2 * ROW_TILE) >= 2)
    rows = 2 * ROW_TILE if tall else ROW_TILE
    return rows, max(2, min(4 if tokens < 64 else 3, stages(rows)))


def embed(matrix: Matrix, indexes: View, rows: int) -> tuple[Value, Launch]:
    layout = matrix.layout
    out = Value.new(rows, layout.steps * matrices.STEP_COLUMNS)
    grid = (triton.cdiv(rows, _EMBED_ROWS), layout.steps)
    return out, launch(
        _embed,
        grid,
        words=matrix.words,
        codebook=matrix.codebook,
        indexes=indexes,
        out=out.view,
        count=rows,
        LAYOUT=layout,
        ROWS=_EMBED_ROWS,
    )


@triton.jit(do_not_specialize=["count", "tiles"])
def _multiply(
    words,
    codebook,
    bias,
    x,
    scales,
    squares,
    eps,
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
    SCALES: tl.constexpr,
    PARTS: tl.constexpr,
    PART_STEPS: tl.constexpr,
    OUT_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    # Programs that run together share their weights, which then come from memory once.
    tile = tl.program_id(0) % tiles
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.program_id(1) if OUT_PARTS > 1 else 0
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

    gains = _gains(words, LAYOUT, row)
    factors = _input_factors(scales, squares, eps, source, live, SCALES, PARTS, WIDTH)
    ALL_PARTS: tl.constexpr = OUT_PARTS < PARTS
    total = tl.full((ROWS, TOKENS), 0.0, tl.float32)
    # The first part starts from the bias and the residual.
    if bias is not None:
        total += tl.load(bias + row, mask=part == 0, other=0.0)
    if residual is not None:
        wanted = live & (row < RESIDUAL_WIDTH) & (part == 0)
        total += read(residual, RESIDUAL_STRIDE, RESIDUAL_PARTS, token, row, wanted)

    stop = LAYOUT.steps if ALL_PARTS else tl.minimum((part + 1) * PART_STEPS, LAYOUT.steps)
    products = tl.full((ROWS, TOKENS), 0.0, tl.float32)
    for step in range(part * PART_STEPS, stop):
        column = step * STEP + tl.arange(0, STEP)[:, None]
        inputs = tl.load(x + column, mask=live & (column < WIDTH) if LAYOUT.steps * STEP > WIDTH else live, other=0.0)
        weights = _groups(words, codebook, LAYOUT, row, step, 0, STEP // LAYOUT.form.group)
        products = accumulate(weights, inputs, products)
        if ALL_PARTS:  # noqa: SIM102 (decided when compiling)
            if ((step + 1) % PART_STEPS == 0) | (step + 1 == LAYOUT.steps):
                total += products * gains * _of_part(factors, step // PART_STEPS)
                products = tl.full((ROWS, TOKENS), 0.0, tl.float32)
    if not ALL_PARTS:
        total += products * gains * _of_part(factors, part)
    tl.store(out + (token.to(tl.int64) * OUT_PARTS + part) * LAYOUT.rows + row, total, mask=live)


@triton.jit
def _input_factors(scales, squares, eps, source, live, SCALES: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    """[parts, tokens]. Dealt out among all the threads, they take few registers while the loop runs."""
    part = tl.arange(0, MAX_PARTS)[:, None]
    factors = tl.full((MAX_PARTS, source.shape[1]), 1.0, tl.float32)
    if scales is not None:
        factors = tl.load(scales + source * SCALES + part % SCALES, mask=live, other=0.0)
    if squares is not None:
        factors *= tl.rsqrt(read(squares, 1, PARTS, source, 0, live) / WIDTH + eps)
    return factors


@triton.jit
def _of_part(factors, part):
    return tl.sum(tl.where(tl.arange(0, MAX_PARTS)[:, None] == part, factors, 0.0), axis=0)[None, :]


@triton.jit(do_not_specialize=["count"])
def _embed(words, codebook, indexes, out, count, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    GROUP: tl.constexpr = LAYOUT.form.group
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.program_id(1)
    row = tl.load(indexes + token, mask=token < count, other=0)
    gains = _gains(words, LAYOUT, row)
    out += (token.to(tl.int64) * LAYOUT.steps + step) * STEP + tl.arange(0, GROUP)[None, :]
    for group in tl.static_range(STEP // GROUP):
        weights = _weights(words, codebook, LAYOUT, row, step, group)
        tl.store(out + group * GROUP, weights.to(tl.float32) * gains, mask=token < count)


@triton.jit
def _gains(words, LAYOUT: tl.constexpr, row):
    return tl.load(words + LAYOUT.gains_at * LAYOUT.rows + row).to(tl.float32, bitcast=True)


@triton.jit
def _groups(words, codebook, LAYOUT: tl.constexpr, row, step, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Some of a step's groups, side by side. Each thread already holds its share of them, so nothing moves."""
    if COUNT == 1:
        weights = _weights(words, codebook, LAYOUT, row, step, FIRST)
    else:
        left = _groups(words, codebook, LAYOUT, row, step, FIRST, COUNT // 2)
        right = _groups(words, codebook, LAYOUT, row, step, FIRST + COUNT // 2, COUNT // 2)
        weights = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (row.shape[0], COUNT * LAYOUT.form.group))
    return weights


@triton.jit
def _weights(words, codebook, LAYOUT: tl.constexpr, row, step, group: tl.constexpr):
    """One group of these rows, as float16 and without their gains."""
    FORM: tl.constexpr = LAYOUT.form
    if FORM.bits == 16:
        halves = words.to(tl.pointer_type(tl.float16)) + tl.cast(step, tl.int64) * (LAYOUT.rows * STEP)
        weights = tl.load(halves + row * STEP + tl.arange(0, STEP)[None, :])
    else:
        even, odd = _halves(_value_pairs(words, codebook, LAYOUT, row, step, group))
        values = tl.reshape(tl.join(even, odd), (row.shape[0], FORM.group))
        scale, offset = _factors(words + row, LAYOUT, step, group)
        if not FORM.offsets:
            offset = scale * tl.full((1, 1), -FORM.zero / 2**24, tl.float16)
        weights = tl.fma(values, scale, offset)
    return weights


@triton.jit
def _value_pairs(words, codebook, LAYOUT: tl.constexpr, row, step, group: tl.constexpr):
    """A word for each two columns of a group, whose halves are their unscaled values as float16."""
    FORM: tl.constexpr = LAYOUT.form
    PAIRS: tl.constexpr = FORM.group // 2
    pair = tl.arange(0, PAIRS)[None, :]
    pointers = words + (row * PAIRS + pair)
    if FORM.values == "ternary":
        number = step * (STEP // FORM.group) + group
        fractions = tl.load(pointers + tl.cast(number // TERNARY_GROUPS * PAIRS, tl.int64) * LAYOUT.rows)
        fractions = fractions >> number // 5 % 2 * 8 & 0xFF00FF
        power = (tl.full((1, 1), POWERS_OF_3, tl.int64) >> number % 5 * 8).to(tl.int32) & 255
        codes = (fractions * power & 0xFF00FF) * 3 >> 8 & 0x30003
    elif FORM.bits:
        codes = _field(pointers, LAYOUT, 0, PAIRS, FORM.bits, 16, step, group) & ((1 << FORM.bits) - 1) * 0x10001
    if FORM.high_bits:
        high = _field(pointers, LAYOUT, LAYOUT.high_at, PAIRS, FORM.high_bits, 16, step, group)
        codes |= (high & ((1 << FORM.high_bits) - 1) * 0x10001) << FORM.bits
    if FORM.values == "e2m1":
        codes = (codes & 0x70007) << 9 | (codes & 0x80008) << 12
    if FORM.values == "iq4":
        codes = _iq4_value(codes & 15) | _iq4_value(codes >> 16) << 16
    if FORM.values == "sign":
        codes = codes << 15 | 0x10001
    if codebook is not None:
        entries = _entry_pairs(words + row, codebook, LAYOUT, pair, step, group)
        codes = entries | codes << 15 if FORM.bits else entries
    return codes


@triton.jit
def _entry_pairs(pointers, codebook, LAYOUT: tl.constexpr, pair, step, group: tl.constexpr):
    FORM: tl.constexpr = LAYOUT.form
    RUNS: tl.constexpr = FORM.group // FORM.run
    RUN_PAIRS: tl.constexpr = FORM.run // 2
    index = 0
    for plane in tl.static_range(len(FORM.index_bits) - 1, -1, -1):
        fields = _field(pointers, LAYOUT, LAYOUT.indexes_at[plane], 1, FORM.index_bits[plane] * RUNS, 32, step, group)
        fields >>= pair // RUN_PAIRS * FORM.index_bits[plane]
        index = index << FORM.index_bits[plane] | fields & (1 << FORM.index_bits[plane]) - 1
    return tl.load(codebook + (index * RUN_PAIRS + pair % RUN_PAIRS))


@triton.jit
def _factors(pointers, LAYOUT: tl.constexpr, step, group: tl.constexpr):
    """A group's float16 scale and, if its form has them, its offset."""
    FORM: tl.constexpr = LAYOUT.form
    if FORM.scale_bits:
        field = _field(pointers, LAYOUT, LAYOUT.scales_at, 1, FORM.scale_bits, 32, step, group)
    if FORM.super_columns:
        PER_WORD: tl.constexpr = 32 // FORM.half_bits
        if FORM.super_columns < STEP:
            number = step * (STEP // FORM.super_columns) + group * FORM.group // FORM.super_columns
        else:
            number = step // (FORM.super_columns // STEP)
        supers = tl.load(pointers + tl.cast(LAYOUT.supers_at + number // PER_WORD, tl.int64) * LAYOUT.rows)
        scale, offset = _halves(supers >> number % PER_WORD * 16)
    elif FORM.scales == "e4m3":  # which is a float16 with a shorter exponent
        scale, offset = _halves((field & 0x7F) << 7)
        scale *= tl.full((1, 1), 2**14, tl.float16)
    else:
        scale, offset = _halves(field)
    if FORM.scales == "odd":
        scale *= (2 * (field & 15) + 1).to(tl.float16)
    if FORM.scales == "byte":
        if FORM.offsets:
            scale *= (field & 15).to(tl.float16)
            offset *= (field >> 4 & 15).to(tl.float16)
        else:
            scale *= ((field & 255) - 32).to(tl.float16)
    return scale, offset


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
