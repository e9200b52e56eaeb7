"""Threads for all that is too slow for the engine's own: tokenizing, waiting for workers, and files."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from tokend.daemon.engine.request import Priority
from tokend.models.cancellation import Cancelled, cancellation_check

SPARE_THREADS = 4
SLICE_SECONDS = 0.005  # of processor time, which a call may use before it gives way to others


class Task(Struct, eq=False):
    function: Callable[[], object]
    on_end: Callable[[object], None]  # gets the result or the exception, on the task's thread
    priority: Priority
    is_cancelled: Callable[[], bool] = lambda: False


class Executor:
    """Each task gets a thread while the system has one to give, so that a quick task does not queue behind slow ones.

    `concurrent.futures` would make it queue, and is slow to import.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._num_free = 0  # idle threads, less the tasks that wait for one
        self._slow: dict[Task, float] = {}  # those that have used up a slice, and until when each counts as busy
        self._add_thread()

    def submit(self, task: Task) -> None:
        with self._lock:
            self._num_free -= 1
            self._tasks.put(task)
            if self._num_free < 0:
                with suppress(RuntimeError):  # the process may have no more threads, so the task waits for one
                    self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name="executor", daemon=True).start()
        self._num_free += 1

    def _work(self) -> None:
        while self._run(self._tasks.get()):
            pass

    def _run(self, task: Task) -> bool:
        """Returns whether this thread is still wanted."""
        task.on_end(self._outcome(task))
        cancellation_check.set(lambda: None)
        with self._lock:
            self._slow.pop(task, None)
            wanted = self._num_free < SPARE_THREADS
            self._num_free += wanted
        return wanted

    def _outcome(self, task: Task) -> object:
        used, look_at = time.thread_time(), time.monotonic() + SLICE_SECONDS

        def check() -> None:
            nonlocal used, look_at
            if task.is_cancelled():
                raise Cancelled
            if time.monotonic() >= look_at:  # which is far cheaper to read than the thread's clock
                if (spent := time.thread_time() - used) >= SLICE_SECONDS:
                    self._give_way(task, spent)
                    used += spent
                look_at = time.monotonic() + SLICE_SECONDS

        cancellation_check.set(check)
        try:
            check()
            return task.function()
        except Exception as error:
            return error

    def _give_way(self, task: Task, spent: float) -> None:
        """Slow tasks share one thread's worth of time. Each more that competed for the GIL would slow the engine."""
        with self._lock:
            now = time.monotonic()
            rivals = [other for other, until in self._slow.items() if other is not task and until > now]
            wake_at = now + spent * sum(other.priority <= task.priority for other in rivals)
            self._slow[task] = wake_at + 4 * spent  # one that mostly waits on a worker soon stops counting
        while (left := wake_at - time.monotonic()) > 0 and not task.is_cancelled():
            time.sleep(min(left, 10 * SLICE_SECONDS))
