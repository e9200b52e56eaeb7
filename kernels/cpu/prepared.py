"""Decides where a model file's packed weights are kept, and maps them if that is on disk."""

import errno
import logging
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.cpu.library import library
from tokend.kernels.cpu.machine import available_memory, prefer_huge_pages
from tokend.kernels.cpu.panels import Layout
from tokend.kernels.cpu.weight_cache import WeightCache, entry_name
from tokend.kernels.mapped_file import MappedFile
from tokend.kernels.weights import Weight

MIN_BYTES = 32 << 20  # less is packed in a few milliseconds
_FITTING_SHARE = 0.9  # of the available memory; model state needs some too
_FAULT_BYTES = 64 << 10  # what Linux maps at one fault, in small pages

_log = logging.getLogger(__name__)


class FileRegion:
    """Packed weights in the page cache, where other daemons share them and the system may evict them."""

    def __init__(self, descriptor: int, layout: Layout, paged: bool) -> None:
        try:
            self._mapping = mmap.mmap(descriptor, layout.size, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)  # the mapping has a duplicate, which keeps the lock
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)
        self.address: int = self.bytes.ctypes.data
        prefer_huge_pages(self._mapping)
        if not paged:
            self.bytes[::_FAULT_BYTES].max()  # maps it all now, and without the GIL, which `madvise` would hold


def in_file_order(weights: Sequence[Weight]) -> list[Weight]:
    """An order that does not depend on the graph's, with stacks of experts last."""
    return sorted(weights, key=lambda weight: (weight.experts is not None, weight.data.ctypes.data, weight.data.shape))


def fits_in_memory(size: int) -> bool:
    return size < MIN_BYTES or size <= _FITTING_SHARE * available_memory()


def map_prepared(cache: WeightCache, file: MappedFile, layout: Layout, threads: int, paged: bool) -> FileRegion | None:
    """`paged` says that memory cannot hold the model. None if the weights have to be packed into memory."""

    def fill(descriptor: int) -> None:
        _await_next_tick(file.status)
        layout.write(descriptor, threads, available_memory() // 4 if paged else None)
        now = os.fstat(file.descriptor)
        if (now.st_size, now.st_mtime_ns) != (file.status.st_size, file.status.st_mtime_ns):
            raise OSError(errno.ESTALE, "the model's file changed while it was read")

    if cache.cap:
        try:
            return FileRegion(cache.open(_name(file, layout), layout.size, file.path, fill), layout, paged)
        except OSError as error:
            _log.warning("cannot keep packed weights in %s, so each start packs them: %s", cache.folder, error.strerror)
    if paged:
        try:
            return FileRegion(cache.temporary(layout.size, fill), layout, paged)
        except OSError as error:
            advice = "set TOKEND_CACHE to a folder with room, or the system may end this daemon"
            _log.warning("the weights fit neither in memory nor in %s: %s; %s", cache.folder, error.strerror, advice)
    return None


def _name(file: MappedFile, layout: Layout) -> str:
    """The compiled kernels are part of it, so no change to the panels can meet weights that were packed before it."""
    places = [
        (int(weight.type), weight.data.ctypes.data - file.address, weight.data.shape, weight.data.strides, offset)
        for weight, offset in zip(layout.weights, layout.offsets, strict=True)
    ]
    return entry_name(file.status, repr(places).encode(), memoryview(library().image))


def _await_next_tick(status: os.stat_result) -> None:
    """A file's times stand for its content only once its file system's clock has moved on from them."""
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    time.sleep(min(tick, max(0, status.st_ctime + tick - time.time())))
