"""Lends out worker processes. They start when first needed, and end with the daemon."""

import errno
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress

from tokend.kernels.errors import IOFailure
from tokend.models.cancellation import check_cancelled
from tokend.models.sandbox.fork_server import receive_message, send_message

SPARE_WORKERS = 8  # kept idle, besides one for each that is lent out
SPARE_DESCRIPTORS = 12  # which a pool leaves to files and to other pools, for all but its first worker

_POLL_SECONDS = 0.01  # between two checks for cancellation
_PATIENCE_SECONDS = 0.1  # for a lent worker to come back, before another is forked


class WorkerDied(Exception):
    """It passed its limit of time, memory or stack."""


class Worker:
    """One thread at a time may use it. Requests may be sent ahead, and only the last one's answer is returned."""

    def __init__(self, connection: socket.socket, key: Hashable) -> None:
        self.key = key
        self.pid: int | None = None
        self.is_new = True  # it has not been lent before
        self.num_unanswered = 1  # it begins by sending its pid
        self._connection = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @property
    def is_reusable(self) -> bool:
        """Whether it is alive and idle."""
        return not self.num_unanswered and not self._readable.poll(0)

    def send(self, request: bytes) -> None:
        self.num_unanswered += 1
        with suppress(ConnectionError):  # `poll` finds it too
            send_message(self._connection, request)

    def poll(self, seconds: float) -> bytes | None:
        """The answer, if it comes in time."""
        while self._readable.poll(1000 * seconds):
            try:
                answer = receive_message(self._connection)
            except ConnectionError:
                raise WorkerDied from None
            self.num_unanswered -= 1
            if not self.num_unanswered:
                return answer
        return None

    def wait(self) -> bytes:
        while (answer := self.poll(_POLL_SECONDS)) is None:
            check_cancelled()
        return answer

    def close(self) -> None:
        # A silent socket shows that the process lives, so its pid is still its own.
        if self.pid and self.num_unanswered and not self._readable.poll(0):
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._connection.close()


class WorkerPool:
    """Workers that run `module`, which calls `fork_server.serve`. Any thread may use it.

    With `most_lent`, workers are for short jobs, so a caller waits a little for one to come back.
    """

    def __init__(self, module: str, setup: Callable[[], bytes] = bytes, most_lent: int | None = None) -> None:
        self._module, self._setup, self._most_lent = module, setup, most_lent
        self._idle: list[Worker] = []  # the longest idle first
        self._num_lent = 0
        self._changed = threading.Condition()
        self._forking = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket

    def take(self, key: Hashable = None, *, reuse: bool = True) -> Worker:
        """An idle worker that was taken with this key before, or a new one. It may wait, and can be cancelled."""
        began = time.monotonic()
        while True:
            with self._changed:
                if reuse and (worker := self._pop_idle(key)):
                    self._num_lent += 1
                    return worker
            if self._may_fork(began) and (worker := self._try_fork(key)):
                return worker
            with self._changed:
                self._changed.wait(_POLL_SECONDS)
            check_cancelled()

    def give_back(self, worker: Worker, *, keep: bool = True) -> None:
        """Never waits. A worker that is dead, or still at work, is not lent again."""
        with self._changed:
            self._num_lent -= 1
            worker.is_new = False
            if keep and worker.is_reusable:
                self._idle.append(worker)
            else:
                worker.close()
            self._keep_idle(SPARE_WORKERS + self._num_lent)
            self._changed.notify()

    def _pop_idle(self, key: Hashable) -> Worker | None:
        for worker in [worker for worker in reversed(self._idle) if worker.key == key]:
            self._idle.remove(worker)
            if worker.is_reusable:
                return worker
            worker.close()
        return None

    def _keep_idle(self, count: int) -> None:
        while len(self._idle) > count:
            self._idle.pop(0).close()

    def _may_fork(self, began: float) -> bool:
        if self._most_lent is None or not self._num_lent:
            return True
        return self._num_lent < self._most_lent and time.monotonic() - began > _PATIENCE_SECONDS

    def _try_fork(self, key: Hashable) -> Worker | None:
        """None if another thread is forking, or if the system may allow it once another worker has ended."""
        if not self._forking.acquire(blocking=False):
            return None
        was_lending = self._num_lent > 0
        try:
            worker = self._fork(key)
            with self._changed:
                self._num_lent += 1
                self._changed.notify()
            return worker
        except OSError as error:
            with self._changed:
                if not (self._idle or self._num_lent or was_lending):
                    raise IOFailure(
                        f"cannot start a process for {self._module}: {error}; check `ulimit -n`, `-u` and `-v`"
                    ) from None
                self._keep_idle(0)
            return None
        finally:
            self._forking.release()

    def _fork(self, key: Hashable) -> Worker:
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        ours, theirs = socket.socketpair()
        worker = Worker(ours, key)
        try:
            with theirs:
                # A new descriptor is the lowest that is free, so its number tells how many are in use.
                if (
                    self._num_lent
                    and 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < ours.fileno() + SPARE_DESCRIPTORS
                ):
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
            try:
                pid = int(worker.wait())
            except WorkerDied:
                raise OSError("it ended as it started") from None
            if pid < 0:
                raise OSError(-pid, os.strerror(-pid))
        except BaseException:
            worker.close()
            raise
        worker.pid = pid
        return worker

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that a terminal's Ctrl-C reaches only the daemon
            )
        weakref.finalize(self, _end, self._server)
        send_message(self._control, self._setup())  # made while the server imports


def _end(server: subprocess.Popen[bytes]) -> None:
    server.kill()
    server.wait()
