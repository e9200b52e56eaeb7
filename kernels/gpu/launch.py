"""Kernel calls as data, so that they can be sized, replayed, and compiled where there is no GPU."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct


class Buffer(Struct, frozen=True, eq=False):
    """Scratch memory, which a plan places once it knows when each buffer is in use."""

    dtype: torch.dtype
    size: int


class View(Struct, frozen=True):
    buffer: Buffer
    start: int


class Card(Struct, frozen=True):
    """What launches are sized by. It never changes a bit of their results."""

    shared_bytes: int  # that one program may use
    processors: int


class Launch(Struct, frozen=True):
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]  # with Triton's options, such as num_warps

    def buffers(self) -> Iterator[Buffer]:
        for argument in self.arguments.values():
            if isinstance(argument, Buffer | View):
                yield argument.buffer if isinstance(argument, View) else argument

    def run(self) -> None:
        self.kernel[self.grid](**self.arguments)


def run_all(launches: Sequence[Launch]) -> None:
    for call in launches:
        call.run()


def launch(kernel: Any, grid: tuple[int, ...], **arguments: object) -> Launch:
    # Left to fuse multiplies and adds, the compiler could round one formula differently in two kernels.
    return Launch(kernel, grid, arguments | {"enable_fp_fusion": False})


class Value(Struct, frozen=True):
    """Float32 rows: some columns of a buffer of [rows, parts, stride], to be summed over the parts in order.

    A small matrix product leaves a part for each range of its columns, and whichever kernel reads them adds them up.
    """

    view: View
    rows: int
    width: int
    stride: int
    parts: int = 1

    @classmethod
    def new(cls, rows: int, width: int, parts: int = 1) -> "Value":
        return cls(View(Buffer(torch.float32, rows * parts * width), 0), rows, width, width, parts)

    def reshaped(self, rows: int) -> "Value":
        """The same numbers in another count of rows. The value must fill its buffer, in one part."""
        width = self.rows * self.width // rows
        return Value(self.view, rows, width, width)

    def columns(self, start: int, count: int) -> "Value":
        return Value(View(self.view.buffer, self.view.start + start), self.rows, count, self.stride, self.parts)


def operand(name: str, value: Value | None) -> dict[str, object]:
    """The three arguments by which a kernel takes a value."""
    view, stride, parts = (None, 0, 0) if value is None else (value.view, value.stride, value.parts)
    return {name: view, f"{name.upper()}_STRIDE": stride, f"{name.upper()}_PARTS": parts}
