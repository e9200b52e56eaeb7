"""Finds and loads the compiled kernels."""

import ctypes
import functools
import logging
import mmap
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import cast

from tokend.kernels.errors import BadRequest, OutOfMemory, Unsupported

log = logging.getLogger(__name__)

MAX_THREADS = 1024
NEEDS_TRIAL = ("avx512_vnni", "avx_vnni")  # few CPUs have run these, so each daemon checks them on its own

_failed_trial: set[str] = set()


class Library(ctypes.CDLL):
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:  # now, as an upgrade may replace the file while this process runs
            self.image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        super().__init__(path)


@functools.cache
def library() -> Library:
    """It is built as an extension module but holds plain C, so calls release the GIL."""
    spec = find_spec("tokend.kernels.cpu._native")
    if spec is None or spec.origin is None:
        raise Unsupported("the CPU kernels are not built; run bin/tokend, or reinstall with `pip install .`")
    return Library(spec.origin)


def instruction_sets() -> list[str]:
    """Those that this build holds and this CPU runs, fastest first."""
    names = (*NEEDS_TRIAL, "avx2", "neon", "portable")
    probes = {name: getattr(library(), f"tk_supports_{name}", None) for name in names}
    return [name for name, probe in probes.items() if probe is not None and probe()]


def chosen_instruction_set(passes_trial: Callable[[str], bool]) -> str:
    """TOKEND_ISA's or the fastest, unless it fails its trial, and then the next."""
    supported = instruction_sets()
    name = os.environ.get("TOKEND_ISA") or supported[0]
    if name not in supported:
        raise Unsupported(f"TOKEND_ISA is {name!r}, but this CPU runs only {' and '.join(supported)}")
    for candidate in supported[supported.index(name) :]:
        if candidate in NEEDS_TRIAL and candidate not in _failed_trial and not passes_trial(candidate):
            log.warning(f"not using the {candidate} kernels, whose results on this CPU differ from those of avx2")
            _failed_trial.add(candidate)
        if candidate not in _failed_trial:
            break
    return candidate


def fuses_multiply_add(instruction_set: str) -> bool:
    """All that do give the same bits."""
    return instruction_set != "portable" or bool(library().tk_portable_fuses())


def plan_runner(instruction_set: str, kernels: ctypes.CDLL | None = None) -> Callable[..., int]:
    """`RunPlan` of native/plan.h, from this build unless other `kernels` are given."""
    run = getattr(kernels or library(), f"tk_run_{instruction_set}")
    run.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
    run.restype = ctypes.c_int64
    return cast("Callable[..., int]", run)


@functools.cache
def thread_pool(count: int) -> int:
    """Its address. Shards share it, so that one's workers never spin while another's wait for a core."""
    if not 1 <= count <= MAX_THREADS:
        raise BadRequest(f"--threads is {count}; give 1 to {MAX_THREADS}")
    start = library().tk_threads_start
    start.restype = ctypes.c_void_p
    address: int | None = start(count)
    if address is None:
        raise OutOfMemory(f"the system refuses {count} threads; lower --threads")
    return address
