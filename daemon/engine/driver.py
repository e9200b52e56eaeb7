"""Takes each request from its arrival to its last event: gives it its turn, and gets its op what it waits for."""

import sys
import time
from collections.abc import Collection
from functools import partial

from tokend.daemon.engine.executor import Executor, Task
from tokend.daemon.engine.inbox import AT_ONCE, Inbox
from tokend.daemon.engine.meter import Meter
from tokend.daemon.engine.request import Encode, EncoderTurn, Offload, Priority, Request, Status, Turn
from tokend.daemon.engine.request_queue import Group, RequestQueue, group_of
from tokend.daemon.engine.scheduling.encodings import EncodeQueue
from tokend.daemon.engine.scheduling.queues import SequenceQueues
from tokend.daemon.engine.scheduling.sequences import Sequence
from tokend.daemon.engine.sessions import Registry
from tokend.daemon.faults import error_event
from tokend.daemon.protocol.events import Timings
from tokend.daemon.protocol.limits import RUNNING_COMMANDS
from tokend.kernels.errors import ShuttingDown, StaleState
from tokend.models.cancellation import Cancelled

# Most calls end well within this. The next tick waits so long for them, or their requests would miss it.
QUICK_CALL_SECONDS = 0.005


class OpDriver:
    def __init__(
        self,
        inbox: Inbox,
        executor: Executor,
        queues: SequenceQueues,
        encodings: EncodeQueue,
        registry: Registry,
        meter: Meter,
        fail_fast: bool,
    ) -> None:
        self.queue = RequestQueue()
        self.started: set[Request] = set()  # those that have had their turn
        self.drained_from = sys.maxsize  # requests of this order and later are refused
        self.halted_from = sys.maxsize  # likewise, behind an error
        self._inbox, self._executor, self._sequences, self._encodings = inbox, executor, queues, encodings
        self._registry, self._meter, self._fail_fast = registry, meter, fail_fast
        self._calls: dict[Request, float] = {}  # when each began

    def attend(self, request: Request) -> None:
        """Acts on whatever another thread has done to a request. Looking twice is harmless."""
        if request.status is Status.SUBMITTED:
            self._enqueue(request)
        elif request.status is Status.RETURNED:
            del self._calls[request]
            result, request.result = request.result, None
            self._resume(request, self._why_stopped(request) if isinstance(result, Cancelled) else result)
        elif request.stop_reason:
            self._stop(request)

    def start_ready(self, until: float) -> bool:
        if self._awaits_verdict():
            return False
        started = False
        for request in self.queue.take(self._vacancies):
            started, now = True, time.monotonic()
            if request.deadline is not None and request.deadline <= now:
                request.stop_reason = request.stop_reason or "deadline"
            if self._why_stopped(request):
                self._stop(request)
            else:
                request.started, request.session = now, self._registry.session(request.turn.session)
                self.started.add(request)
                self._resume(request, _staleness(request))
            if now > until or self._awaits_verdict():
                break
        return started

    def collect(self) -> bool:
        """Goes on with the ops whose sequences or encodings have ended."""
        self._encodings.give_turns()
        ended = bool(self._sequences.ended or self._encodings.ended)
        while self._encodings.ended:
            if (request := self._encodings.ended.popleft()).status is Status.ENCODING:
                self._resume(request, self._encodings.take(request))
        while self._sequences.ended:
            sequence, error = self._sequences.ended.popleft()
            request = sequence.request
            if sequence not in request.sequences or request.status is not Status.RUNNING:
                continue
            if error is None and len(request.sequences) > 1:
                request.sequences.remove(sequence)
                self._sequences.remove(sequence)
            else:
                self._resume(request, error)
        return ended

    def quick_calls_end(self) -> float:
        """The moment until which the next tick should wait. It never waits for less urgent requests than its own."""
        if not self._calls:
            return 0.0
        top = min((sequence.request.priority for sequence in self._sequences.running), default=Priority.BACKGROUND)
        return QUICK_CALL_SECONDS + max((at for each, at in self._calls.items() if each.priority <= top), default=0.0)

    def _enqueue(self, request: Request) -> None:
        if request.supersede and not self._refusal(request):
            for earlier in self.queue.of_session(request.turn.session):
                earlier.stop_reason = earlier.stop_reason or "cancelled"
                self._stop(earlier)
        request.status = Status.WAITING
        self.queue.join(request)
        if self._why_stopped(request):
            self._stop(request)

    def _awaits_verdict(self) -> bool:
        """Under --fail-fast, nothing starts while an input is being read, since a bad one must stop what follows it."""
        return self._fail_fast and any(request.decoding_since is None for request in self._calls)

    def _vacancies(self, group: Group) -> int:
        return RUNNING_COMMANDS - sum(group_of(each) == group and not each.sink.congested() for each in self.started)

    def _refusal(self, request: Request) -> ShuttingDown | None:
        if request.order >= self.halted_from:
            return ShuttingDown("an earlier command failed, and --fail-fast runs nothing queued behind an error")
        return shutting_down() if request.order >= self.drained_from else None

    def _why_stopped(self, request: Request) -> Exception | None:
        return self._refusal(request) or (Cancelled() if request.stop_reason else None)

    def _stop(self, request: Request) -> None:
        """Raises the reason in the op. One that is in a call is left to it: the call may be using its pages."""
        if request.status is Status.ENCODING:
            self._encodings.take(request)
        if request.status in (Status.WAITING, Status.RUNNING, Status.ENCODING):
            self._set_sequences(request, ())
            self._resume(request, self._why_stopped(request))

    def _resume(self, request: Request, result: object) -> None:
        """Gives the op what it waited for, or raises it there, and sees to what it waits for next."""
        try:
            wait = request.op.throw(result) if isinstance(result, Exception) else request.op.send(result)
        except StopIteration:
            self._finish(request, None)
        except Exception as error:
            self._finish(request, error)
            error.__traceback__ = None  # its frames hold the command, in a cycle that could last long
        else:
            assert not isinstance(wait, Turn), "an op takes one turn"
            if isinstance(wait, Offload):
                self._call(request, wait)
            elif reason := self._why_stopped(request):
                self._resume(request, reason)
            elif isinstance(wait, Encode | EncoderTurn):
                request.status = Status.ENCODING
                self._encodings.add(request, wait)
            else:
                request.status = Status.RUNNING
                self._set_sequences(request, wait)

    def _call(self, request: Request, call: Offload) -> None:
        def is_cancelled() -> bool:
            return call.cancellable and (request.stop_reason is not None or request.order >= self.halted_from)

        request.status, self._calls[request] = Status.CALLING, time.monotonic()
        self._executor.submit(Task(call.function, partial(self._returned, request), request.priority, is_cancelled))

    def _returned(self, request: Request, result: object) -> None:
        """On the executor's thread. It interrupts a step of the request's own priority, which may be a long one."""
        request.result, request.status = result, Status.RETURNED
        self._inbox.post(request, AT_ONCE if request.stop_reason else request.priority - 1)

    def _set_sequences(self, request: Request, sequences: Collection[Sequence]) -> None:
        self._encodings.end_turn(request)
        for sequence in request.sequences.difference(sequences):
            self._sequences.remove(sequence)
        request.sequences = set(sequences)
        for sequence in sequences:
            self._sequences.add(sequence)

    def _finish(self, request: Request, error: Exception | None) -> None:
        request.status = Status.FINISHED
        if request in self.started:
            self.started.remove(request)
            self._set_sequences(request, ())
            self._registry.settle(request.turn.session, request.session, request.asked_priority)
        else:
            request.session = self._registry.session(request.turn.session)
        self.queue.leave(request)
        self._inbox.retire(request)
        now, failure = time.monotonic(), None if isinstance(error, Cancelled) else error
        self._meter.counters.replayed_tokens += request.num_replayed_tokens
        self._meter.answered(request.name, request.order, request.received, now, failed=failure is not None)
        if failure is None:
            _report(request, now, stopped=error is not None)
        halts = failure is not None and self._fail_fast and request.order < self.halted_from
        if halts:
            self.halted_from = request.order + 1
        try:
            request.sink.send(request.done if failure is None else error_event(failure))
        except MemoryError as too_large:
            request.sink.send(error_event(too_large))
        request.release()
        for later in list(self._inbox.unfinished) if halts else ():
            if later.order > request.order:
                self._stop(later)


def shutting_down() -> ShuttingDown:
    return ShuttingDown("the daemon is shutting down and takes no more commands; start another")


def _staleness(request: Request) -> StaleState | None:
    session = request.session
    if request.expect is None or request.expect == session.digest:
        return None
    return StaleState(
        f"`expect` is {request.expect[:64]!r}, but the session has moved on to {session.digest!r}, at position "
        f"{len(session.tokens)}; set its context again with `prefill`"
    )


def _report(request: Request, now: float, *, stopped: bool) -> None:
    """Adds the fields of `done` that are the same for every op."""
    done = request.done
    if stopped:
        done.finish = request.stop_reason
    if request.turn.reports_session:
        done.position, done.state = len(request.session.tokens), request.session.digest
        done.replayed = request.num_replayed_tokens
        started, decoding = request.started or now, request.decoding_since or now
        seconds = started - request.received, decoding - started, now - decoding
        done.ms = Timings(*(round(1000 * part, 3) for part in seconds))
