"""One client: reads its commands, holds it to the limits on backlog, and sees that each command ends once."""

import threading
import time

from msgspec.structs import asdict

from tokend.daemon.protocol import commands, limits
from tokend.daemon.protocol.events import Error
from tokend.daemon.protocol.lines import Line, LineSplitter
from tokend.daemon.protocol.parsing import Parsed, parse_line
from tokend.daemon.serving.daemon_io import DaemonIO
from tokend.daemon.serving.failures import error_event
from tokend.daemon.serving.reply import Reply
from tokend.daemon.serving.service import Service
from tokend.kernels.errors import BadRequest, ShuttingDown, TokendError


class Connection:
    """Its own thread reads. Events are sent from whichever thread has them."""

    def __init__(self, io: DaemonIO, service: Service) -> None:
        self.io = io
        self.send = io.send
        self.finished = False  # its input has ended, and it has had every answer that it can get
        self._service = service
        self._changed = threading.Condition()
        self._pending: dict[Reply, None] = {}  # in the order received
        self._by_id: dict[int | str, Reply] = {}
        self._weight = 0
        self._shutdowns: list[Reply] = []
        self._reading = threading.Lock()  # held while lines already read are being answered
        self._closing = False
        self._paused_engine = False
        io.on_change = self._output_changed

    def start(self) -> None:
        self.send(self._service.ready)
        threading.Thread(target=self._serve, name="reader", daemon=True).start()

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

    def conclude(self, reply: Reply, event: object) -> None:
        # One lock covers both, so a client that sees the event may reuse the id, and the daemon cannot exit between.
        with self._changed:
            if reply.ended:
                return
            reply.ended = True
            if isinstance(event, Error):
                self._service.note_error(event, reply.line)
            self.send(event)
            if reply in self._pending:
                del self._pending[reply]
                self._weight -= reply.weight
                if reply.id is not None:
                    del self._by_id[reply.id]
            self._changed.notify_all()
            if self._service.stopping and not self.busy:
                self._service.notify()

    def hang_up(self) -> None:
        """The client has gone. Its reader cancels its work."""
        if not self.io.outbox.lost:
            self.io.outbox.abandon()
            self._output_changed()

    def take_leave(self) -> None:
        """Once the engine has stopped: refuse the lines already read, answer `shutdown`, and deliver everything."""
        self._closing = True
        with self._reading:
            for reply in self._shutdowns:
                reply.answer()
        self.io.outbox.flush()

    def fail_all(self, failure: BaseException) -> None:
        with self._changed:
            for reply in list(self._pending):
                reply.failed(failure)

    def _output_changed(self) -> None:
        with self._changed:
            self._changed.notify_all()
            resume = self._paused_engine and self.io.outbox.unsent <= limits.CONGESTED_BYTES
            self._paused_engine &= not resume
        if resume:
            self._service.engine.wake()
        if self.io.outbox.lost:
            self._service.notify()

    def _serve(self) -> None:
        splitter = LineSplitter()
        try:
            self._read_all(splitter)
        except Exception as failure:
            Reply(self, self._service, None, splitter.number, 0).failed(failure)
        with self._changed:
            self._changed.wait_for(lambda: not self._pending or self.io.outbox.lost)
            orphans = list(self._pending)
        for reply in reversed(orphans):  # last first, so that none starts as the one before it ends
            reply.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not self.busy)
        self.io.outbox.flush()
        self.finished = True
        self._service.notify()

    def _read_all(self, splitter: LineSplitter) -> None:
        while not self._closing:
            chunk = self.io.read()
            received = time.monotonic()
            with self._reading:
                for line in splitter.feed(chunk):
                    self._handle(line, received)
            if not chunk:
                return

    def _handle(self, line: Line, received: float) -> None:
        parsed = parse_line(line)
        if parsed is None:
            return
        reply = Reply(self, self._service, parsed.id, line.number, parsed.weight)
        if parsed.id is not None and parsed.id in self._by_id:
            refusal = BadRequest(f"id {parsed.id!r} is still in use by an unfinished command; give each its own")
            self.conclude(reply, error_event(refusal, parsed.id, line.number))
        else:
            try:
                self._run(parsed, reply, received)
            except Exception as failure:
                reply.failed(failure)
        with self._changed:
            self._changed.wait_for(lambda: self.io.outbox.unsent < limits.UNSENT_BYTES)

    def _run(self, parsed: Parsed, reply: Reply, received: float) -> None:
        command, service = parsed.result, self._service
        if isinstance(command, TokendError):
            raise command
        if service.engine.halted:
            raise ShuttingDown("not run, because an earlier command failed and --fail-fast is on; fix that one")
        if isinstance(command, commands.Cancel):
            target = self._by_id.get(command.target)
            reply.answer(found=target is not None and target.cancel())
        elif isinstance(command, commands.Stats):
            reply.answer(**asdict(service.engine.stats()))
        elif isinstance(command, commands.Shutdown):
            with self._changed:
                self._admit(reply)
                self._shutdowns.append(reply)
            service.stop()
        else:
            job = service.translator.translate(command)
            self._admit(reply)
            reply.submit(job, received)

    def _admit(self, reply: Reply) -> None:
        """Waits for room, which leaves the client's next lines in its pipe."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_room() or self._service.stopping or self.io.outbox.lost)
            if self._service.stopping:
                raise ShuttingDown("the daemon is shutting down, and admits nothing more; start another")
            self._pending[reply] = None
            self._weight += reply.weight
            if reply.id is not None:
                self._by_id[reply.id] = reply

    def _has_room(self) -> bool:
        return len(self._pending) < limits.PENDING_COMMANDS and self._weight < limits.PENDING_BYTES
