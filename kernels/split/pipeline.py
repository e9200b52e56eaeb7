"""A step that keeps several hosts busy: while one shard works on a microbatch, the one before works on the next."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokend.kernels.backend import Interrupt, Lane, Shard, ShardStep, StepResult
from tokend.kernels.split.values import on_host


class PipelinedStep:
    """The first shard runs on the caller's thread. The others are remote, and a thread waits on each."""

    def __init__(self, shards: Sequence[Shard], lanes: Sequence[Lane], batches: Sequence[Sequence[Lane]]) -> None:
        self._shards, self._lanes, self._batches = shards, lanes, batches
        self._steps: list[ShardStep | None] = [None] * len(shards)  # under way, or set aside
        self._given: list[list[Sequence[object]]] = [[] for _ in shards]  # for each shard, and not yet taken
        self._given[0] += [()] * len(batches)
        self._num_started = [0] * len(shards)
        self._results: list[StepResult] = []
        self._working: set[int] = set()
        self._failed = False
        self._changed = threading.Condition()

    def run(self, interrupt: Interrupt | None = None) -> StepResult | None:
        self._working = set(range(len(self._shards)))
        with ThreadPoolExecutor(len(self._shards) - 1) as threads:
            later = [threads.submit(self._work, index, interrupt) for index in range(1, len(self._shards))]
            self._work(0, interrupt)
        for work in later:
            work.result()
        return self._result() if len(self._results) == len(self._batches) else None

    def _work(self, index: int, interrupt: Interrupt | None) -> None:
        try:
            while (step := self._next_step(index)) and (result := step.run(interrupt)) is not None:
                with self._changed:
                    self._steps[index] = None
                    if isinstance(result, StepResult):
                        self._results.append(result)
                    else:
                        self._given[index + 1].append(list(map(on_host, result)))
                    self._changed.notify_all()
                if interrupt is not None and interrupt.is_set():
                    break
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._changed:
                self._working.remove(index)
                self._changed.notify_all()

    def _next_step(self, index: int) -> ShardStep | None:
        """None once the shard before has stopped, and all that it gave is done."""
        if self._steps[index] is None:
            with self._changed:
                self._changed.wait_for(lambda: self._given[index] or index - 1 not in self._working)
                if self._failed or not self._given[index]:
                    return None
                taken = self._given[index].pop(0)
            self._steps[index] = self._shards[index].start(self._batches[self._num_started[index]], taken)
            self._num_started[index] += 1
        return self._steps[index]

    def _result(self) -> StepResult:
        hidden = np.concatenate([result.hidden for result in self._results])
        wanted = [rank >= len(lane.outputs) - lane.logits for lane in self._lanes for rank in range(len(lane.outputs))]
        return StepResult(hidden, self._shards[-1].head(hidden[wanted]) if any(wanted) else self._results[-1].logits)
