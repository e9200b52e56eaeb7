"""Leaves out parts of two libraries' imports that only cost time. For tokend's own processes, never for a client's."""

import sys
from types import ModuleType


def import_msgspec() -> None:
    """Without typing_extensions, which it takes if that is installed, and which would be a quarter of a warm `ask`."""
    hidden = sys.modules.setdefault("typing_extensions", None) is None  # type: ignore[arg-type]
    try:
        import msgspec  # noqa: F401
    finally:
        if hidden:
            del sys.modules["typing_extensions"]


def skip_numpy_docstrings() -> None:
    """These modules only attach docstrings to numpy's C functions, and take a sixth of its import to do it."""
    for name in "numpy._core._add_newdocs", "numpy._core._add_newdocs_scalars":
        sys.modules.setdefault(name, ModuleType(name))
