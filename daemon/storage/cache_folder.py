"""The disk cache's files: private, capped in size, and shared by any number of daemons."""

import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tokend.daemon.storage.private_files import TEMPORARY_PREFIX, replacing

_SHELF = re.compile(r"[0-9a-f]{16}")
_ENTRY = re.compile(rf"[0-9a-f]{{32}}\.(full|window|end|rows|replies)|{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{16}}")
_KEPT_SHARE = 0.9  # evicting goes this far below the cap, so that the scan it needs is rare


class CacheFolder:
    """One shelf of entries, under a cap that all the shelves share. A file's time of change is its last use."""

    def __init__(self, folder: Path, shelf: str, cap: int) -> None:
        self._root = folder / "tokend-state"
        self._shelf = self._root / shelf
        self._cap = cap
        self._trusted = False
        self.room = int(cap * _KEPT_SHARE)  # the most that is sure to stay after an eviction

    def prepare(self) -> None:
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        found = self._root.lstat()
        self._trusted = found.st_uid == os.geteuid()
        if not self._trusted:
            raise PermissionError(f"{self._root} belongs to another user")
        if found.st_mode & 0o077:
            self._root.chmod(0o700)

    def in_use(self) -> bool:
        return self._trusted and os.access(self._shelf, os.F_OK)

    def path(self, name: str) -> str:
        return f"{self._shelf}/{name}"

    def has(self, name: str) -> bool:
        return os.access(self.path(name), os.F_OK)

    def newest_first(self, suffix: str) -> list[str]:
        """The names of this shelf's entries of one kind."""
        found = sorted(_entries(self._shelf), reverse=True)
        return [os.path.basename(path) for _, _, path in found if path.endswith(suffix)]

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path(name))

    def touch(self, names: Sequence[str]) -> None:
        """Marks them as used, the first most recently, so that a context is evicted from its end."""
        now = time.time_ns()
        for age, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path(name), ns=(now, now - 1000 * age))

    @contextmanager
    def adding(self, name: str, size: int) -> Iterator[int]:
        """Yields a file to write `size` bytes to. It is not synced: a crash can only leave a damaged entry."""
        self.prepare()
        self._shelf.mkdir(0o700, exist_ok=True)
        with ExitStack() as until_named, replacing(self._shelf / name, durable=False) as descriptor:
            yield descriptor
            until_named.enter_context(self._making_room(size))
        self.touch([name])  # the file system's own clock lags

    @contextmanager
    def _making_room(self, size: int) -> Iterator[None]:
        """The daemons keep one running total. Removals and failed writes leave it high until the next scan.

        The entry must get its name within the block, or another daemon's scan could miss it and count too little.
        """
        total = os.open(self._root / "bytes", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(total, fcntl.LOCK_EX)
            digits = os.pread(total, 20, 0)
            known = len(digits) == 20 and digits.isdigit()
            used = int(digits) if known and int(digits) + size <= self._cap else self._evict(size)
            os.pwrite(total, b"%020d" % (used + size), 0)
            yield
        finally:
            os.close(total)

    def _evict(self, size: int) -> int:
        """Returns the bytes left in use."""
        entries = sorted(self._scan(), reverse=True)
        used = sum(entry_size for _, entry_size, _ in entries)
        while entries and used + size > self.room:
            _, entry_size, path = entries.pop()
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= entry_size
        return used

    def _scan(self) -> Iterator[tuple[int, int, str]]:
        for shelf in filter(_SHELF.fullmatch, os.listdir(self._root)):
            yield from _entries(self._root / shelf)


def _entries(shelf: Path) -> Iterator[tuple[int, int, str]]:
    """Time, size and path of each file that a daemon wrote. Any other file is left alone."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(shelf) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path
