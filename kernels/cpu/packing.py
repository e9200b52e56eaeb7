"""Weights, copied once into the panels that the kernels read (native/weight_types.h)."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from tokend.kernels.codebooks import CODEBOOK_TYPES, codebook
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.library import library
from tokend.kernels.cpu.machine import Region
from tokend.kernels.weights import Weight, WeightType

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


@functools.cache
def _codebook_image(kind: WeightType) -> bytes:
    """`Codebook` of native/ops/codebook.h. Its codes are the values, moved and divided to be small and unsigned."""
    book = codebook(kind)
    entries = book.entries.astype(np.int32)
    magnitudes = np.unique(np.abs(entries))
    top = int(magnitudes[-1])
    step = int(np.gcd.reduce([*(top - magnitudes), *(top + magnitudes)]))
    codes = (top + np.outer([1, -1], np.resize(magnitudes, 8))) // step
    nibbles = np.searchsorted(magnitudes, entries) if book.has_signs else (top + entries) // step
    words = nibbles if nibbles.shape[1] == 4 else nibbles[:, :4] | nibbles[:, 4:] << 4
    header = struct.pack("16Bff", *codes.flat, book.unit * step, top / step).ljust(_ALIGNMENT, b"\0")
    return header + words.astype(np.uint8).tobytes() + bytes(_ALIGNMENT)


class _Packed:
    """Where one weight's panels are. They last as long as a shard holds this."""

    def __init__(self, region: Region, offset: int) -> None:
        self.region, self.address = region, region.address + offset


# A prediction head's shard finds the output matrix and the embedding here, where the model's shard put them.
_in_use: weakref.WeakValueDictionary[Weight, _Packed] = weakref.WeakValueDictionary()


def _lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    *offsets, size = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
    return offsets, size


def _pack(weights: list[Weight], threads: int) -> dict[Weight, _Packed]:
    offsets, size = _lay_out(_matrix_bytes(weight) * (weight.experts or 1) for weight in weights)
    region = Region(size, "the weights; choose a smaller model or quantization")
    packed = {weight: _Packed(region, offset) for weight, offset in zip(weights, offsets, strict=True)}
    jobs = [job for weight, place in packed.items() for job in _jobs(weight, place.address)]
    # One call, so that the copy goes on while another thread holds the GIL.
    library().tk_repack(ctypes.c_void_p(threads), (abi.Repack * len(jobs))(*jobs), ctypes.c_int64(len(jobs)))
    return packed


class PackedWeights:
    """A shard's weights, with their scales and codebooks."""

    def __init__(self, weights: Iterable[Weight], threads: int) -> None:
        distinct = dict.fromkeys(weights)
        self._packed = {weight: place for weight in distinct if (place := _in_use.get(weight))}
        self._packed |= _pack([weight for weight in distinct if weight not in self._packed], threads)
        _in_use.update(self._packed)
        tables: dict[object, bytes] = {}  # a codebook by its type, and a scale by its weight
        for weight in distinct:
            if weight.type in CODEBOOK_TYPES:
                tables[weight.type] = _codebook_image(weight.type)
            if weight.scale is not None:
                tables[weight] = weight.scale.astype(np.float32).reshape(weight.experts or 1).tobytes()
        offsets, size = _lay_out(map(len, tables.values()))
        region = Region(size, "the weights' scales")
        self._tables = {key: region.address + offset for key, offset in zip(tables, offsets, strict=True)}
        for key, table in tables.items():
            ctypes.memmove(self._tables[key], table, len(table))
        self.regions = [*dict.fromkeys(place.region for place in self._packed.values()), region]

    def matrix(self, weight: Weight, bias: int | None) -> abi.Matrix:
        scale, book = self._tables.get(weight), self._tables.get(weight.type)
        return abi.Matrix(self._packed[weight].address, bias, scale, book, weight.type, weight.rows, weight.columns)
