"""How kernels read float32 rows, and write them as such or as a matrix product's input."""

from typing import Any

import torch
import triton
import triton.language as tl
from msgspec import Struct

from tokend.kernels.gpu.launch import Buffer, Launch, Value, launch

TILE_ELEMENTS = 4096


class Halves(Struct, frozen=True):
    """Rows as float16, each divided by a power of two so that none overflows."""

    data: Buffer
    scales: Buffer
    rows: int
    width: int

    @classmethod
    def new(cls, rows: int, width: int) -> "Halves":
        return cls(Buffer(torch.float16, rows * width), Buffer(torch.float32, rows), rows, width)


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

    The tile depends on the rows' width alone, and so does the order of a sum along one.
    """
    heads, size = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    rows = max(1, TILE_ELEMENTS // (heads * size))
    grid = (triton.cdiv(count, rows), blocks)
    return launch(kernel, grid, **arguments, count=count, ROWS=rows, HEADS=heads, COLUMNS=size, num_warps=16)


@triton.jit
def read(x, STRIDE: tl.constexpr, PARTS: tl.constexpr, row, column, mask):
    pointers = x + row.to(tl.int64) * (PARTS * STRIDE) + column
    total = tl.load(pointers, mask=mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * STRIDE, mask=mask, other=0.0)
    return total


@triton.jit
def write(y, out, halves, scales, WIDTH: tl.constexpr, row, column, live, inside):
    """`y` is a tile of [rows, heads, size]. To make halves, it must hold whole rows."""
    at = row.to(tl.int64) * WIDTH + column
    if out is not None:
        tl.store(out + at, y, mask=live & inside)
    if halves is not None:
        magnitudes = tl.reshape(tl.where(inside, tl.abs(y), 0.0), (y.shape[0], y.shape[1] * y.shape[2]))
        largest = tl.max(magnitudes, axis=1)[:, None, None]
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
        y *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        tl.store(halves + at, y.to(tl.float16), mask=live & inside)
        tl.store(scales + row, (exponent << 23).to(tl.float32, bitcast=True), mask=live)
