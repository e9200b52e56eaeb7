"""tokend's public Python API, which is a client of the daemon. docs/python.md describes it.

A name that the docs do not offer is private, and may change in any release.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would slow every command's start
if TYPE_CHECKING:
    from tokend.daemon.async_client import AsyncClient, AsyncReply
    from tokend.daemon.client import Client, Disconnected, Reply
    from tokend.daemon.protocol import commands, events
    from tokend.kernels import errors

__all__ = ["AsyncClient", "AsyncReply", "Client", "Disconnected", "Reply", "commands", "errors", "events"]

_MODULES = {
    "commands": "tokend.daemon.protocol.commands",
    "events": "tokend.daemon.protocol.events",
    "errors": "tokend.kernels.errors",
}


def __getattr__(name: str) -> object:
    """Imports each name when it is first used, because every `tokend` command runs this file."""
    if name in _MODULES:
        return import_module(_MODULES[name])
    if name in __all__:
        module = "tokend.daemon.async_client" if name.startswith("Async") else "tokend.daemon.client"
        return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
