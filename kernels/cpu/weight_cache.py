"""The folder of packed weights, which daemons map and so share. It is private, capped, and can be deleted at any time.

An entry holds weights of one model file, and then a trailer. Its name has three digests: of that file's identity and
times, of which weights it holds and where, and of the build that packed them. A daemon has an exclusive `flock` on an
entry while it writes it, and a shared one while it has it mapped.

Waiting for the disk would slow a first start by seconds. So an entry is at first believed only until the machine
restarts, as the page cache holds what the disk may not. It is synced later, and is then marked by being made read-only.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator

import xxhash
from msgspec import Struct

DEFAULT_CAP = 32 << 30
SPARED_DISK_BYTES = 4 << 30  # or a tenth of a small disk
SYNC_AFTER_SECONDS = 60  # Linux has written it by then, so the sync is short. A process cannot exit during one
STALLED_SECONDS = 20  # after which a daemon that has written nothing more is no longer waited for
BOOT_ID = "/proc/sys/kernel/random/boot_id"

_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}-[0-9a-f]{16}")
# The entry's time of modification, which any later write would change; the boot that wrote it; the model's path.
_TRAILER = struct.Struct("<q40s4096s")
_UNREADABLE = FileNotFoundError, PermissionError  # such an entry counts as damaged

Fill = Callable[[int], None]  # writes the weights to a descriptor


class Entry(Struct, frozen=True):
    path: str
    size: int
    last_use: int
    source: str | None  # the model's file. None if the entry is unfinished or damaged

    @property
    def orphaned(self) -> bool:
        """Whether its model's file has gone or changed."""
        with contextlib.suppress(OSError):
            return self.source is None or not os.path.basename(self.path).startswith(identity(os.stat(self.source)))
        return True


def identity(status: os.stat_result) -> str:
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_128_hexdigest(repr(fields).encode())


def entry_name(source: os.stat_result, layout: bytes, build: memoryview) -> str:
    return f"{identity(source)}-{xxhash.xxh3_128_hexdigest(layout)}-{xxhash.xxh3_64_hexdigest(build)}"


class WeightCache:
    """Every failure is an OSError, whose `strerror` names the cause. With a cap of 0, it is turned off."""

    def __init__(self, folder: str, cap: int = DEFAULT_CAP) -> None:
        self.folder, self.cap = folder, cap

    def open(self, name: str, size: int, source: str, fill: Fill) -> int:
        """A descriptor of the entry, which is written first if need be. It is in use until that is closed."""
        self._prepare()
        path = os.path.join(self.folder, name)
        while (descriptor := _open_sound(path, size)) is None:
            with contextlib.ExitStack() as on_failure:
                with _opened(self.folder, os.O_RDONLY) as folder:
                    fcntl.flock(folder, fcntl.LOCK_EX)
                    if not self._make_room(path, size + _TRAILER.size):
                        continue
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    on_failure.callback(os.close, descriptor)
                    on_failure.callback(_remove, path)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    os.ftruncate(descriptor, size + _TRAILER.size)  # from now on it counts towards the cap
                fill(descriptor)
                _seal(descriptor, size, source)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                on_failure.pop_all()
                break
        _sync_later(path, os.fstat(descriptor))
        return descriptor

    def temporary(self, size: int, fill: Fill) -> int:
        """A descriptor of a file with no name, for weights that fit neither in memory nor under the cap."""
        import tempfile

        self._prepare()
        if size > self._disk_room():
            raise _no_room(size)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            fill(file.fileno())
            return os.dup(file.fileno())

    def entries(self) -> list[Entry]:
        """The least recently used comes first."""
        found = []
        for name in filter(_NAME.fullmatch, os.listdir(self.folder) if os.path.isdir(self.folder) else ()):
            with contextlib.suppress(FileNotFoundError):
                status, source = os.lstat(path := os.path.join(self.folder, name)), None
                if stat.S_ISDIR(status.st_mode):  # no daemon made it, so it is neither read nor evicted
                    continue
                with contextlib.suppress(*_UNREADABLE), _opened(path) as descriptor:
                    source = _source(descriptor)
                found.append(Entry(path, status.st_size, status.st_ctime_ns, source))
        return sorted(found, key=lambda entry: entry.last_use)

    def _prepare(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        status = os.stat(self.folder)
        if status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user")
        if status.st_mode & 0o077:
            os.chmod(self.folder, 0o700)

    def _disk_room(self) -> int:
        disk = os.statvfs(self.folder)
        return disk.f_bavail * disk.f_frsize - min(SPARED_DISK_BYTES, disk.f_blocks * disk.f_frsize // 10)

    def _make_room(self, path: str, size: int) -> bool:
        """False if another daemon has begun or finished this very entry. Nothing that is in use is evicted."""
        used, idle = 0, []
        for entry in self.entries():
            if entry.path == path:
                if _is_locked(path, fcntl.LOCK_SH) or (entry.source and entry.size == size):
                    return False
                _remove(path)
            elif _is_locked(entry.path, fcntl.LOCK_EX):
                used += entry.size
            elif entry.orphaned or entry.path.rpartition("-")[0] == path.rpartition("-")[0]:  # or an earlier build's
                _remove(entry.path)
            else:
                idle.append(entry)
        if used + size > self.cap:
            raise OSError(errno.EDQUOT, f"{size:,} more bytes would pass its cap; raise --weight-cache-bytes")
        evictable = sum(entry.size for entry in idle)
        excess = max(used + evictable + size - self.cap, size - self._disk_room())
        if excess > evictable:
            raise _no_room(size)
        for entry in idle:
            if excess > 0:
                _remove(entry.path)
                excess -= entry.size
        return True


def _no_room(size: int) -> OSError:
    return OSError(errno.ENOSPC, f"{size:,} more bytes would leave its disk nearly full")


@contextlib.contextmanager
def _opened(path: str, flags: int = os.O_RDONLY | os.O_NONBLOCK) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _try_lock(descriptor: int, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False


def _is_locked(path: str, against: int) -> bool:
    with contextlib.suppress(*_UNREADABLE), _opened(path) as descriptor:
        return not _try_lock(descriptor, against)
    return False


def _open_sound(path: str, size: int) -> int | None:
    """None if the entry is absent or damaged. It waits for a daemon that is writing it."""
    with contextlib.suppress(*_UNREADABLE), _opened(path) as descriptor:
        written, deadline = 0, 0.0
        while not _try_lock(descriptor, fcntl.LOCK_SH):
            if (latest := os.fstat(descriptor).st_mtime_ns) != written:
                written, deadline = latest, time.monotonic() + STALLED_SECONDS
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, "another daemon began to write them, and has stalled")
            time.sleep(0.01)
        status = os.fstat(descriptor)
        if status.st_size == size + _TRAILER.size and _source(descriptor):
            with contextlib.suppress(OSError):  # a read-only disk
                os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))  # its ctime is its last use
            return os.dup(descriptor)
    return None


def _this_boot() -> bytes:
    """Empty where the system does not say."""
    with contextlib.suppress(OSError), open(BOOT_ID, "rb") as file:
        return file.read().strip()
    return b""


def _is_synced(status: os.stat_result) -> bool:
    return not status.st_mode & stat.S_IWUSR


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    os.fchmod(descriptor, stat.S_IRUSR)


def _seal(descriptor: int, size: int, source: str) -> None:
    modified = (int(time.time()) // 2 - 1) * 2  # in the past, and a time that any file system can store
    write_all(descriptor, memoryview(_TRAILER.pack(modified, _this_boot(), os.fsencode(source))), size)
    os.utime(descriptor, (modified, modified))
    if not _this_boot():
        _sync(descriptor)


def _source(descriptor: int) -> str | None:
    """The model's path, if the entry is whole, unchanged since, and cannot have lost pages to a power cut."""
    status = os.fstat(descriptor)
    trailer = os.pread(descriptor, _TRAILER.size, max(0, status.st_size - _TRAILER.size))
    if len(trailer) < _TRAILER.size:
        return None
    modified, boot, source = _TRAILER.unpack(trailer)
    intact = _is_synced(status) or boot.rstrip(b"\0") == (_this_boot() or None)
    return os.fsdecode(source.rstrip(b"\0")) if intact and status.st_mtime_ns == modified * 10**9 else None


def _sync_later(path: str, status: os.stat_result) -> None:
    def sync() -> None:
        with contextlib.suppress(OSError), _opened(path) as descriptor:
            if _source(descriptor):
                try:
                    _sync(descriptor)
                except OSError:
                    _remove(path)  # the disk did not take it all

    if not _is_synced(status):
        timer = threading.Timer(status.st_mtime + SYNC_AFTER_SECONDS - time.time(), sync)
        timer.daemon = True
        timer.start()


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
