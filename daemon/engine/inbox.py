"""Where other threads meet the engine's. They tell it which requests need a look, and may interrupt its step."""

import heapq
import threading
import time
from collections.abc import Sequence

from tokend.daemon.engine.request import Priority, Request, StopReason
from tokend.kernels.backend import Interrupt

# News interrupts a step whose priority is less urgent than its own.
AT_ONCE = -1
NO_HURRY = len(Priority)


class Inbox:
    def __init__(self) -> None:
        self.unfinished: dict[Request, None] = {}  # in the order of arrival
        self.num_arrivals = 0
        self._lock = threading.RLock()
        self._posted = threading.Condition(self._lock)
        self._news: list[Request | None] = []
        self._urgency: int = NO_HURRY  # of the most urgent news
        self._closed = False
        self._interrupt = Interrupt()
        self._step_priority = Priority.BACKGROUND  # of the latest step
        self._slice_end: float | None = None  # when that step is interrupted in any case
        self._deadlines: list[tuple[float, Request]] = []  # a heap
        self._alarm = threading.Condition(self._lock)
        # A thread of its own, since the engine's may be deep in a step when a deadline passes.
        threading.Thread(target=self._keep_deadlines, name="deadlines", daemon=True).start()

    def submit(self, request: Request) -> bool:
        """Returns False if the engine has stopped."""
        with self._lock:
            if self._closed:
                return False
            self.unfinished[request] = None
            request.order, self.num_arrivals = self.num_arrivals, self.num_arrivals + 1
            self.post(request, AT_ONCE if request.supersede else request.priority)
            if request.deadline is not None:
                self._watch(request.deadline, request)
            return True

    def stop(self, request: Request, reason: StopReason) -> bool:
        """Returns False if the request had finished."""
        with self._lock:
            if request in self.unfinished and request.stop_reason is None:
                request.stop_reason = reason
                self.post(request, AT_ONCE)
            return request in self.unfinished

    def retire(self, request: Request) -> None:
        with self._lock:
            del self.unfinished[request]

    def post(self, request: Request | None = None, urgency: int = NO_HURRY) -> None:
        """With no request, it only wakes the engine."""
        with self._lock:
            self._news.append(request)
            self._urgency = min(self._urgency, urgency)
            self._interrupt_if_urgent()
            self._posted.notify()

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def take(self) -> Sequence[Request | None]:
        if not self._news:
            return ()
        with self._lock:
            news, self._news, self._urgency = self._news, [], NO_HURRY
        return news

    def wait(self, until: float | None) -> None:
        with self._lock:
            if not self._news:
                self._posted.wait(_seconds_until(until))

    def begin_step(self, priority: Priority, until: float | None = None) -> Interrupt:
        """Returns a flag that news raises if it is more urgent than this step, and that rises by itself `until`."""
        with self._lock:
            self._step_priority, self._slice_end = priority, until
            if until is not None:
                self._alarm.notify()
            self._interrupt.clear()
            self._interrupt_if_urgent()
        return self._interrupt

    def close_if_empty(self) -> bool:
        with self._lock:
            self._closed = not self._news and not self.unfinished
            self._alarm.notify()
            return self._closed

    def _interrupt_if_urgent(self) -> None:
        if self._urgency < self._step_priority:
            self._interrupt.set()

    def _watch(self, deadline: float, request: Request) -> None:
        if len(self._deadlines) > 2 * len(self.unfinished):
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self.unfinished)
        heapq.heappush(self._deadlines, (deadline, request))
        if self._deadlines[0][1] is request:
            self._alarm.notify()

    def _keep_deadlines(self) -> None:
        with self._lock:
            while not self._closed:
                while self._deadlines and self._deadlines[0][0] <= time.monotonic():
                    self.stop(heapq.heappop(self._deadlines)[1], "deadline")
                if self._slice_end is not None and self._slice_end <= time.monotonic():
                    self._slice_end = None
                    self._interrupt.set()
                moments = self._slice_end, self._deadlines[0][0] if self._deadlines else None
                self._alarm.wait(_seconds_until(min(filter(None, moments), default=None)))


def _seconds_until(moment: float | None) -> float | None:
    return None if moment is None else min(max(0.0, moment - time.monotonic()), threading.TIMEOUT_MAX)
