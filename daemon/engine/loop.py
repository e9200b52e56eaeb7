"""The engine's loop, and its face to other threads. It knows no op: only requests, and what they wait for."""

import sys
import time
from collections.abc import Mapping

from msgspec.structs import replace

from tokend.daemon.config import Config
from tokend.daemon.engine.disk import DiskWriter
from tokend.daemon.engine.driver import OpDriver, shutting_down
from tokend.daemon.engine.executor import Executor
from tokend.daemon.engine.inbox import Inbox
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.meter import Meter
from tokend.daemon.engine.request import Request
from tokend.daemon.engine.scheduling import slices
from tokend.daemon.engine.scheduling.encodings import EncodeQueue, EncoderBatch
from tokend.daemon.engine.scheduling.queues import SequenceQueues
from tokend.daemon.engine.scheduling.tick import Tick
from tokend.daemon.engine.sessions import Registry
from tokend.daemon.protocol.events import Done
from tokend.daemon.protocol.stats import MemoryStats, SessionStats, SnapshotStats
from tokend.kernels.backend import Interrupt

# Between two ticks, a flood of requests that need none may take this long, or as long as the last tick took.
BETWEEN_TICKS_SECONDS = 0.02


class EngineLoop:
    """Runs ops and their encoders, which is all that an embedding model needs. `Engine` adds a language model's ticks.

    Ops use its attributes, on its thread. Any thread may call the methods from `submit` to `stats`.
    """

    def __init__(self, config: Config, executor: Executor, cache: Cache) -> None:
        self.cache, self.registry, self.meter = cache, Registry(cache), Meter(config.trace)
        self.disk: DiskWriter | None = None
        self._inbox, self._fail_fast = Inbox(), config.fail_fast
        self._queues = SequenceQueues(cache, self.meter.counters)
        self._encodings, self._shares = EncodeQueue(self.meter), slices.TimeShares()
        self._driver = OpDriver(
            self._inbox, executor, self._queues, self._encodings, self.registry, self.meter, config.fail_fast
        )
        self._tick_seconds = 0.0

    def submit(self, request: Request) -> None:
        """Takes a request whose op has yielded its turn."""
        if not self._inbox.submit(request):
            raise shutting_down()

    def cancel(self, request: Request) -> bool:
        """Whether the request was still unfinished."""
        return self._inbox.stop(request, "cancelled")

    def halt(self) -> None:
        """For `fail_fast`, after an error found outside the engine: refuses whatever is submitted from now on."""
        if self._fail_fast:
            self._driver.halted_from = min(self._driver.halted_from, self._inbox.num_arrivals)

    @property
    def halted(self) -> bool:
        """Whether an error has ended a `fail_fast` run."""
        return self._driver.halted_from < sys.maxsize

    def wake(self) -> None:
        """A sink is no longer congested."""
        self._inbox.post()

    def drain(self) -> None:
        """Refuses what is submitted from now on, and lets `run` return when the rest has finished."""
        self._driver.drained_from = min(self._driver.drained_from, self._inbox.num_arrivals)
        self.wake()

    def stats(self) -> Done:
        """Answers at once, even in the middle of a step, so it reads only copies and single values."""
        now, running = time.monotonic(), len(self._driver.started)
        sessions = {
            name: SessionStats(len(session.tokens), session.priority.name.lower())
            for name, session in self.registry.sessions.copy().items()
            if session.written
        }
        snapshots = {
            name: SnapshotStats(len(named.tokens), named.bytes, named.expires and round(named.expires - now, 3))
            for name, named in self.registry.snapshots.copy().items()
            if named.expires is None or named.expires > now
        }
        counters = replace(
            self.meter.counters,
            evictions=self.cache.evicted_units,
            evicted_sessions=self.cache.evicted_sessions,
            **self._device_counters(),
        )
        return Done(
            id=None,
            sessions=sessions,
            snapshots=snapshots,
            memory=self._memory(),
            running=running,
            queued=max(0, len(self._inbox.unfinished) - running),
            counters=counters,
            ticks=self.meter.ticks(),
        )

    def run(self) -> None:
        """Serves on this thread until drained."""
        try:
            while True:
                if self.step():
                    continue
                draining = self._driver.drained_from < sys.maxsize
                if draining and not (self.disk and self.disk.busy) and self._inbox.close_if_empty():
                    return
                while not (draining or self._inbox.has_news) and self.cache.pools.warm_a_page():
                    pass
                moments = self.registry.next_expiry, self._queues.next_retry()
                self._inbox.wait(min(filter(None, moments), default=None))
        finally:
            if self.meter.trace:
                self.meter.trace.close()

    def step(self) -> bool:
        """Moves requests on as far as they can go without the model, then runs a tick. False if there was no work."""
        moved = self._advance_requests()
        tick = self._schedule_tick()
        long_steps: list[Tick | EncoderBatch] = [*self._queues.span_ticks, *self._encodings.schedule()]
        if long_steps:
            self._run_slice([tick, *long_steps] if tick else long_steps)
        elif tick:
            self._run_tick(tick, self._inbox.begin_step(tick.priority))
        moved = moved or bool(tick or long_steps or self._queues.ended)
        if moved and self.meter.trace:
            memory = self._memory()
            self.meter.trace.levels("memory", pinned=memory.pinned, evictable=memory.evictable)
        return moved

    def check(self) -> None:
        """Asserts that no unit has leaked or is shared by mistake. Call it between steps, on their thread."""
        self.cache.check(block for sequence in self._queues.running for block in sequence.block_table.blocks())

    def _advance_sequences(self, until: float) -> bool:
        """Moves sequences on as far as they go without a tick, and says whether any moved."""
        return False

    def _schedule_tick(self) -> Tick | None:
        return None

    def _run_tick(self, tick: Tick, interrupt: Interrupt) -> None:
        raise NotImplementedError

    def _device_counters(self) -> Mapping[str, int]:
        return {}

    def _run_slice(self, works: list[Tick | EncoderBatch]) -> None:
        work, began = self._shares.choose(works), time.monotonic()
        interrupt = self._inbox.begin_step(work.priority, began + slices.SLICE_SECONDS)
        if isinstance(work, Tick):
            self._run_tick(work, interrupt)
        else:
            self._encodings.run(work, interrupt)
        self._shares.charge(time.monotonic() - began)

    def _advance_requests(self) -> bool:
        driver, moved = self._driver, False
        until = time.monotonic() + max(BETWEEN_TICKS_SECONDS, self._tick_seconds)
        while time.monotonic() < until:
            for request in self._inbox.take():
                if request:
                    driver.attend(request)
                else:
                    driver.queue.unpause()
            self.registry.expire()
            if self.disk:
                self.disk.advance()
            if driver.collect() | driver.start_ready(until) | self._advance_sequences(until):
                moved = True
            elif (moment := driver.quick_calls_end()) > time.monotonic():
                self._inbox.wait(moment)
            else:
                return moved
        return True

    def _memory(self) -> MemoryStats:
        pools = self.cache.pools
        used = pools.bytes(pools.used[:])
        pinned = min(used, pools.bytes(self.cache.pinned()))
        return MemoryStats(pools.budget, used, pinned, used - pinned)
