"""A GPU, or the host's memory where Triton's interpreter stands in for one."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from tokend.kernels.errors import OutOfMemory, TokendError
from tokend.kernels.gpu import driver, faults
from tokend.kernels.gpu.faults import GpuFailure
from tokend.kernels.gpu.launch import Card, Launch

INTERPRETED: bool = triton.knobs.runtime.interpret

_KERNELS_VERSION = 2  # raise it with any change to a kernel's rounding
_INTERPRETER_FREE_BYTES = 4 << 30
_INTERPRETER_CARD = Card(227 << 10, processors=2)
_MAX_COMPILERS = 16


class Device:
    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}" if index else "cuda"
        self._waits = 0
        if INTERPRETED:
            _mend_interpreter()
            self.place = torch.device("cpu")
            self.card = _INTERPRETER_CARD
            self.arithmetic = f"cuda-{_KERNELS_VERSION}-interpreter"
            return
        if not torch.cuda.is_available():
            raise GpuFailure(self.name, _why_torch_sees_none(index))
        gpu = torch.cuda.get_device_properties(index)
        self.place = torch.device("cuda", index)
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
        self.card = Card(shared_bytes, gpu.multi_processor_count)
        self.arithmetic = f"cuda-{_KERNELS_VERSION}-sm{gpu.major}{gpu.minor}-triton{triton.__version__}"

    def free_bytes(self) -> int:
        if INTERPRETED:
            return _INTERPRETER_FREE_BYTES
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + cached

    @contextmanager
    def working(self) -> Iterator[None]:
        """Makes this the calling thread's current device, which is where Triton launches."""
        try:
            # The interpreter computes with numpy, which would warn about the garbage in rows of padding.
            with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(self.place):
                yield
        except torch.OutOfMemoryError as error:
            asked = re.search(r"Tried to allocate ([0-9.]+ [A-Za-z]+)", str(error))
            raise self._shortage(f"{asked[1] if asked else 'more'} for a step", "lower --cache-bytes") from None
        except TokendError:
            raise
        except Exception as error:
            if faults.on_lost is not None and self._is_lost():
                cause = faults.summary(error)
                faults.on_lost(TokendError(f"{self.name} had a fault, which only a new process clears: {cause}"))
            raise GpuFailure(self.name, faults.summary(error)) from error

    @contextmanager
    def allocating(self, what: str, needed: int, remedy: str) -> Iterator[None]:
        """Turns a want of memory, foreseen or not, into an error for users."""
        shortage = self._shortage(f"{_gibibytes(needed)} for {what}", remedy, needed=needed)
        if needed > self.free_bytes():
            raise shortage
        try:
            yield
        except torch.OutOfMemoryError:
            raise shortage from None

    def prepare(self, launches: Sequence[Launch]) -> None:
        """Compiles their kernels and loads them onto the GPU, but runs none."""
        if not INTERPRETED:
            # A thread starts on the first GPU, and `accumulate` asks the compiling thread which kind it has.
            for kernel in compile_all(launches, functools.partial(torch.cuda.set_device, self.place)):
                _ = kernel.run  # asking for its launcher loads it

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quicker way to repeat `work`, which must only launch kernels that are prepared. It is not run now."""
        if INTERPRETED:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream(self.place)):  # type: ignore[no-untyped-call]
            # Worker threads go on copying pages meanwhile, which the default mode would forbid.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def upload(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """Queues a copy from any device. From ordinary memory, torch would first wait for the GPU to finish."""
        target = torch.empty_like(source, device=self.place) if target is None else target
        if source.is_cpu and not INTERPRETED:
            source = source.pin_memory()
        return target.copy_(source, non_blocking=True)

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        """Queues a copy to the host, and returns a function that gives it. One wait serves all that are queued."""
        copy = torch.empty(source.shape, dtype=source.dtype, pin_memory=not INTERPRETED)
        copy.copy_(source, non_blocking=True)
        waits = self._waits

        def fetch() -> np.ndarray:
            if self._waits == waits:
                with self.working():
                    self.wait()
            return copy.numpy().copy()  # pinned memory is scarce, and the caller may keep this

        return fetch

    def wait(self) -> None:
        if not INTERPRETED:
            torch.cuda.current_stream(self.place).synchronize()
        self._waits += 1

    def release(self) -> None:
        """Give back to the driver what torch keeps of freed tensors."""
        if not INTERPRETED:
            torch.cuda.empty_cache()

    def _is_lost(self) -> bool:
        """After a fault such as a bad address, CUDA fails every later call in the process."""
        try:
            if not INTERPRETED:
                torch.cuda.current_stream(self.place).synchronize()
        except Exception:
            return True
        return False

    def _shortage(self, need: str, remedy: str, **details: int) -> OutOfMemory:
        available = self.free_bytes()
        return OutOfMemory(
            f"{self.name} has {_gibibytes(available)} free, and needs {need}; {remedy}, "
            f"or split the layers over more devices, as in --device cuda:0,cuda:1 or --device {self.name},cpu",
            **details,
            available=available,
        )


def compile_all(launches: Sequence[Launch], start_thread: Callable[[], None] | None = None) -> list[Any]:
    """Each launch's kernel. Those that Triton has not kept from an earlier run are compiled side by side."""

    def start_all() -> list[Any]:
        return [call.kernel.warmup(grid=call.grid, **call.arguments) for call in launches]

    def compile_in_threads() -> None:
        threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_COMPILERS), initializer=start_thread)
        with threads, triton.AsyncCompileMode(threads):
            start_all()

    copy_context().run(compile_in_threads)  # after an error, Triton would leave the mode on in this context
    return start_all()


def _why_torch_sees_none(index: int) -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    card = driver.card(index)
    runs = f"runs CUDA {driver.dotted(card.cuda)}" if card else "finds no GPU"
    return f"torch {torch.__version__} is for CUDA {torch.version.cuda}, and cannot start with a driver that {runs}"


@functools.cache
def _mend_interpreter() -> None:
    """Triton 3.6 takes a loop's bounds with int() of a one-element array, which numpy refuses since 2.4."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
