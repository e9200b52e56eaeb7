"""The only code that touches the pipes."""

import os
import select
import stat
import sys
from collections.abc import Callable

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.events import encode_line
from tokend.daemon.serving.outbox import Outbox
from tokend.kernels.errors import IOFailure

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
