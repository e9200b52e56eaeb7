"""The cores and memory that this process may use, and blocks of that memory."""

import contextlib
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.errors import OutOfMemory

CGROUPS = Path("/sys/fs/cgroup")
HUGE_PAGE = 2 << 20


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_files(name: str, root: Path, controller: str = "") -> Iterator[Path]:
    """Limits are inherited, so every level from this process's group up to the root counts.

    In cgroup v1, each controller has its own tree.
    """
    groups = (word.partition(f":{controller}:/") for word in _words(Path("/proc/self/cgroup")))
    own = Path(next((path for _, found, path in groups if found), ""))
    return (root / controller / level / name for level in (own, *own.parents))


def default_threads(root: Path = CGROUPS) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_words(path) for path in _cgroup_files("cpu.max", root)]
    quotas.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))  # cgroup v1
    shares = [int(quota[0]) / int(quota[1]) for quota in quotas if len(quota) == 2 and quota[0].isdigit()]
    return min([cores, *map(math.ceil, shares)])


def address_space_left() -> int:
    """The bytes that `ulimit -v` and `ulimit -d` still let this process map, touched or not."""
    left = sys.maxsize
    for limit, field in (resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5):
        if (most := resource.getrlimit(limit)[0]) >= 0:
            left = min(left, most - _own_bytes(field))
    return left


def _own_bytes(field: int) -> int:
    """One of the sizes in /proc/self/statm, or 0 where there is no such file."""
    return int(next(iter(_words(Path("/proc/self/statm"))[field:]), 0)) * mmap.PAGESIZE


def available_memory(root: Path = CGROUPS) -> int:
    info = _words(Path("/proc/meminfo"))
    if "MemAvailable:" in info:
        free = int(info[info.index("MemAvailable:") + 1]) * 1024
        free -= _own_bytes(2)  # it counts mapped files, such as this process's weights, as memory to be had
    else:
        free = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    # A group's usage counts its page cache, which it would give up, so only this process's own is taken off.
    resident = _own_bytes(1)
    files = [*_cgroup_files("memory.max", root), *_cgroup_files("memory.high", root)]
    files += _cgroup_files("memory.limit_in_bytes", root, "memory")
    limits = [int(word) - resident for path in files for word in _words(path) if word.isdigit()]
    # Each of the three pools of model state is mapped as large as their whole budget.
    return max(0, min([free, address_space_left() // 3, *limits]))


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


class Region:
    """Zeroed memory that costs nothing until it is touched, in huge pages where the system grants them."""

    def __init__(self, size: int, purpose: str) -> None:
        try:
            self._mapping = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemory(f"the system refuses {size:,} bytes for {purpose}") from error
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % HUGE_PAGE
        self.bytes: NDArray[np.uint8] = whole[self._start : self._start + size]
        self.address = whole.ctypes.data + self._start
        if size >= HUGE_PAGE:
            prefer_huge_pages(self._mapping)

    def discard(self, start: int, stop: int) -> None:
        """Return the whole pages in this range to the system."""
        first, end = -(-start // mmap.PAGESIZE), stop // mmap.PAGESIZE
        if first < end:
            self._mapping.madvise(
                mmap.MADV_DONTNEED, self._start + first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE
            )
