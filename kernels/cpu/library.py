"""Finds and loads the compiled kernels."""

import ctypes
import functools
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import cast

from tokend.kernels.errors import BadRequest, OutOfMemory, Unsupported

MAX_THREADS = 1024


@functools.cache
def library() -> ctypes.CDLL:
    """It is built as an extension module but holds plain C, so calls release the GIL."""
    spec = find_spec("tokend.kernels.cpu._native")
    if spec is None or spec.origin is None:
        raise Unsupported("the CPU kernels are not built; run bin/tokend, or reinstall with `pip install .`")
    return ctypes.CDLL(spec.origin)


def instruction_sets() -> list[str]:
    """Those that this build holds and this CPU runs, fastest first."""
    probes = {name: getattr(library(), f"tk_supports_{name}", None) for name in ("avx2", "neon", "portable")}
    return [name for name, probe in probes.items() if probe is not None and probe()]


def chosen_instruction_set() -> str:
    supported = instruction_sets()
    name = os.environ.get("TOKEND_ISA") or supported[0]
    if name not in supported:
        raise Unsupported(f"TOKEND_ISA is {name!r}, but this CPU runs only {' and '.join(supported)}")
    return name


def plan_runner(instruction_set: str) -> Callable[..., int]:
    """`RunPlan` of native/plan.h."""
    run = getattr(library(), f"tk_run_{instruction_set}")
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
