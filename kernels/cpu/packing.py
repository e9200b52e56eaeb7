"""Weights, copied once into the panels that the kernels read (native/weight_types.h)."""

import ctypes
from collections.abc import Iterable, Iterator

from tokend.kernels.cpu import abi
from tokend.kernels.cpu.library import library
from tokend.kernels.cpu.machine import Region
from tokend.kernels.weights import Weight

_JOB_BYTES = 4 << 20  # each thread maps this much of the file at a time
_ALIGNMENT = 64


def _matrix_bytes(weight: Weight) -> int:
    return -(-weight.rows // abi.PANEL_ROWS) * abi.PANEL_ROWS * int(weight.data.shape[-1])


def _jobs(weight: Weight, target: int) -> Iterator[abi.Repack]:
    row_bytes = weight.data.shape[-1]
    rows_per_job = -(-_JOB_BYTES // (row_bytes * abi.PANEL_ROWS)) * abi.PANEL_ROWS
    if not (weight.data[0] if weight.experts else weight.data).flags.c_contiguous:
        raise ValueError(f"the rows of {weight.name} are not contiguous")
    for expert in range(weight.experts or 1):
        source = weight.data.ctypes.data + expert * weight.data.strides[0]
        for first in range(0, weight.rows, rows_per_job):
            rows, skipped = min(rows_per_job, weight.rows - first), first * row_bytes
            into = target + expert * _matrix_bytes(weight) + skipped
            yield abi.Repack(source + skipped, into, weight.type, rows, weight.columns, weight.mapped)


class PackedWeights:
    def __init__(self, weights: Iterable[Weight], threads: int) -> None:
        offsets, size = {}, 0
        for weight in dict.fromkeys(weights):
            offsets[weight] = size
            size += -(-_matrix_bytes(weight) * (weight.experts or 1) // _ALIGNMENT) * _ALIGNMENT
        self.region = Region(size, "the weights; choose a smaller model or quantization")
        self.addresses = {weight: self.region.address + offset for weight, offset in offsets.items()}
        jobs = [job for weight, address in self.addresses.items() for job in _jobs(weight, address)]
        # One call, so that the copy goes on while another thread holds the GIL.
        library().tk_repack(ctypes.c_void_p(threads), (abi.Repack * len(jobs))(*jobs), ctypes.c_int64(len(jobs)))

    def matrix(self, weight: Weight, bias: int | None) -> abi.Matrix:
        return abi.Matrix(
            data=self.addresses[weight], bias=bias, type=weight.type, rows=weight.rows, columns=weight.columns
        )
