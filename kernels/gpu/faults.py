"""How a GPU's failures reach users. It imports no torch, since that import is one of the things that can fail."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokend.kernels.errors import TokendError, Unsupported

_CAUSE_CHARS = 300

# A daemon sets it once it has loaded. It is called, on any thread, when a fault has spoilt the process's CUDA context.
on_lost: Callable[[TokendError], None] | None = None


class GpuFailure(Unsupported):
    """The card, its driver, torch, Triton or a kernel is at fault: neither the model's file nor the command."""

    def __init__(self, device: str, cause: str) -> None:
        super().__init__(f"--device {device} cannot be used: {cause}; --device cpu needs no GPU")
        self.cause = cause


def summary(error: BaseException) -> str:
    """One line. Triton's errors quote a kernel's source and end in the reason, and torch's begin with it."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ... ".join(dict.fromkeys(line[:_CAUSE_CHARS] for line in lines[:1] + lines[-1:]))
    return f"{type(error).__name__}: {text}"


@contextmanager
def blaming(device: str) -> Iterator[None]:
    try:
        yield
    except TokendError:
        raise
    except Exception as error:
        raise GpuFailure(device, summary(error)) from error
