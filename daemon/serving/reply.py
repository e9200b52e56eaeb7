"""One command's events."""

from typing import Any, Protocol

from tokend.daemon.decoding.options import Emitted
from tokend.daemon.dispatch.job import Job
from tokend.daemon.engine.requests import Outcome, Request
from tokend.daemon.protocol.events import Done, Progress, Token
from tokend.daemon.serving.failures import error_event
from tokend.daemon.serving.service import Service

_SLOW_WEIGHT = 1 << 16  # tokenizing this many bytes takes longer than a decode step


class Recipient(Protocol):
    def send(self, event: object) -> None: ...

    def conclude(self, reply: "Reply", event: object) -> None:
        """Send the reply's last event, unless it has had one."""

    def congested(self) -> bool: ...


class Reply:
    """The engine's listener for a command that it runs, and the record of any command that is not yet answered."""

    __slots__ = ("_deferred", "_job", "_recipient", "_service", "_tag", "ended", "id", "line", "request", "weight")

    def __init__(self, recipient: Recipient, service: Service, id: int | str | None, line: int, weight: int) -> None:
        self.id = id
        self.line = line
        self.weight = weight
        self.ended = False
        self.request: Request | None = None  # while the engine has it
        self._deferred = False
        self._tag = line if id is None else None
        self._recipient = recipient
        self._service = service

    def submit(self, job: Job, received: float) -> None:
        self._job = job
        self.request = job.request(self, received)
        self._service.engine.submit(self.request)

    def cancel(self) -> bool:
        request = self.request
        if request is not None and self._service.engine.cancel(request):
            return True
        if self._deferred and not self.ended:
            self.answer(finish="cancelled")
            return True
        return False

    def progress(self, done: int, total: int) -> None:
        self._recipient.send(Progress(id=self.id, line=self._tag, done=done, total=total))

    def token(self, emitted: Emitted) -> None:
        event = Token(id=self.id, line=self._tag, token=emitted.token, text=emitted.text)
        if emitted.logprob is not None:
            event.logprob = emitted.logprob
            event.top = self._service.translator.alternatives(emitted.top)
        self._recipient.send(event)

    def finished(self, outcome: Outcome) -> None:
        self.request = None
        if self._job.deferrable and self.weight > _SLOW_WEIGHT and outcome.cut_short is None:
            self._deferred = True
            self._service.later(lambda: self._report(outcome))
        else:
            self._report(outcome)

    def failed(self, error: BaseException) -> None:
        self.request = None
        self._recipient.conclude(self, error_event(error, self.id, self._tag))

    def congested(self) -> bool:
        return self._recipient.congested()

    def answer(self, **fields: Any) -> None:
        """Ends a command that the engine does not run."""
        self._recipient.conclude(self, Done(id=self.id, line=self._tag, **fields))

    def _report(self, outcome: Outcome) -> None:
        if self.ended:
            return
        done = Done(id=self.id, line=self._tag)
        try:
            self._job.report(outcome, done)
        except Exception as failure:
            self.failed(failure)
        else:
            self._recipient.conclude(self, done)
