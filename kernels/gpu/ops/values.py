"""How kernels read float32 rows, and write them as such or as a matrix product's input."""

from typing import Any

import torch
import triton
import triton.language as tl
from msgspec import Struct

from tokend.kernels.gpu.launch import Buffer, Launch, Value, launch
from tokend.kernels.gpu.matrices import STEP_COLUMNS

TILE_ELEMENTS = 4096
NARROW_ELEMENTS = 512  # of a row, for one program: a single token is then shared among several multiprocessors
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
MAX_PARTS = tl.constexpr(8)


def part_columns(width: int) -> int:
    """A product sums each part of a row alone, and then the parts in order. They depend on nothing but the width."""
    steps = -(-width // STEP_COLUMNS)
    parts = max(1, min(MAX_PARTS.value, steps * STEP_COLUMNS // NARROW_ELEMENTS))
    return -(-steps // parts) * STEP_COLUMNS


def count_parts(width: int) -> int:
    return -(-width // part_columns(width))


class Halves(Struct, frozen=True):
    """Rows as float16. Each part of a row, or each whole row, is divided by a power of two so that none overflows."""

    data: Buffer
    rows: int
    width: int
    scales: Buffer | None  # [rows, 1 or parts]; None for numbers that cannot leave float16's range
    # [rows, parts], for an RMS norm that leaves its division to the product: the sums of its input's squares.
    squares: Buffer | None = None
    eps: float | None = None

    @classmethod
    def new(cls, rows: int, width: int, scales: int | None = None, eps: float | None = None) -> "Halves":
        """`scales` counts those of a row. By default each part has its own."""
        scales = count_parts(width) if scales is None else scales
        factors = Buffer(torch.float32, rows * scales) if scales else None
        squares = None if eps is None else Buffer(torch.float32, rows * scales)
        return cls(Buffer(torch.float16, rows * width), rows, width, factors, squares, eps)


class Result(Struct, frozen=True):
    """The forms in which a kernel is to leave its rows: one or both."""

    value: Value | None = None
    halves: Halves | None = None

    @property
    def width(self) -> int:
        return next(form.width for form in (self.value, self.halves) if form)

    def arguments(self) -> dict[str, object]:
        return {
            "out": self.value and self.value.view,
            "halves": self.halves and self.halves.data,
            "scales": self.halves and self.halves.scales,
            "WIDTH": self.width,
        }


def launch_by_rows(kernel: Any, count: int, heads: int, size: int, blocks: int = 1, /, **arguments: object) -> Launch:
    """For kernels that work on tiles of [rows, heads, size].

    The tile depends on the rows' width alone, and so does the order of a sum along one. It has fewer rows where
    `blocks` programs share each, so that a single token leaves few threads idle.
    """
    heads, size = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    rows = max(1, TILE_ELEMENTS // (heads * size * triton.next_power_of_2(triton.cdiv(blocks, 2))))
    grid, warps = (triton.cdiv(count, rows), blocks), min(max(rows * heads * size // 256, 4), 16)
    return launch(kernel, grid, **arguments, count=count, ROWS=rows, HEADS=heads, COLUMNS=size, num_warps=warps)


@triton.jit
def read(x, STRIDE: tl.constexpr, PARTS: tl.constexpr, row, column, mask):
    pointers = x + row.to(tl.int64) * (PARTS * STRIDE) + column
    total = tl.load(pointers, mask=mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * STRIDE, mask=mask, other=0.0)
    return total


@triton.jit
def write(y, out, halves, scales, WIDTH: tl.constexpr, row, column, block, live, inside):
    """`y` is a tile of [rows, heads, size]. Halves get a scale for each `block`, the grid's second axis."""
    at = row.to(tl.int64) * WIDTH + column
    if out is not None:
        tl.store(out + at, y, mask=live & inside)
    if scales is not None:
        magnitudes = tl.reshape(tl.where(inside, tl.abs(y), 0.0), (y.shape[0], y.shape[1] * y.shape[2]))
        largest = tl.max(magnitudes, axis=1)[:, None, None]
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
        y *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        tl.store(scales + row * tl.num_programs(1) + block, (exponent << 23).to(tl.float32, bitcast=True), mask=live)
    if halves is not None:
        tl.store(halves + at, y.to(tl.float16), mask=live & inside)


@triton.jit
def accumulate(a, b, total):
    """total + a @ b, for a loop that computes `a` in registers. It must be the loop's only dot into `total`.

    Triton up to 3.8 pipelines two such dots wrongly on sm_100 (triton-lang/triton#10821). On sm_90 it leaves a dot in
    flight into the next turn, and ptxas before 13.3 may then reuse the registers of `a` (triton-lang/triton#9433).
    An instruction that reads the result makes it wait.
    """
    total = tl.dot(a, b, total)
    if COMPILED:  # noqa: SIM102 (the interpreter has no target to ask about)
        if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)
    return total
