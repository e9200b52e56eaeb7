"""Decides where a daemon's model runs. No GPU is used before a trial, and `auto` falls back to the CPU."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tokend.kernels.device_names import device_names
from tokend.kernels.devices import auto_finds_gpu, free_memory, gpu_index, interpreting, require_gpu
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.gpu.faults import GpuFailure, blaming
from tokend.kernels.graph import Graph

T = TypeVar("T")

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    device: str  # as `--device` spells it
    split: Sequence[float] | None = None


def open_placed(
    graph: Graph,
    asked: Placement,
    load: Callable[[Placement], T],
    threads: int | None,
    context: int | None = None,
    gpu: str = "cuda",
) -> T:
    """`load` runs a second time if `auto` chose the `gpu` and that failed.

    `auto` leaves room on the GPU for `context` tokens. Without one it never splits the model.
    """
    names = device_names(asked.device)
    if names != ["auto"]:
        for name in dict.fromkeys(names):
            _check(graph, name, threads)
        return load(asked)
    if auto_finds_gpu():
        try:
            _check(graph, gpu, threads)
            return load(_fit(graph, gpu, context) if context and not asked.split else Placement(gpu, asked.split))
        except (GpuFailure, OutOfMemory) as failure:
            cause = failure.cause if isinstance(failure, GpuFailure) else failure.message.partition(";")[0]
            log.warning("running on the CPU, not the GPU: %s", cause)
        _release_gpu()
    return load(Placement("cpu", asked.split))


def _check(graph: Graph, name: str, threads: int | None) -> None:
    if (index := gpu_index(name)) is None:
        return
    with blaming(require_gpu(index)):
        from tokend.kernels.gpu import trial

        if not interpreting():  # the interpreter has no compiler or card to doubt, and is far too slow
            trial.try_gpu(graph, index, threads)


def _fit(graph: Graph, gpu: str, context: int) -> Placement:
    """In a split the GPU has the last layers, since the head is a large product and the embedding only a look-up."""
    from tokend.kernels.gpu.budget import first_fitting_layer

    with blaming(gpu):
        free = free_memory(gpu)
    first, count = first_fitting_layer(graph, free, context), len(graph.layers)
    if first == 0:
        return Placement(gpu)
    too_little = f"the GPU has {free / 2**30:.1f} GiB free, too little for"
    if first is None:
        raise GpuFailure(gpu, f"{too_little} any part of this model")
    flags = f"--device cpu,{gpu} --split {first},{count - first}"
    log.warning("%s this model and %d tokens; running as %s", too_little, context, flags)
    return Placement(f"cpu,{gpu}", [first, count - first])


def _release_gpu() -> None:
    gc.collect()
    if "torch" in sys.modules:
        with contextlib.suppress(Exception):  # after a fault, every call to the driver fails
            sys.modules["torch"].cuda.empty_cache()
