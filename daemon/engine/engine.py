"""The engine's public face. Only `run` blocks; the rest may be called from any thread."""

import sys
import time

from msgspec.structs import replace

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.speculation.draft_model import DraftModel
from tokend.daemon.engine.actions import Actions
from tokend.daemon.engine.disk import DiskWriter
from tokend.daemon.engine.dispatcher import Dispatcher, shutting_down
from tokend.daemon.engine.inbox import Inbox
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import Pools
from tokend.daemon.engine.requests import Request
from tokend.daemon.engine.scheduling.scheduler import Scheduler
from tokend.daemon.engine.sessions import Registry
from tokend.daemon.engine.settings import Settings
from tokend.daemon.engine.stats import MemoryStats, Meter, SessionStats, SnapshotStats, Stats
from tokend.daemon.storage.disk_cache import DEFAULT_CAP, DiskCache
from tokend.daemon.storage.state import Origin
from tokend.kernels.backend import Backend
from tokend.kernels.errors import BadRequest, OutOfMemory
from tokend.kernels.graph import Embed
from tokend.models.load import Model
from tokend.models.text.tokenizer import Tokenizer

ROUNDS_PER_TICK = 256  # of work that needs no tick, so that a flood of it cannot hold up the model


class Engine:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        backend: Backend,
        settings: Settings,
        draft_model: DraftModel | None = None,
    ) -> None:
        """Raises a TokendError if the settings cannot work."""
        budget = backend.state.default_budget() if settings.cache_bytes is None else settings.cache_bytes
        self.cache = Cache(Pools(backend.state, budget))
        self.context = _context_limit(model, self.cache.pools, settings.ctx)  # the most tokens in one session
        self._backend, self._settings = backend, settings
        self._meter = Meter(settings.trace)
        self._inbox = Inbox(lambda job: self._dispatcher.arrive(job), lambda job: self._dispatcher.stop(job))
        self._registry = Registry(self.cache)
        origin, decoders = Origin(model, backend), Decoders(tokenizer, draft_model)
        self._disk = None
        if settings.cache_dir is not None:
            cap = DEFAULT_CAP if settings.disk_bytes is None else settings.disk_bytes
            self._disk = DiskWriter(DiskCache(origin, settings.cache_dir, cap), self.cache, self._inbox)
        self._scheduler = Scheduler(
            backend, self.cache, decoders, self._inbox, self._meter, self.context, model.graph.vocab
        )
        actions = Actions(
            origin, backend, self.cache, self._registry, decoders, self._disk, self._meter.counters, self.context
        )
        self._dispatcher: Dispatcher = Dispatcher(
            self._inbox, actions, self._scheduler.queues, self._registry, self._meter, settings.fail_fast
        )

    def submit(self, request: Request) -> None:
        """Queues a request. Its listener hears exactly one `finished` or `failed`."""
        if not self._inbox.submit(request):
            request.listener.failed(shutting_down())

    def cancel(self, request: Request) -> bool:
        """Whether the request was still unfinished."""
        return self._inbox.cut(request, "cancelled")

    def halt(self) -> None:
        """For `fail_fast`, after an error found outside the engine: refuses whatever is submitted from now on."""
        if self._settings.fail_fast:
            self._dispatcher.halted_from = min(self._dispatcher.halted_from, self._inbox.arrivals)

    @property
    def halted(self) -> bool:
        """Whether an error has ended a `fail_fast` run."""
        return self._dispatcher.halted_from < sys.maxsize

    def wake(self) -> None:
        """A listener is no longer congested."""
        self._inbox.post(self._dispatcher.queue.unpause)

    def drain(self) -> None:
        """Refuses what is submitted from now on, and lets `run` return when the rest has finished."""
        self._dispatcher.drained_from = min(self._dispatcher.drained_from, self._inbox.arrivals)
        self.wake()

    def stats(self) -> Stats:
        """Answers at once, even in the middle of a step, so it reads only copies and single values."""
        now, running = time.monotonic(), len(self._dispatcher.running)
        sessions = {
            name: SessionStats(len(session.tokens), session.priority.name.lower())
            for name, session in self._registry.sessions.copy().items()
            if session.written
        }
        snapshots = {
            name: SnapshotStats(len(pinned.tokens), pinned.bytes, pinned.expires and round(pinned.expires - now, 3))
            for name, pinned in self._registry.snapshots.copy().items()
            if pinned.expires is None or pinned.expires > now
        }
        counters = replace(
            self._meter.counters,
            evictions=self.cache.evicted_units,
            evicted_sessions=self.cache.evicted_sessions,
            **self._backend.counters(),
        )
        queued = max(0, len(self._inbox.jobs) - running)
        return Stats(sessions, snapshots, self._memory(), running, queued, counters, self._meter.ticks())

    def run(self) -> None:
        """Serves on this thread until drained."""
        try:
            while True:
                if self.turn():
                    continue
                draining = self._dispatcher.drained_from < sys.maxsize
                if draining and not (self._disk and self._disk.busy) and self._inbox.close_if_empty():
                    return
                self._inbox.wait(self._registry.next_expiry)
        finally:
            if self._meter.trace:
                self._meter.trace.close()

    def turn(self) -> bool:
        """Does what needs no tick, then at most one tick. Returns whether there was anything to do."""
        dispatcher, scheduler, moved = self._dispatcher, self._scheduler, False
        for _ in range(ROUNDS_PER_TICK):
            self._inbox.deliver()
            self._registry.expire()
            steps = (
                dispatcher.collect(),
                dispatcher.start_ready(),
                scheduler.queues.admit(),
                scheduler.draw_first_tokens(),
            )
            if not any(steps):
                break
            moved = True
        moved |= scheduler.tick()
        if moved and self._meter.trace:
            memory = self._memory()
            self._meter.trace.levels("memory", pinned=memory.pinned, evictable=memory.evictable)
        return moved

    def check(self) -> None:
        """Asserts that no unit has leaked or is shared by mistake. Call it between turns, on their thread."""
        self.cache.check(
            block for sequence in self._scheduler.queues.running for block in sequence.block_table.blocks()
        )

    def _memory(self) -> MemoryStats:
        pools = self.cache.pools
        used = pools.bytes(pools.used[:])
        pinned = min(used, pools.bytes(self.cache.pinned()))
        return MemoryStats(pools.budget, used, pinned, used - pinned)


def _context_limit(model: Model, pools: Pools, asked: int | None) -> int:
    fitting = pools.longest(model.context)
    if not fitting:
        least = pools.bytes(pools.footprint(1))
        raise OutOfMemory(
            f"a budget of {pools.budget} bytes holds no tokens of this model; raise --cache-bytes to {least} or more",
            needed=least,
            available=pools.budget,
        )
    for node in model.graph.embed:
        if isinstance(node, Embed) and node.by_position and (asked or 0) > node.table.rows:
            raise BadRequest(f"--ctx is {asked}, but this model knows only {node.table.rows} positions; lower it")
    return asked or fitting
