import queue
import threading

from tokend.daemon.engine import executor
from tokend.daemon.engine.executor import Executor, Task
from tokend.daemon.engine.request import Priority
from tokend.models.cancellation import Cancelled, check_cancelled


def spin():
    while True:
        check_cancelled()


def test_a_quick_task_passes_any_number_of_slow_ones_which_stop_when_told():
    pool, results, stop, before = Executor(), queue.SimpleQueue(), threading.Event(), set(threading.enumerate())
    for _ in range(20):
        pool.submit(Task(spin, results.put, Priority.NORMAL, stop.is_set))
    pool.submit(Task(lambda: "quick", results.put, Priority.BACKGROUND))
    assert results.get(timeout=60) == "quick"
    threads = set(threading.enumerate()) - before
    stop.set()
    assert all(isinstance(results.get(timeout=60), Cancelled) for _ in range(20))
    for thread in threads:
        thread.join(0.25)
    assert sum(thread.is_alive() for thread in threads) <= executor.SPARE_THREADS


def test_tasks_take_turns_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, results, go = Executor(), queue.SimpleQueue(), threading.Event()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for function in go.wait, lambda: 1 / 0, lambda: "last":
        pool.submit(Task(function, results.put, Priority.NORMAL))
    go.set()
    assert [type(results.get(timeout=60)) for _ in range(3)] == [bool, ZeroDivisionError, str]
