"""Packs the inputs that ops want encoded into steps. It needs no language model, as an encoder keeps no state."""

import time
from collections import Counter, deque
from collections.abc import Hashable
from itertools import islice
from typing import TYPE_CHECKING

from tokend.daemon.engine.meter import Meter
from tokend.daemon.engine.request import Encode, EncoderTurn, Priority, Request
from tokend.kernels.backend import Interrupt
from tokend.kernels.weights import Floats

if TYPE_CHECKING:
    from tokend.kernels.encoder import EncoderStep

TURNS_AT_ONCE = 2  # of each priority, so that one's inputs are prepared while another's run


class _Job:
    """The inputs of one `Encode`, or of several with one key."""

    def __init__(self, wait: Encode) -> None:
        self.encoder, self.inputs = wait.encoder, wait.inputs
        self.key = self if wait.key is None else wait.key
        self.waiters: dict[Request, Encode] = {}
        self.results: list[Floats] = []
        self.outcome: list[Floats] | Exception | None = None if wait.inputs else []
        self.batch: EncoderBatch | None = None
        self.suspect = False  # it was in a batch that failed, and must run alone

    @property
    def priority(self) -> Priority:
        return min(request.priority for request in self.waiters)


class EncoderBatch:
    """One step of one encoder, under way or set aside."""

    def __init__(self, first: _Job) -> None:
        self.encoder = first.encoder
        self.jobs: dict[_Job, range] = {}  # those that still want their inputs, and where these lie in the step
        self.rows = 0
        self._inputs = list(first.inputs[:0])
        self._step: EncoderStep | None = None
        self.add(first)

    @property
    def priority(self) -> Priority:
        return min(job.priority for job in self.jobs)

    @property
    def line(self) -> Hashable:
        return self.encoder, self.priority

    def add(self, job: _Job) -> None:
        """Takes as many of its next inputs as fit. One that is longer than a whole step runs alone."""
        start = len(self._inputs)
        for one in job.inputs[len(job.results) : len(job.results) + self.encoder.chunk_tokens]:
            if self._inputs and self.rows + len(one) > self.encoder.chunk_tokens:
                break
            self._inputs.append(one)
            self.rows += len(one)
        if len(self._inputs) > start:
            self.jobs[job], job.batch = range(start, len(self._inputs)), self

    def abandon(self, job: _Job) -> bool:
        """Returns whether the rest are still worth the step."""
        del self.jobs[job]
        return 2 * sum(len(self._inputs[index]) for indexes in self.jobs.values() for index in indexes) > self.rows

    def run(self, interrupt: Interrupt) -> list[Floats] | None:
        if self._step is None:
            self._step = self.encoder.start(self._inputs)
        return self._step.run(interrupt)


class EncodeQueue:
    def __init__(self, meter: Meter) -> None:
        self.ended: deque[Request] = deque()  # those whose `take` is ready
        self._meter = meter
        self._jobs: dict[Hashable, _Job] = {}  # by key, in the order of their next turns
        self._wanted: dict[Request, _Job] = {}
        self._batches: list[EncoderBatch] = []
        self._turns: dict[Request, bool] = {}  # who has asked for one, oldest first, and whether it has it

    def add(self, request: Request, wait: Encode | EncoderTurn) -> None:
        if isinstance(wait, EncoderTurn):
            self._turns[request] = False
            return
        job = _Job(wait)
        job = self._wanted[request] = self._jobs.setdefault(job.key, job)
        job.waiters[request] = wait
        if job.outcome is not None:
            self.ended.append(request)

    def take(self, request: Request) -> list[Floats] | Exception | None:
        """Ends a request's wait, and gives its outcome if there is one yet."""
        if (job := self._wanted.pop(request, None)) is None:
            return None
        del job.waiters[request]
        if not job.waiters:
            del self._jobs[job.key]
            if job.batch and not job.batch.abandon(job):
                self._close(job.batch)
        return job.outcome

    def give_turns(self) -> None:
        if all(self._turns.values()):
            return
        taken = Counter(request.priority for request, has_turn in self._turns.items() if has_turn)
        for request, has_turn in self._turns.items():
            if not has_turn and taken[request.priority] < TURNS_AT_ONCE:
                taken[request.priority] += 1
                self._turns[request] = True
                self.ended.append(request)

    def end_turn(self, request: Request) -> None:
        self._turns.pop(request, None)

    def schedule(self) -> list[EncoderBatch]:
        """A batch for each encoder and priority that has work. Within those, requests take turns."""
        if not self._jobs:
            return []
        lines = {batch.line for batch in self._batches}
        waiting: dict[Hashable, list[_Job]] = {}
        for job in self._jobs.values():
            if job.outcome is None and job.batch is None and (line := (job.encoder, job.priority)) not in lines:
                waiting.setdefault(line, []).append(job)
        for jobs in waiting.values():
            self._batches.append(batch := EncoderBatch(jobs[0]))
            for job in islice(jobs, 1, None):
                if not (job.suspect or jobs[0].suspect):
                    batch.add(job)
        return self._batches[:]

    def run(self, batch: EncoderBatch, interrupt: Interrupt) -> None:
        """If it is interrupted, the batch stays to be resumed."""
        began = time.monotonic()
        try:
            results = batch.run(interrupt)
        except Exception as error:  # running each job alone shows whose fault that was
            self._close(batch)
            for job in batch.jobs:
                job.suspect = True
                if len(batch.jobs) == 1:
                    self._end(job, error)
            return
        self._meter.encoded(began, time.monotonic(), batch.rows, finished=results is not None)
        if results is None:
            return
        self._close(batch)
        for job, indexes in batch.jobs.items():
            job.results += results[indexes.start : indexes.stop]
            self._jobs[job.key] = self._jobs.pop(job.key)
            for wait in job.waiters.values():
                if wait.on_progress:
                    wait.on_progress(len(job.results))
            if len(job.results) == len(job.inputs):
                self._end(job, job.results)

    def _close(self, batch: EncoderBatch) -> None:
        self._batches.remove(batch)
        for job in batch.jobs:
            job.batch = None

    def _end(self, job: _Job, outcome: list[Floats] | Exception) -> None:
        job.outcome = outcome
        self.ended.extend(job.waiters)
