"""The listening socket of `serve --listen`."""

import contextlib
import fcntl
import os
import resource
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from tokend.daemon.protocol import limits
from tokend.kernels.errors import IOFailure

# What a crowd of clients must leave to the commands of those that are in, for files, workers and results.
_SPARE_DESCRIPTORS = 32
_SPARE_ADDRESS_SPACE = 256 * limits.MIB


class UnixListener:
    """Only the owner can open it. Make it before any other thread starts, because it borrows the umask."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX)
        umask = os.umask(0o177)
        try:
            with _locked(path.parent):
                _remove_if_stale(path)
                self.socket.bind(str(path))
                self.socket.listen(socket.SOMAXCONN)
                self._identity: os.stat_result | None = path.lstat()
        except OSError as failure:
            reason = failure.strerror or failure
            raise IOFailure(f"cannot listen on {path}: {reason}; give a short path in a folder of yours") from None
        finally:
            os.umask(umask)
        self.socket.setblocking(False)

    def accept(self) -> socket.socket | None:
        """None if nobody is waiting. With no descriptor to spare, it raises OSError and the client waits on."""
        try:
            client, _ = self.socket.accept()
        except (BlockingIOError, ConnectionError):
            return None
        client.setblocking(True)
        return client

    def withdraw(self, last_words: bytes = b"") -> None:
        """Takes no more clients, and turns away those that were waiting."""
        self.unlink()
        with contextlib.suppress(OSError):
            while client := self.accept():
                turn_away(client, last_words)

    def unlink(self) -> None:
        """Removes the socket's file, unless another daemon's has taken its place."""
        identity, self._identity = self._identity, None
        with contextlib.suppress(OSError):
            if identity and os.path.samestat(identity, self.path.lstat()):
                self.path.unlink()


def has_room_for_client(num_clients: int) -> bool:
    """Within the protocol's limit and the process's. The first client is always let in."""
    from tokend.kernels.cpu.machine import address_space_left

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = limits.CLIENTS if descriptors < 0 else min(limits.CLIENTS, descriptors - _SPARE_DESCRIPTORS)
    return not num_clients or (num_clients < most and address_space_left() > _SPARE_ADDRESS_SPACE)


def turn_away(client: socket.socket, last_words: bytes) -> None:
    with client, contextlib.suppress(OSError):
        client.send(last_words, socket.MSG_DONTWAIT)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Stops two daemons from both replacing one stale socket. Anyone can lock /tmp, so the wait is limited."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for _ in range(100):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _remove_if_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise IOFailure(f"cannot listen on {path}: it exists and is not a socket; move it, or give another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            path.unlink(missing_ok=True)
            return
        except BlockingIOError:
            pass  # alive, with a full queue
    raise IOFailure(f"cannot listen on {path}: it is in use by a running daemon; connect to that, or give another path")
