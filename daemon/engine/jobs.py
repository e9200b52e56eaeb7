"""A request on its way through the engine, and the order in which requests get their turns."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal

from tokend.daemon.engine.requests import (
    DropSession,
    DropSnapshot,
    Inspect,
    Outcome,
    Priority,
    Request,
    Restore,
    Rewind,
)
from tokend.daemon.engine.sessions import Session

Cut = Literal["cancelled", "deadline"]


class Job:
    session: Session  # once started

    def __init__(self, request: Request, order: int) -> None:
        self.request = request
        self.order = order
        self.priority = request.priority  # raised when an interactive job waits behind it
        self.congested = request.listener.congested
        self.outcome = Outcome()
        self.cut: Cut | None = None  # any thread may set it
        self.lines: Sequence[Hashable] = ()
        self.started: float | None = None
        self.decoding_since: float | None = None
        self.over = False

    def __lt__(self, other: "Job") -> bool:
        return self.order < other.order

    @property
    def instant(self) -> bool:
        """Whether it needs neither the model nor a disk."""
        action = self.request.action
        by_name = isinstance(action, Restore) and isinstance(action.source, str)
        return by_name or isinstance(action, Rewind | Inspect | DropSession | DropSnapshot)


class RequestQueue:
    """A job waits in a line for each session, snapshot or file that it names, and is ready at the head of them all."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[Job, None]] = {}
        self._ready: dict[Priority | None, list[Job]] = {key: [] for key in (None, *Priority)}
        self._paused: list[Job] = []

    def line(self, key: Hashable) -> list[Job]:
        return list(self._lines.get(key, ()))

    def join(self, job: Job, keys: Sequence[Hashable]) -> None:
        job.lines = keys
        if job.priority is Priority.INTERACTIVE:
            self._hurry(job)
        for key in keys:
            self._lines.setdefault(key, OrderedDict())[job] = None
        self._offer(job)

    def leave(self, job: Job) -> None:
        for key in job.lines:
            line = self._lines[key]
            was_first = next(iter(line)) is job
            del line[job]
            if not line:
                del self._lines[key]
            elif was_first:
                self._offer(next(iter(line)))

    def unpause(self) -> None:
        paused, self._paused = self._paused, []
        for job in paused:
            self._offer(job)

    def take(self, vacancies: Callable[[Priority], int]) -> Iterator[Job]:
        """Ready jobs, oldest first: the instant ones, and of each priority as many as there is room for."""
        for priority, ready in self._ready.items():
            room = len(ready) if priority is None or not ready else vacancies(priority)
            while ready and room > 0:
                job = heapq.heappop(ready)
                if job.over or job.started is not None:
                    continue
                if job.congested():
                    self._paused.append(job)
                    continue
                room -= 1
                yield job

    def _offer(self, job: Job) -> None:
        if job.started is None and not job.over and all(next(iter(self._lines[key])) is job for key in job.lines):
            heapq.heappush(self._ready[None if job.instant else job.priority], job)

    def _hurry(self, job: Job) -> None:
        """Those ahead of it become as urgent, or it would wait on their small share of each tick."""
        for key in job.lines:
            for ahead in reversed(self._lines.get(key, OrderedDict())):
                if ahead.priority <= job.priority:
                    break
                ahead.priority = job.priority
                self._offer(ahead)
