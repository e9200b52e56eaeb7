"""Lets whoever runs a long call stop it, without a parameter in every function on the way down."""

from collections.abc import Callable
from contextvars import ContextVar


class Cancelled(Exception):
    """The work is no longer wanted: it was cancelled, or has passed its deadline."""


# Set by whoever runs the call. It raises Cancelled, and may also sleep so that other threads get their share.
cancellation_check: ContextVar[Callable[[], None]] = ContextVar("cancellation_check", default=lambda: None)


def check_cancelled() -> None:
    """A loop whose length depends on a user's input calls this every few milliseconds."""
    cancellation_check.get()()
