"""The main thread of `serve`. It only watches, so it can end the process at once whatever the others are doing."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from tokend.daemon.protocol import limits
from tokend.daemon.serving.daemon_io import DaemonIO, Log
from tokend.daemon.serving.failures import error_event
from tokend.daemon.serving.options import ServeOptions
from tokend.kernels.errors import IOFailure

if TYPE_CHECKING:
    import socket

    from tokend.daemon.serving.connection import Connection
    from tokend.daemon.serving.service import Service
    from tokend.daemon.serving.unix_socket import UnixListener

COMMAND_FAILED = 1
CANNOT_START = 2
READER_GONE = 128 + signal.SIGPIPE

_BOTH_WAYS = 2  # socket.SHUT_RDWR; stdio does without the time that importing `socket` takes
_PARTING_SECONDS = 0.3  # for last words, to a reader that may never take them
_STALLED_SECONDS = 5.0  # after which a socket client, or stderr, that takes nothing no longer holds up a shutdown
_HINT = """tokend: reading commands from the terminal, one JSON object a line. Once "ready" appears, try:
    {"op":"generate","messages":[{"role":"user","content":"What is the capital of France?"}]}
Ctrl-D ends it. For plain text in and out, use: tokend ask "your question\""""


class Server:
    def __init__(self) -> None:
        self._listener: UnixListener | None = None
        self._stdio = DaemonIO.claim_stdio()
        self._log = Log()
        self._follows = _is_follower()
        if self._follows:
            self._stdio.outbox.abandon()  # ranks share stdout, and only rank 0 speaks on it
        self._service: Service | None = None
        self._connections: dict[Connection, socket.socket | None] = {}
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

    def run(self, options: ServeOptions) -> NoReturn:
        try:
            options.check()
            if self._follows:
                self._follow(options)
            if options.listen is not None:
                from tokend.daemon.serving.unix_socket import UnixListener

                self._listener = UnixListener(options.listen)
            elif os.isatty(self._stdio.reading):
                print(_HINT, file=sys.stderr)
            threading.Thread(target=self._load_and_run, args=(options,), name="engine", daemon=True).start()
            self._watch(options.idle_exit)
        except Exception as failure:
            self.abort(failure)

    def abort(self, failure: BaseException) -> NoReturn:
        """Tells every client why the daemon cannot start or go on, and exits. Any thread may call it."""
        self._aborting.acquire()
        event = error_event(failure)
        self._log.write(f"{event.code}: {event.message}")
        connections = list(self._connections)
        for connection in connections:
            connection.fail_all(failure)
        streams = {self._stdio, *(connection.io for connection in connections)}
        waiting = self._listener.withdraw() if self._listener else []
        streams.update(DaemonIO(client.fileno(), client.fileno()) for client in waiting)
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
        self._log.flush(_PARTING_SECONDS)
        os._exit(status)

    def _follow(self, options: ServeOptions) -> NoReturn:
        def follow() -> None:
            try:
                from tokend.daemon.serving.startup import follow_leader

                follow_leader(options)
            except BaseException as failure:
                self.abort(failure)
            self._exit(0)

        threading.Thread(target=follow, name="shard", daemon=True).start()
        while True:
            os.read(self._woken, 4096)  # signals are handled here

    def _notify(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _load_and_run(self, options: ServeOptions) -> None:
        try:
            from tokend.daemon.serving.startup import start_service

            with start_service(options, self._log, self._notify, self.abort) as service:
                self._idle_since = time.monotonic()
                if self._listener is None:
                    self._connect(self._stdio, service, None)
                else:
                    self._stdio.send(service.ready)
                self._service = service
                self._notify()
                service.engine.run()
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
        self._log.flush(_STALLED_SECONDS)
        self._exit(COMMAND_FAILED if self._service and self._service.any_error else 0)

    def _review(self, service: Service, idle_exit: float | None) -> float | None:
        """Acts on what has changed. Returns the seconds until the next look, if one is due whatever happens."""
        for connection, client in list(self._connections.items()):
            if connection.finished and client is None:
                service.stop()
            elif connection.finished and client is not None:
                del self._connections[connection]
                client.close()
                self._idle_since = time.monotonic()
        if not service.stopping:
            self._accept(service)
            if idle_exit is None or self._connections:
                return None
            if (left := self._idle_since + idle_exit - time.monotonic()) > 0:
                return min(left, 3600)
            service.stop()
        if self._listener is not None:
            for client in self._listener.withdraw():
                client.close()
        if not self._draining and not any(connection.busy for connection in self._connections):
            self._draining = True
            service.engine.drain()
        return 1.0 if self._listener else None

    def _accept(self, service: Service) -> None:
        while self._listener and self._accepting and (client := self._listener.accept()):
            self._connect(DaemonIO(client.fileno(), client.fileno()), service, client)

    @property
    def _accepting(self) -> bool:
        """While it is not, new clients wait in the socket's queue."""
        return self._service is not None and not self._service.stopping and len(self._connections) < limits.CLIENTS

    def _connect(self, io: DaemonIO, service: Service, client: socket.socket | None) -> None:
        from tokend.daemon.serving.connection import Connection

        connection = Connection(io, service)
        self._connections[connection] = client
        connection.start()

    def _wait(self, timeout: float | None) -> set[int]:
        """Returns the descriptors that woke it. One registered for no event still reports a hang-up."""
        poll = select.poll()
        poll.register(self._woken, select.POLLIN)
        if self._listener is None:
            if self._stdio.can_hang_up:
                poll.register(self._stdio.writing, 0)
        else:
            if self._accepting:
                poll.register(self._listener.socket, select.POLLIN)
            for connection in self._connections:
                if not connection.io.outbox.lost:
                    poll.register(connection.io.writing, 0)
        return {descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)}

    def _is_lost(self, connection: Connection) -> bool:
        outbox = connection.io.outbox
        return outbox.lost or bool(self._service and self._service.stopping and outbox.stalled_for() > _STALLED_SECONDS)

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
