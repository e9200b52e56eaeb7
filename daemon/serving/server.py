"""The main thread of `serve`. It only watches, so it can end the process at once whatever the others are doing."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from tokend.daemon.config import Config
from tokend.daemon.faults import error_event
from tokend.daemon.log import log_to
from tokend.daemon.protocol.events import encode_line
from tokend.daemon.serving.daemon_io import DaemonIO, Stderr
from tokend.daemon.serving.lifecycle import Lifecycle
from tokend.kernels.errors import IOFailure

if TYPE_CHECKING:
    import socket

    from tokend.daemon.service import BaseService
    from tokend.daemon.serving.connection import Connection
    from tokend.daemon.serving.unix_socket import UnixListener

COMMAND_FAILED = 1
CANNOT_START = 2
READER_GONE = 128 + signal.SIGPIPE

_BOTH_WAYS = 2  # socket.SHUT_RDWR; stdio does without the time that importing `socket` takes
_PARTING_SECONDS = 0.3  # for last words, to a reader that may never take them
_STALLED_SECONDS = 5.0  # after which a socket client, or stderr, that takes nothing no longer holds up a shutdown
_CROWDED_SECONDS = 0.1  # after which a daemon that had no room for another client tries again
_HINT = """tokend: reading commands from the terminal, one JSON object a line. Once "ready" appears, try:
    {"op":"generate","messages":[{"role":"user","content":"What is the capital of France?"}]}
Ctrl-D ends it. For plain text in and out, use: tokend ask "your question\""""


class Server:
    def __init__(self) -> None:
        self._listener: UnixListener | None = None
        self._stdio = DaemonIO.claim_stdio()
        self._stderr = Stderr()
        log_to(self._stderr)
        self._lifecycle = Lifecycle(self._notify)
        self._follows = _is_follower()
        if self._follows:
            self._stdio.outbox.abandon()  # ranks share stdout, and only rank 0 speaks on it
        self._service: BaseService | None = None
        self._connections: dict[Connection, socket.socket | None] = {}
        self._accepting = False  # while it is not, new clients wait in the socket's queue
        self._draining = False
        self._ended = threading.Event()
        self._aborting = threading.Lock()
        self._idle_since = 0.0
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
        for number in (signal.SIGTERM, signal.SIGINT, *hangup):
            signal.signal(number, lambda number, _: self._exit(128 + number))

    def run(self, config: Config) -> NoReturn:
        try:
            config.check()
            if self._follows:
                self._follow(config)
            if config.listen is not None:
                from tokend.daemon.serving.unix_socket import UnixListener

                self._listener = UnixListener(config.listen)
            elif os.isatty(self._stdio.reading):
                print(_HINT, file=sys.stderr)
            threading.Thread(target=self._load_and_run, args=(config,), name="engine", daemon=True).start()
            self._watch(config.idle_exit)
        except Exception as failure:
            self.abort(failure)

    def abort(self, failure: BaseException) -> NoReturn:
        """Tells every client why the daemon cannot start or go on, and exits. Any thread may call it."""
        self._aborting.acquire()
        event = error_event(failure)
        logging.getLogger(__name__).error("%s: %s", event.code, event.message)
        connections = list(self._connections)
        for connection in connections:
            connection.fail_all(failure)
        streams = {self._stdio, *(connection.io for connection in connections)}
        if self._listener is not None:
            self._listener.withdraw(encode_line(event))
        deadline = time.monotonic() + _PARTING_SECONDS
        for stream in streams:
            stream.send(event)
        for stream in streams:
            stream.outbox.flush(deadline - time.monotonic())
        self._exit(COMMAND_FAILED if self._service else CANNOT_START)

    def _exit(self, status: int) -> NoReturn:
        """Skips the interpreter's teardown, which is slow and cannot stop a thread that is in native code."""
        if self._listener is not None:
            self._listener.unlink()
        self._stderr.outbox.flush(_PARTING_SECONDS)
        os._exit(status)

    def _follow(self, config: Config) -> NoReturn:
        def follow() -> None:
            try:
                from tokend.daemon.startup import follow_leader

                follow_leader(config, self.abort)
            except BaseException as failure:
                self.abort(failure)
            self._exit(0)

        threading.Thread(target=follow, name="shard", daemon=True).start()
        while True:
            os.read(self._woken, 4096)  # signals are handled here

    def _notify(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _load_and_run(self, config: Config) -> None:
        try:
            from tokend.daemon.startup import close_service, open_service

            service = open_service(config, self.abort)
            self._idle_since = time.monotonic()
            if self._listener is None:
                self._connect(self._stdio, service, None)
            else:
                self._stdio.send(service.ready)
            self._service = service
            self._notify()
            service.engine.run()
            close_service(service)
            for connection in list(self._connections):
                connection.take_leave()
        except BaseException as failure:
            self.abort(failure)
        self._ended.set()
        self._notify()

    def _watch(self, idle_exit: float | None) -> NoReturn:
        while not self._ended.is_set():
            timeout = self._review(self._service, idle_exit) if self._service else None
            events = self._wait(timeout)
            if self._woken in events:
                os.read(self._woken, 4096)
            if self._listener is None and (self._stdio.writing in events or self._stdio.outbox.lost):
                self._lose_stdout()
            for connection, client in list(self._connections.items()):
                if client is not None and (client.fileno() in events or self._is_lost(connection)):
                    connection.hang_up()
                    with contextlib.suppress(OSError):
                        client.shutdown(_BOTH_WAYS)  # wakes the threads that are blocked on it
        self._stderr.outbox.flush(_STALLED_SECONDS)
        self._exit(COMMAND_FAILED if self._lifecycle.any_error else 0)

    def _review(self, service: BaseService, idle_exit: float | None) -> float | None:
        """Acts on what has changed. Returns the seconds until the next look, if one is due whatever happens."""
        for connection, client in list(self._connections.items()):
            if connection.finished and client is None:
                self._lifecycle.stop()
            elif connection.finished and client is not None:
                del self._connections[connection]
                connection.io.outbox.abandon()
                client.close()
                self._idle_since = time.monotonic()
        if not self._lifecycle.stopping:
            self._accepting = self._listener is not None and self._accept(self._listener, service)
            if self._listener is not None and not self._accepting:
                return _CROWDED_SECONDS
            if idle_exit is None or self._connections:
                return None
            if (left := self._idle_since + idle_exit - time.monotonic()) > 0:
                return min(left, 3600)
            self._lifecycle.stop()
        if self._listener is not None:
            self._listener.withdraw()
        if not self._draining and not any(connection.busy for connection in self._connections):
            self._draining = True
            service.engine.drain()
        return 1.0 if self._listener else None

    def _accept(self, listener: UnixListener, service: BaseService) -> bool:
        """Takes in the clients that wait. Returns whether there is room for more."""
        from tokend.daemon.serving.unix_socket import has_room_for_client, turn_away

        while has_room_for_client(len(self._connections)):
            try:
                client = listener.accept()
            except OSError:
                return False
            if client is None:
                return True
            try:
                self._connect(DaemonIO(client.fileno(), client.fileno()), service, client)
            except (RuntimeError, MemoryError):
                refusal = IOFailure(
                    "the daemon cannot start a thread for another client; try again once some have left"
                )
                turn_away(client, encode_line(error_event(refusal)))
        return False

    def _connect(self, io: DaemonIO, service: BaseService, client: socket.socket | None) -> None:
        from tokend.daemon.serving.connection import Connection

        connection = Connection(io, service, self._lifecycle)
        self._connections[connection] = client
        try:
            connection.start()
        except BaseException:
            del self._connections[connection]
            if client is not None:
                io.outbox.abandon()
            raise

    def _wait(self, timeout: float | None) -> set[int]:
        """Returns the descriptors that woke it. One registered for no event still reports a hang-up."""
        poll = select.poll()
        poll.register(self._woken, select.POLLIN)
        if self._listener is None:
            if self._stdio.can_hang_up:
                poll.register(self._stdio.writing, 0)
        else:
            if self._accepting and not self._lifecycle.stopping:
                poll.register(self._listener.socket, select.POLLIN)
            for connection in self._connections:
                if not connection.io.outbox.lost:
                    poll.register(connection.io.writing, 0)
        return {descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)}

    def _is_lost(self, connection: Connection) -> bool:
        outbox = connection.io.outbox
        return outbox.lost or (self._lifecycle.stopping and outbox.stalled_for() > _STALLED_SECONDS)

    def _lose_stdout(self) -> None:
        if (failure := self._stdio.outbox.failure) and not isinstance(failure, ConnectionError):
            self.abort(IOFailure(f"cannot write to stdout: {failure.strerror}"))
        # A reader that left after the last answer of a daemon that was ending anyway has missed nothing.
        if not (self._draining and self._ended.wait(_PARTING_SECONDS)) or self._stdio.outbox.lost:
            self._exit(READER_GONE)


def _is_follower() -> bool:
    if "RANK" not in os.environ:
        return False  # the usual case, settled without importing numpy before signals are handled
    from tokend.kernels.devices import host_rank

    return bool(host_rank())
