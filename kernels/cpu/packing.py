"""A shard's weights in the form that the kernels read. Each is packed once in a process, or once for all of them."""

import ctypes
import functools
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tokend.kernels.codebooks import CODEBOOK_TYPES, codebook
from tokend.kernels.cpu import abi, prepared
from tokend.kernels.cpu.machine import Region
from tokend.kernels.cpu.panels import ALIGNMENT, Layout, lay_out
from tokend.kernels.cpu.prepared import FileRegion, fits_in_memory, in_file_order, map_prepared
from tokend.kernels.cpu.weight_cache import WeightCache
from tokend.kernels.mapped_file import MappedFile, file_of
from tokend.kernels.weights import Weight, WeightType

# A daemon sets it before it opens a backend. Like the threads, it serves every shard of the process.
weight_cache: WeightCache | None = None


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
    header = struct.pack("16Bff", *codes.flat, book.unit * step, top / step).ljust(ALIGNMENT, b"\0")
    return header + words.astype(np.uint8).tobytes() + bytes(ALIGNMENT)


class _Packed:
    """Where one weight's panels are. They last as long as a shard holds this."""

    def __init__(self, region: Region | FileRegion, offset: int) -> None:
        self.region, self.address = region, region.address + offset


# A prediction head's shard finds the output matrix and the embedding here, where the model's shard put them.
_in_use: weakref.WeakValueDictionary[Weight, _Packed] = weakref.WeakValueDictionary()


def _layouts(weights: Iterable[Weight]) -> dict[MappedFile | None, Layout]:
    """One for each file, and one for the weights that were computed or rearranged at load."""
    groups: defaultdict[MappedFile | None, list[Weight]] = defaultdict(list)
    for weight in weights:
        groups[file_of(weight.data)].append(weight)
    return {file: Layout(in_file_order(group)) for file, group in groups.items()}


def _pack(file: MappedFile | None, layout: Layout, threads: int, paged: bool) -> dict[Weight, _Packed]:
    mapped = None
    if weight_cache and file and layout.size >= prepared.MIN_BYTES:
        mapped = map_prepared(weight_cache, file, layout, threads, paged)
    region = mapped or layout.in_memory(threads)
    return {weight: _Packed(region, offset) for weight, offset in zip(layout.weights, layout.offsets, strict=True)}


class PackedWeights:
    """A shard's weights, with their scales and codebooks."""

    def __init__(self, weights: Iterable[Weight], threads: int) -> None:
        distinct = dict.fromkeys(weights)
        self._packed = {weight: place for weight in distinct if (place := _in_use.get(weight))}
        layouts = _layouts(weight for weight in distinct if weight not in self._packed)
        # Whether they are more than memory holds, so that the system reads them from disk as they are used.
        self.paged = not fits_in_memory(sum(layout.size for layout in layouts.values()))
        for file, layout in layouts.items():
            self._packed |= _pack(file, layout, threads, self.paged)
        _in_use.update(self._packed)
        tables: dict[object, bytes] = {}  # a codebook by its type, and a scale by its weight
        for weight in distinct:
            if weight.type in CODEBOOK_TYPES:
                tables[weight.type] = _codebook_image(weight.type)
            if weight.scale is not None:
                tables[weight] = weight.scale.astype(np.float32).reshape(weight.experts or 1).tobytes()
        offsets, size = lay_out(map(len, tables.values()))
        region = Region(size, "the weights' scales")
        self._tables = {key: region.address + offset for key, offset in zip(tables, offsets, strict=True)}
        for key, table in tables.items():
            ctypes.memmove(self._tables[key], table, len(table))
        self.regions = [*dict.fromkeys(place.region for place in self._packed.values()), region]

    def matrix(self, weight: Weight, bias: int | None) -> abi.Matrix:
        scale, book = self._tables.get(weight), self._tables.get(weight.type)
        return abi.Matrix(self._packed[weight].address, bias, scale, book, weight.type, weight.rows, weight.columns)
