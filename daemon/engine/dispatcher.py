"""Takes each job from its arrival to its one last word: gives it its turn, and drives its script."""

import sys
import time
from collections.abc import Hashable
from functools import partial
from pathlib import Path

from tokend.daemon.decoding.options import Decoded
from tokend.daemon.engine import requests
from tokend.daemon.engine.actions import Actions, CutShort, Script
from tokend.daemon.engine.inbox import Inbox, Workers
from tokend.daemon.engine.jobs import Job, RequestQueue
from tokend.daemon.engine.requests import Priority, Request
from tokend.daemon.engine.scheduling.queues import SequenceQueues
from tokend.daemon.engine.scheduling.sequences import Sequence
from tokend.daemon.engine.sessions import Registry
from tokend.daemon.engine.settings import MAX_RUNNING
from tokend.daemon.engine.stats import Meter
from tokend.daemon.faults import explain
from tokend.daemon.storage.snapshots import snapshot_path
from tokend.kernels.errors import ShuttingDown, TokendError

FILE_WORKERS = 4


class _Running:
    def __init__(self, script: Script[None]) -> None:
        self.script = script
        self.sequences: set[Sequence] = set()
        self.offloaded = False  # a worker is using its pages, so it cannot be stopped just now


class Dispatcher:
    def __init__(
        self, inbox: Inbox, actions: Actions, queues: SequenceQueues, registry: Registry, meter: Meter, fail_fast: bool
    ) -> None:
        self.queue = RequestQueue()
        self.running: dict[Job, _Running] = {}
        self.drained_from = sys.maxsize  # jobs of this order and later are refused
        self.halted_from = sys.maxsize  # likewise, behind an error
        self._inbox, self._actions, self._queues, self._registry, self._meter = inbox, actions, queues, registry, meter
        self._fail_fast = fail_fast
        self._workers = Workers(inbox, FILE_WORKERS, urgent=True)

    def arrive(self, job: Job) -> None:
        request = job.request
        if job.over:
            return
        try:
            if refusal := self._refusal(job):
                raise refusal
            lines = _lines(request)
        except TokendError as error:
            self._finish(job, error)
            return
        if request.supersede:
            for earlier in self.queue.line(("session", request.session)):
                earlier.cut = earlier.cut or "cancelled"
                self.stop(earlier)
        self.queue.join(job, lines)

    def stop(self, job: Job) -> None:
        """Ends a job that is cut short or refused, as soon as it can be."""
        if job.over:
            return
        reason = self._refusal(job) or CutShort()
        if job not in self.running:
            self._finish(job, reason)
        elif not self.running[job].offloaded:
            self._resume(job, reason)

    def start_ready(self) -> bool:
        started = False
        for job in self.queue.take(self._vacancies):
            started = True
            deadline, now = job.request.deadline, time.monotonic()
            if deadline is not None and deadline <= now:
                job.cut = job.cut or "deadline"
            if job.cut or self._refusal(job):
                self.stop(job)
                continue
            job.started, job.session = now, self._registry.session(job.request.session)
            self.running[job] = _Running(self._actions.script(job))
            self._resume(job, None)
        return started

    def collect(self) -> bool:
        """Goes on with the scripts whose sequences have ended."""
        ended = bool(self._queues.ended)
        while self._queues.ended:
            sequence, error = self._queues.ended.popleft()
            running = self.running.get(sequence.job)
            if running is None or sequence not in running.sequences:
                continue
            if error is None and len(running.sequences) > 1:
                running.sequences.remove(sequence)
                self._queues.remove(sequence)
            else:
                self._resume(sequence.job, error)
        return ended

    def _vacancies(self, priority: Priority) -> int:
        return MAX_RUNNING - sum(job.priority is priority and not job.congested() for job in self.running)

    def _refusal(self, job: Job) -> ShuttingDown | None:
        if job.order >= self.halted_from:
            return ShuttingDown("an earlier command failed, and --fail-fast runs nothing queued behind an error")
        return shutting_down() if job.order >= self.drained_from else None

    def _resume(self, job: Job, result: object) -> None:
        """Gives the script what it waited for, or raises it there."""
        running = self.running[job]
        running.offloaded = False
        try:
            wait = running.script.throw(result) if isinstance(result, Exception) else running.script.send(result)
        except StopIteration:
            self._finish(job, None)
        except Exception as error:
            self._finish(job, error)
        else:
            if job.cut or self._refusal(job):
                self.stop(job)
            elif callable(wait):
                running.offloaded = True
                self._workers.run(wait, partial(self._resume, job))
            else:
                self._release(running)
                running.sequences.update(wait)
                for sequence in wait:
                    self._queues.add(sequence)

    def _release(self, running: _Running) -> None:
        while running.sequences:
            self._queues.remove(running.sequences.pop())

    def _finish(self, job: Job, error: Exception | None) -> None:
        request = job.request
        job.over = True
        if running := self.running.pop(job, None):
            self._release(running)
            self._registry.settle(request.session, job.session, request.priority)
        else:
            job.session = self._registry.session(request.session)
        self.queue.leave(job)
        self._inbox.retire(job)
        now, failed = time.monotonic(), error is not None and not isinstance(error, CutShort)
        self._meter.counters.replayed_tokens += job.outcome.replayed
        self._meter.answered(type(request.action).__name__, job.order, request.received, now, failed=failed)
        if error is None or not failed:
            request.listener.finished(_outcome(job, now, stopped=error is not None))
            return
        halts = self._fail_fast and job.order < self.halted_from
        if halts:
            self.halted_from = job.order + 1
        request.listener.failed(explain(error))
        if halts:
            for later in list(self._inbox.jobs.values()):
                if later.order > job.order:
                    self.stop(later)


def shutting_down() -> ShuttingDown:
    return ShuttingDown("the daemon is shutting down and takes no more commands; start another")


def _lines(request: Request) -> list[Hashable]:
    """All that a request names, and so must wait its turn for."""
    lines: list[Hashable] = [] if request.session is None else [("session", request.session)]
    match request.action:
        case requests.Snapshot(target=name) | requests.Restore(source=name) | requests.DropSnapshot(name=name):
            lines.append(snapshot_path(name) if isinstance(name, Path) else ("snapshot", name))
    return lines


def _outcome(job: Job, now: float, *, stopped: bool) -> requests.Outcome:
    outcome, action = job.outcome, job.request.action
    outcome.context, outcome.state = job.session.context, job.session.digest
    started, decoding = job.started or now, job.decoding_since or now
    outcome.queue_ms = 1000 * (started - job.request.received)
    outcome.prefill_ms, outcome.decode_ms = 1000 * (decoding - started), 1000 * (now - decoding)
    if stopped and job.cut:
        outcome.cut_short = job.cut
        if isinstance(action, requests.Decode | requests.Generate):
            outcome.decoded = Decoded("", [], job.cut, 0, 0, 0)
        if isinstance(action, requests.Prefill | requests.Generate):
            outcome.cached, outcome.computed = outcome.cached or 0, outcome.computed or 0
    return outcome
