"""Files that only their owner can read, and that appear whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_PREFIX = ".tokend-"


def open_regular(path: str | Path) -> int | None:
    """A descriptor for reading, or None for a folder, FIFO or device: merely opening those can block or act."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        return None
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


@contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[int]:
    """Yields a new file, which takes the place of `path` if the block ends well."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
    descriptor = None
    try:
        descriptor = nameless = _open_nameless(folder)
        if descriptor is None:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        yield descriptor
        if durable:
            os.fsync(descriptor)
        if nameless is not None:
            os.link(f"/proc/self/fd/{nameless}", temporary, dst_dir_fd=folder)
        os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        if durable:
            with suppress(OSError):  # some file systems cannot sync a folder, and the file is in place
                os.fsync(folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise
    finally:
        if descriptor is not None:
            os.close(descriptor)
        os.close(folder)


def _open_nameless(folder: int) -> int | None:
    """Linux can write a file before it has a name, so that even a killed process leaves nothing behind."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR):
            return None
        raise
