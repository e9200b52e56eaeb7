"""The only code that touches the pipes. No caller ever waits for a reader."""

import contextlib
import os
import select
import stat
import sys
import threading
import time
from collections.abc import Callable

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.events import encode_line
from tokend.kernels.errors import IOFailure

_WRITE_BYTES = 1 << 16


class Outbox:
    """A short write goes out on the caller's thread if there is room, so most tokens cost no hand-off of the GIL.

    The rest waits for a writer thread. The descriptor stays blocking, because other processes may share that flag.
    `on_change` is called, with no lock held, when waiting bytes have been written or the reader is found gone.
    The writer starts now, since a process at its limit of threads could not start one in the middle of an answer.
    """

    def __init__(self, descriptor: int, on_change: Callable[[], None] = lambda: None) -> None:
        self.lost = False
        self.failure: OSError | None = None  # of the write that lost the reader
        self._descriptor = descriptor
        self._on_change = on_change
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._writing = False  # bytes wait, or the writer is in a call on the descriptor
        self._is_corked = False
        self._held = b""  # while it is corked
        self._last_progress = 0.0
        self._room = select.poll()
        self._room.register(descriptor, select.POLLOUT)
        threading.Thread(target=self._write_waiting, name="writer", daemon=True).start()

    @property
    def unsent(self) -> int:
        return len(self._waiting)

    def stalled_for(self) -> float:
        """Seconds for which bytes have waited with none taken."""
        return time.monotonic() - self._last_progress if self._waiting else 0.0

    def cork(self) -> None:
        """Holds what `send_soon` gets, up to PIPE_BUF bytes, until the first `uncork` or `send`.

        Only one thread may call `cork`, `uncork` and `send_soon`.
        """
        self._is_corked = True

    def uncork(self) -> None:
        self._is_corked = False
        if self._held:
            self.send(b"")

    def send_soon(self, data: bytes) -> None:
        if not self._is_corked:
            self.send(data)
            return
        with self._changed:
            if len(self._held) + len(data) > select.PIPE_BUF:  # a longer write would be left to the writer thread
                self.send(b"")
            self._held += data

    def send(self, data: bytes) -> None:
        with self._changed:
            data, self._held = self._held + data, b""
            if self.lost or not data:
                return
            if not self._writing and len(data) <= select.PIPE_BUF and self._room.poll(0):
                with contextlib.suppress(OSError):  # the writer thread meets the same error, and deals with it
                    data = data[os.write(self._descriptor, data) :]
            self._waiting += data
            if data and not self._writing:
                self._writing = True
                self._last_progress = time.monotonic()
                self._changed.notify_all()

    def abandon(self) -> None:
        """Forget what waits, and all that is sent from now on. The writer then ends."""
        with self._changed:
            self.lost = True
            self._waiting.clear()
            self._changed.notify_all()

    def flush(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._writing, timeout)

    def _write_waiting(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._writing or self.lost)
                if not self._writing:
                    return
                chunk = self._waiting[:_WRITE_BYTES]
            written = self._write(chunk)
            with self._changed:
                del self._waiting[:written]
                self._last_progress = time.monotonic()
                self._writing = bool(self._waiting)
                self._changed.notify_all()
            self._on_change()

    def _write(self, chunk: bytearray) -> int:
        try:
            return os.write(self._descriptor, chunk)
        except BlockingIOError:  # whoever opened the descriptor made it non-blocking
            self._room.poll()
        except OSError as failure:
            self.failure = failure
            self.abandon()
        return 0


_READ_BYTES = 1 << 16


class DaemonIO:
    """One client's stream: bytes of commands in, events out."""

    def __init__(self, reading: int, writing: int) -> None:
        self.reading = reading
        self.writing = writing
        self.on_change: Callable[[], None] = lambda: None  # as for an Outbox
        self.outbox = Outbox(writing, lambda: self.on_change())

    @classmethod
    def claim_stdio(cls) -> "DaemonIO":
        """Moves the stream to private descriptors, so that whatever else writes to descriptor 1 reaches stderr."""
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass  # a standard descriptor was closed, and the next file opened must not become it
        reading, writing = os.dup(0), os.dup(1)
        os.dup2(spare, 0)
        os.dup2(2, 1)
        os.close(spare)
        sys.stdout = sys.stderr
        return cls(reading, writing)

    @property
    def can_hang_up(self) -> bool:
        """Whether polling `writing` tells when its reader has gone."""
        mode = os.fstat(self.writing).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    def read(self) -> bytes:
        """Waits for some bytes. Empty at the end."""
        while True:
            try:
                return os.read(self.reading, _READ_BYTES)
            except BlockingIOError:
                readable = select.poll()
                readable.register(self.reading, select.POLLIN)
                readable.poll()
            except ConnectionError:
                return b""
            except OSError as failure:
                raise IOFailure(f"cannot read commands: {failure.strerror}; give stdin a pipe or a file") from None

    def send(self, event: object) -> None:
        self.outbox.send(encode_line(event))


class Stderr:
    """The daemon's log goes here. If nobody reads it, lines are dropped, so that the engine never waits on it."""

    def __init__(self) -> None:
        self.outbox = Outbox(2)

    def write(self, text: str) -> None:
        if self.outbox.unsent < limits.MIB:
            self.outbox.send(text.encode())
