"""How an engine is set up, and its fixed limits."""

from pathlib import Path

from msgspec import Struct

from tokend.kernels.backend import Backend
from tokend.models.load import Model

MAX_SESSIONS = 4096
MAX_SNAPSHOTS = 4096


class DraftModel(Struct, frozen=True):
    """A smaller model with the same vocabulary, on a backend of its own."""

    model: Model
    backend: Backend


class Settings(Struct, frozen=True):
    ctx: int | None = None  # by default the trained length, or what the budget can hold
    cache_bytes: int | None = None  # by default what fits the device
    cache_dir: Path | None = None  # turns on the disk cache
    disk_bytes: int = 8 << 30  # the disk cache's cap
    trace: Path | None = None
    fail_fast: bool = False
    draft: DraftModel | None = None
