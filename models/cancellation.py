"""Lets whoever runs a long call stop it, without a parameter in every function on the way down."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Cancelled(Exception):
    """The work is no longer wanted: it was cancelled, or has passed its deadline."""


# Set by whoever runs the call. It raises Cancelled, and may also sleep so that other threads get their share.
cancellation_check: ContextVar[Callable[[], None]] = ContextVar("cancellation_check", default=lambda: None)


def check_cancelled() -> None:
    """A loop whose length depends on a user's input calls this every few milliseconds."""
    cancellation_check.get()()


@contextmanager
def holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    """As `with lock`, for one that others may hold for long: the wait can be cancelled."""
    while not lock.acquire(timeout=0.02):
        check_cancelled()
    try:
        yield
    finally:
        lock.release()
