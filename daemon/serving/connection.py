"""One client: reads its commands, holds it to the limits on backlog, and sees that each command ends once."""

import logging
import threading
import time
from collections.abc import Sequence

from tokend.daemon.engine.request import Request
from tokend.daemon.faults import error_event
from tokend.daemon.protocol import commands, limits
from tokend.daemon.protocol.events import CommandEvent, Done, Error, Token, encode_line
from tokend.daemon.protocol.parsing import Line, LineSplitter, Parsed, parse_line
from tokend.daemon.service import BaseService
from tokend.daemon.serving.daemon_io import DaemonIO
from tokend.daemon.serving.lifecycle import Lifecycle
from tokend.kernels.errors import BadRequest, ShuttingDown, TokendError


class LineSink:
    """Takes the events that answer one line of input."""

    __slots__ = ("_connection", "congested", "ended", "id", "line", "request", "weight")

    def __init__(self, connection: "Connection", id: int | str | None, line: int, weight: int = 0) -> None:
        self.id, self.line, self.weight = id, line, weight
        self.ended = False
        self.request: Request | None = None
        self.congested = connection.congested
        self._connection = connection

    def send(self, event: CommandEvent) -> None:
        self._address(event)
        if isinstance(event, Done | Error):
            self._connection.conclude(self, event)
        else:
            self._connection.io.send(event)

    def send_tokens(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self._address(token)
        self._connection.io.outbox.send_soon(b"".join(map(encode_line, tokens)))

    def cork(self) -> None:
        self._connection.io.outbox.cork()

    def uncork(self) -> None:
        self._connection.io.outbox.uncork()

    def _address(self, event: CommandEvent) -> None:
        event.id = self.id
        if self.id is None:
            event.line = self.line


class Connection:
    """Its own thread reads. Events are sent from whichever thread has them."""

    def __init__(self, io: DaemonIO, service: BaseService, lifecycle: Lifecycle) -> None:
        self.io = io
        self.finished = False  # its input has ended, and it has had every answer that it can get
        self._service, self._engine, self._lifecycle = service, service.engine, lifecycle
        self._changed = threading.Condition()
        self._pending: dict[LineSink, None] = {}  # in the order received
        self._by_id: dict[int | str, LineSink] = {}
        self._weight = 0
        self._shutdowns: list[LineSink] = []
        self._reading = threading.Lock()  # held while lines already read are being answered
        self._closing = False
        self._paused_engine = False
        io.on_change = self._output_changed

    def start(self) -> None:
        """Raises RuntimeError, with nothing sent, if its thread cannot start."""
        with self._reading:
            threading.Thread(target=self._serve, name="reader", daemon=True).start()
            self.io.send(self._service.ready)

    @property
    def busy(self) -> bool:
        with self._changed:
            return len(self._pending) > len(self._shutdowns)

    def congested(self) -> bool:
        if self.io.outbox.unsent <= limits.CONGESTED_BYTES:
            return False  # asked of each running command at each tick, so the usual answer takes no lock
        with self._changed:
            congested = self.io.outbox.unsent > limits.CONGESTED_BYTES
            self._paused_engine |= congested
        return congested

    def conclude(self, sink: LineSink, event: Done | Error) -> None:
        """Sends a line's last event, unless it has had one."""
        data = encode_line(event)
        # One lock covers both, so a client that sees the event may reuse the id, and the daemon cannot exit between.
        with self._changed:
            if sink.ended:
                return
            sink.ended = True
            if isinstance(event, Error):
                self._note_error(event, sink.line)
            self.io.outbox.send(data)
            if sink in self._pending:
                del self._pending[sink]
                self._weight -= sink.weight
                if sink.id is not None:
                    del self._by_id[sink.id]
            self._changed.notify_all()
            if self._lifecycle.stopping and not self.busy:
                self._lifecycle.notify()

    def hang_up(self) -> None:
        """The client has gone. Its reader cancels its work."""
        if not self.io.outbox.lost:
            self.io.outbox.abandon()
            self._output_changed()

    def take_leave(self) -> None:
        """Once the engine has stopped: refuse the lines already read, answer `shutdown`, and deliver everything."""
        self._closing = True
        with self._reading:
            for sink in self._shutdowns:
                sink.send(Done(id=None))
        self.io.outbox.flush()

    def fail_all(self, failure: BaseException) -> None:
        with self._changed:
            for sink in list(self._pending):
                sink.send(error_event(failure))

    def _note_error(self, event: Error, line: int) -> None:
        who = f"line {line}" if event.id is None else f"line {line}, id {event.id}"
        logging.getLogger(__name__).error("%s: %s: %s", who, event.code, event.message)
        self._lifecycle.any_error = True
        self._engine.halt()
        if self._engine.halted:
            self._lifecycle.stop()

    def _output_changed(self) -> None:
        with self._changed:
            self._changed.notify_all()
            resume = self._paused_engine and self.io.outbox.unsent <= limits.CONGESTED_BYTES
            self._paused_engine &= not resume
        if resume:
            self._engine.wake()
        if self.io.outbox.lost:
            self._lifecycle.notify()

    def _serve(self) -> None:
        splitter = LineSplitter()
        try:
            while not self._closing and self._read_some(splitter):
                pass
        except Exception as failure:
            LineSink(self, None, splitter.number).send(error_event(failure))
        with self._changed:
            self._changed.wait_for(lambda: not self._pending or self.io.outbox.lost)
            orphans = list(self._pending)
        for sink in reversed(orphans):  # last first, so that none starts as the one before it ends
            self._cancel(sink)
        with self._changed:
            self._changed.wait_for(lambda: not self.busy)
        self.io.outbox.flush()
        self.finished = True
        self._lifecycle.notify()

    def _read_some(self, splitter: LineSplitter) -> bool:
        """False at the end of the input. No line outlives the call, so an idle client holds no memory."""
        chunk = self.io.read()
        received = time.monotonic()
        with self._reading:
            for line in splitter.feed(chunk):
                self._handle(line, received)
        return bool(chunk)

    def _handle(self, line: Line, received: float) -> None:
        parsed = parse_line(line)
        if parsed is None:
            return
        sink = LineSink(self, parsed.id, line.number, parsed.weight)
        if parsed.id is not None and self._unfinished(parsed.id):
            refusal = error_event(
                BadRequest(f"id {parsed.id!r} is still in use by an unfinished command; give each its own")
            )
            refusal.line = line.number
            sink.send(refusal)
        else:
            try:
                self._run(parsed, sink, received)
            except Exception as failure:
                sink.send(error_event(failure))
                failure.__traceback__ = None  # its frames hold the line, in a cycle that could last long
        with self._changed:
            self._changed.wait_for(lambda: self.io.outbox.unsent < limits.UNSENT_BYTES)

    def _run(self, parsed: Parsed, sink: LineSink, received: float) -> None:
        command = parsed.result
        if isinstance(command, TokendError):
            raise command
        if self._engine.halted:
            raise ShuttingDown("not run, because an earlier command failed and --fail-fast is on; fix that one")
        if isinstance(command, commands.Cancel):
            sink.send(Done(id=None, found=self._cancel(self._unfinished(command.target))))
        elif isinstance(command, commands.Stats):
            sink.send(self._engine.stats())
        elif isinstance(command, commands.Shutdown):
            with self._changed:
                self._admit(sink)
                self._shutdowns.append(sink)
            self._lifecycle.stop()
        else:
            self._admit(sink)
            sink.request = self._service.submit(command, sink, received)

    def _unfinished(self, command_id: int | str) -> LineSink | None:
        with self._changed:  # or a command whose last event has just been sent could still be found
            return self._by_id.get(command_id)

    def _cancel(self, sink: LineSink | None) -> bool:
        return sink is not None and sink.request is not None and self._engine.cancel(sink.request)

    def _admit(self, sink: LineSink) -> None:
        """Waits for room, which leaves the client's next lines in its pipe."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_room() or self._lifecycle.stopping or self.io.outbox.lost)
            if self._lifecycle.stopping:
                raise ShuttingDown("the daemon is shutting down, and admits nothing more; start another")
            self._pending[sink] = None
            self._weight += sink.weight
            if sink.id is not None:
                self._by_id[sink.id] = sink

    def _has_room(self) -> bool:
        return len(self._pending) < limits.PENDING_COMMANDS and self._weight < limits.PENDING_BYTES
