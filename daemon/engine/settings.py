"""How an engine is set up, and its fixed limits."""

from pathlib import Path

from msgspec import Struct

MAX_SESSIONS = 4096
MAX_SNAPSHOTS = 4096
MAX_RUNNING = 64  # requests of each priority


class Settings(Struct, frozen=True):
    ctx: int | None = None  # by default the trained length, or what the budget can hold
    cache_bytes: int | None = None  # by default what fits the device
    cache_dir: Path | None = None  # turns on the disk cache
    disk_bytes: int | None = None  # its cap, if not the usual one
    trace: Path | None = None
    fail_fast: bool = False
