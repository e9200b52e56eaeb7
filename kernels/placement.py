"""Decides where a daemon's model runs. No GPU is used before a trial, and `auto` falls back to the CPU."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tokend.kernels.device_names import device_names, is_auto
from tokend.kernels.devices import auto_finds_gpu, free_memory, gpu_index, interpreting, require_gpu
from tokend.kernels.errors import OutOfMemory, Unsupported
from tokend.kernels.gpu.budget import first_fitting_layer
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
    if not is_auto(asked.device):
        for name in dict.fromkeys(device_names(asked.device)):
            _check(graph, name, threads)
        return load(asked)
    if not auto_finds_gpu():
        return load(Placement("cpu", asked.split))

    def on_gpu() -> T:
        _check(graph, gpu, threads)
        if not context or asked.split or (first := _first_on_gpu(graph, gpu, context)) == 0:
            return load(Placement(gpu, asked.split))
        # The GPU has the last layers, since the head is a large product and the embedding only a look-up.
        rest = len(graph.layers) - first
        loaded = load(Placement(f"cpu,{gpu}", [first, rest]))
        flags = f"--device cpu,{gpu} --split {first},{rest}"
        log.warning("the GPU has too little memory free for this model and %d tokens; running as %s", context, flags)
        return loaded

    return _or_on_cpu("running", gpu, on_gpu, lambda: load(Placement("cpu", asked.split)))


def open_beside(
    what: str,
    graph: Graph,
    load: Callable[[str], T],
    device: str,
    threads: int | None,
    *,
    auto: bool,
    tokens: int,
    spare: int = 0,
) -> T:
    """Loads a smaller model whole, on the first of the main model's devices.

    If `auto` chose a GPU on which it fails, or lacks room for its `tokens` and `spare` bytes, it alone goes to the CPU.
    """
    first = device_names(device)[0]

    def there() -> T:
        _check(graph, first, threads)
        return load(first)

    def if_it_fits() -> T:
        if first_fitting_layer(graph, free := free_memory(first), tokens, spare) != 0:
            raise _too_little(first, free, "it beside the model's cache")
        return there()

    if not auto or gpu_index(first) is None:
        return there()
    return _or_on_cpu(f"running {what}", first, if_it_fits, lambda: load("cpu"))


def _or_on_cpu(running: str, gpu: str, on_gpu: Callable[[], T], on_cpu: Callable[[], T]) -> T:
    try:
        with blaming(gpu):
            return on_gpu()
    except (Unsupported, OutOfMemory) as failure:
        cause = failure.cause if isinstance(failure, GpuFailure) else failure.message.partition(";")[0]
    _release_gpu()
    loaded = on_cpu()  # first, for if this fails too, the GPU was not to blame
    log.warning("%s on the CPU, not the GPU: %s", running, cause)
    return loaded


def _check(graph: Graph, name: str, threads: int | None) -> None:
    if (index := gpu_index(name)) is None:
        return
    with blaming(require_gpu(index)):
        from tokend.kernels.gpu import trial

        if not interpreting():  # the interpreter has no compiler or card to doubt, and is far too slow
            trial.try_gpu(graph, index, threads)


def _first_on_gpu(graph: Graph, gpu: str, context: int) -> int:
    if (first := first_fitting_layer(graph, free := free_memory(gpu), context)) is None:
        raise _too_little(gpu, free, "any part of this model")
    return first


def _too_little(gpu: str, free: int, what: str) -> GpuFailure:
    return GpuFailure(gpu, f"the GPU has {free / 2**30:.1f} GiB free, too little for {what}")


def _release_gpu() -> None:
    gc.collect()
    if "torch" in sys.modules:
        with contextlib.suppress(Exception):  # after a fault, every call to the driver fails
            sys.modules["torch"].cuda.empty_cache()
