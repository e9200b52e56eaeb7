"""A GPU, or the host's memory where Triton's interpreter stands in for one."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton

from tokend.kernels.errors import OutOfMemory, Unsupported

INTERPRETED: bool = triton.knobs.runtime.interpret

_KERNELS_VERSION = 1  # raise it with any change to a kernel's rounding
_OLDEST_CAPABILITY = (8, 0)
_INTERPRETER_FREE_BYTES = 4 << 30
_INTERPRETER_SHARED_BYTES = 227 << 10


class Device:
    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}" if index else "cuda"
        if INTERPRETED:
            _mend_interpreter()
            self.place = torch.device("cpu")
            self.shared_bytes = _INTERPRETER_SHARED_BYTES
            self.arithmetic = f"cuda-{_KERNELS_VERSION}-interpreter"
            return
        if not torch.cuda.is_available():
            raise Unsupported(
                f"--device {self.name}: torch {torch.__version__} finds no NVIDIA GPU; "
                "check the driver and that torch is a CUDA build, or use --device cpu"
            )
        if index >= torch.cuda.device_count():
            raise Unsupported(f"--device {self.name}: the GPUs here are numbered 0 to {torch.cuda.device_count() - 1}")
        gpu = torch.cuda.get_device_properties(index)
        if (gpu.major, gpu.minor) < _OLDEST_CAPABILITY:
            raise Unsupported(
                f"--device {self.name}: the {gpu.name} has compute capability {gpu.major}.{gpu.minor}, "
                "and the kernels need 8.0 or more; use --device cpu"
            )
        self.place = torch.device("cuda", index)
        self.shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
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

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quicker way to repeat `work`, which must only launch kernels that have run before. It is not run now."""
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

    def wait(self) -> None:
        if not INTERPRETED:
            torch.cuda.current_stream(self.place).synchronize()

    def release(self) -> None:
        """Give back to the driver what torch keeps of freed tensors."""
        if not INTERPRETED:
            torch.cuda.empty_cache()

    def _shortage(self, need: str, remedy: str, **details: int) -> OutOfMemory:
        available = self.free_bytes()
        return OutOfMemory(
            f"{self.name} has {_gibibytes(available)} free, and needs {need}; {remedy}, "
            f"or split the layers over more devices, as in --device cuda:0,cuda:1 or --device {self.name},cpu",
            **details,
            available=available,
        )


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
