"""Where other threads meet the engine's: arrivals, cancels, deadlines, and work done elsewhere."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tokend.daemon.engine.jobs import Cut, Job
from tokend.daemon.engine.requests import Priority, Request
from tokend.kernels.backend import Interrupt

Letter = Callable[[], None]  # runs on the engine's thread
_AT_ONCE = -1  # more urgent than any step
_NO_HURRY = len(Priority)


class Inbox:
    def __init__(self, on_arrival: Callable[[Job], None], on_cut: Callable[[Job], None]) -> None:
        self.jobs: dict[Request, Job] = {}  # unfinished, in the order of arrival
        self.arrivals = 0
        self._on_arrival, self._on_cut = on_arrival, on_cut
        self._lock = threading.RLock()
        self._mail = threading.Condition(self._lock)
        self._letters: deque[Letter] = deque()
        self._closed = False
        self._interrupt = Interrupt()
        self._running: Priority | None = None  # of the step under way
        self._urgency: int = _NO_HURRY  # the letters interrupt a step that is less urgent than this
        self._deadlines: list[tuple[float, int, Request]] = []
        self._alarm = threading.Condition(self._lock)
        self._watcher: threading.Thread | None = None

    def submit(self, request: Request) -> bool:
        """Returns False if the engine has stopped."""
        with self._lock:
            if self._closed:
                return False
            job = self.jobs[request] = Job(request, self.arrivals)
            self.arrivals += 1
            self.post(partial(self._on_arrival, job), _AT_ONCE if request.supersede else request.priority)
            if request.deadline is not None:
                self._watch(request.deadline, job)
            return True

    def cut(self, request: Request, reason: Cut) -> bool:
        with self._lock:
            job = self.jobs.get(request)
            if job and job.cut is None:
                job.cut = reason
                self.post(partial(self._on_cut, job), _AT_ONCE)
            return job is not None

    def retire(self, job: Job) -> None:
        with self._lock:
            del self.jobs[job.request]

    def post(self, letter: Letter, urgency: int = _NO_HURRY) -> None:
        with self._lock:
            self._letters.append(letter)
            self._urgency = min(self._urgency, urgency)
            self._interrupt_if_urgent()
            self._mail.notify()

    def deliver(self) -> None:
        if self._letters:
            with self._lock:
                letters, self._letters, self._urgency = self._letters, deque(), _NO_HURRY
            for letter in letters:
                letter()

    @contextmanager
    def interruptible(self, priority: Priority) -> Iterator[Interrupt]:
        with self._lock:
            self._running = priority
            self._interrupt.clear()
            self._interrupt_if_urgent()
        try:
            yield self._interrupt
        finally:
            self._running = None

    def wait(self, until: float | None) -> None:
        with self._lock:
            if not self._letters:
                self._mail.wait(_seconds_until(until))

    def close_if_empty(self) -> bool:
        with self._lock:
            self._closed = not self._letters and not self.jobs
            self._alarm.notify()
            return self._closed

    def _interrupt_if_urgent(self) -> None:
        running = self._running
        if running is not None and self._urgency < running:
            self._interrupt.set()

    def _watch(self, deadline: float, job: Job) -> None:
        if len(self._deadlines) > 2 * len(self.jobs):
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self.jobs)
        heapq.heappush(self._deadlines, (deadline, job.order, job.request))
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._keep_deadlines, name="deadlines", daemon=True)
            self._watcher.start()
        if self._deadlines[0][2] is job.request:
            self._alarm.notify()

    def _keep_deadlines(self) -> None:
        """On a thread of its own, since the engine's may be deep in a step."""
        with self._lock:
            while not self._closed:
                while self._deadlines and self._deadlines[0][0] <= time.monotonic():
                    self.cut(heapq.heappop(self._deadlines)[2], "deadline")
                self._alarm.wait(_seconds_until(self._deadlines[0][0] if self._deadlines else None))


class Workers:
    """Threads for calls that block on a disk. They exist only while there is work."""

    def __init__(self, inbox: Inbox, count: int, *, urgent: bool) -> None:
        self._inbox = inbox
        self._urgency = _AT_ONCE if urgent else _NO_HURRY
        self._turns = threading.Semaphore(count)

    def run(self, call: Callable[[], object], then: Callable[[object], None]) -> None:
        """`then` gets the result, or the exception, on the engine's thread."""

        def work() -> None:
            with self._turns:
                try:
                    result = call()
                except Exception as error:
                    result = error
            self._inbox.post(partial(then, result), self._urgency)

        threading.Thread(target=work, name="files", daemon=True).start()


def _seconds_until(moment: float | None) -> float | None:
    return None if moment is None else min(max(0.0, moment - time.monotonic()), threading.TIMEOUT_MAX)
