"""Copies weights into the panels that the kernels read (native/weight_types.h), in memory or in a file."""

import ctypes
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from tokend.kernels.cpu import abi
from tokend.kernels.cpu.library import library, thread_pool
from tokend.kernels.cpu.machine import HUGE_PAGE, Region
from tokend.kernels.cpu.weight_cache import write_all
from tokend.kernels.weights import Weight

ALIGNMENT = 64
# What a thread packs at a time. Whole huge pages, because the page cache keeps a file in the pieces that were written.
CHUNK_BYTES = 2 * HUGE_PAGE
_MAX_WRITERS = 8  # a file takes one write at a time, and this many threads keep it busy


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Aligned offsets, and the total."""
    *offsets, size = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    return offsets, size


def _panel_bytes(weight: Weight) -> int:
    return abi.PANEL_ROWS * int(weight.data.shape[-1])


def _panels_per_matrix(weight: Weight) -> int:
    return -(-weight.rows // abi.PANEL_ROWS)


def _panel_count(weight: Weight) -> int:
    return _panels_per_matrix(weight) * (weight.experts or 1)


def _jobs(weight: Weight, target: int, first: int, stop: int) -> Iterator[abi.Repack]:
    """For some panels, counted through all the experts. `target` is the address that panel 0 would have."""
    if not (weight.data[0] if weight.experts else weight.data).flags.c_contiguous:
        raise ValueError(f"the rows of {weight.name} are not contiguous")
    data, panel_bytes, per_matrix = weight.data, _panel_bytes(weight), _panels_per_matrix(weight)
    while first < stop:
        expert, panel = divmod(first, per_matrix)
        count, row = min(stop - first, per_matrix - panel, -(-CHUNK_BYTES // panel_bytes)), panel * abi.PANEL_ROWS
        source = data.ctypes.data + expert * data.strides[0] + row * data.shape[-1]
        rows = min(count * abi.PANEL_ROWS, weight.rows - row)
        yield abi.Repack(source, target + first * panel_bytes, weight.type, rows, weight.columns, weight.mapped)
        first += count


def _repack(jobs: Sequence[abi.Repack], threads: int) -> None:
    """One call, so that the copy goes on while another thread holds the GIL."""
    library().tk_repack(ctypes.c_void_p(threads), (abi.Repack * len(jobs))(*jobs), ctypes.c_int64(len(jobs)))


class Layout:
    """Some weights' panels, one weight after another."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self.offsets, self.size = lay_out(_panel_count(weight) * _panel_bytes(weight) for weight in weights)

    def in_memory(self, threads: int) -> Region:
        region = Region(self.size, "the weights; choose a smaller model or quantization")
        _repack(self._jobs_for(0, self.size, region.address), threads)
        return region

    def write(self, descriptor: int, threads: int, most_unsynced: int | None) -> None:
        """Not through a mapping, where a full disk would be a SIGBUS.

        Pages that wait for the disk cannot be evicted, so where memory is short `most_unsynced` bounds their bytes.
        """
        from concurrent.futures import ThreadPoolExecutor

        starts, alone = iter(range(0, self.size, CHUNK_BYTES)), thread_pool(1)
        margin = -(-max(map(_panel_bytes, self.weights)) // ALIGNMENT) * ALIGNMENT  # for panels that cross an end

        def write_chunks(_: int) -> None:
            buffer = Region(CHUNK_BYTES + 2 * margin, "packing the weights")
            for start in starts:
                size = min(CHUNK_BYTES, self.size - start)
                jobs = self._jobs_for(start, start + size, buffer.address + margin - start)
                if any(job.rows % abi.PANEL_ROWS for job in jobs):
                    buffer.bytes[:] = 0
                _repack(jobs, alone)
                write_all(descriptor, buffer.bytes[margin : margin + size].data, start)
                if most_unsynced is not None and start % max(most_unsynced, 1) < CHUNK_BYTES:
                    os.fsync(descriptor)

        count = min(_MAX_WRITERS, library().thread_count(ctypes.c_void_p(threads)))
        with ThreadPoolExecutor(count) as writers:
            list(writers.map(write_chunks, range(count)))

    def _jobs_for(self, start: int, stop: int, address: int) -> list[abi.Repack]:
        """For each panel that has any of these bytes. `address` is the one that byte 0 would have."""
        jobs: list[abi.Repack] = []
        for index in range(max(0, bisect_right(self.offsets, start) - 1), bisect_right(self.offsets, stop - 1)):
            weight, offset = self.weights[index], self.offsets[index]
            first, end = max(0, start - offset) // _panel_bytes(weight), -((offset - stop) // _panel_bytes(weight))
            jobs += _jobs(weight, address + offset, first, min(end, _panel_count(weight)))
        return jobs
