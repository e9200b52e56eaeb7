"""Where tokend keeps what it can make again: converted models, packed weights, fingerprints and `ask`'s prompts."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

_USERS_CACHE = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"


def cache_path(*names: str) -> str:
    """Under `TOKEND_CACHE`, or the user's cache. It may not exist yet: whoever writes there creates it.

    A warm `ask` needs it, and importing pathlib and platformdirs would add a tenth to its time.
    """
    chosen = os.path.expanduser(os.environ.get("TOKEND_CACHE", ""))
    return os.path.abspath(os.path.join(chosen or users_folder("XDG_CACHE_HOME", _USERS_CACHE), *names))


def weights_folder() -> str:
    return cache_path("weights")


def cache_folder() -> Path:
    from pathlib import Path

    return Path(cache_path())


def users_folder(variable: str, default: str) -> str:
    """tokend's part of one of the XDG base folders, whose specification says to ignore a relative path."""
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "tokend")
