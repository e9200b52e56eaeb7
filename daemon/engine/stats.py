"""What the engine reports about itself. Clients import this, so it needs nothing heavy."""

from collections import deque
from pathlib import Path

from msgspec import Struct

from tokend.daemon.engine.trace import Trace

RECENT_TICKS = 1024


class SessionStats(Struct):
    position: int
    priority: str


class SnapshotStats(Struct):
    position: int
    bytes: int
    ttl_s: float | None = None  # what is left of it


class MemoryStats(Struct):
    """Bytes of model state. What is used is either pinned, by named snapshots and running commands, or evictable."""

    budget: int
    used: int
    pinned: int
    evictable: int


class Counters(Struct):
    """Since the start."""

    commands: int = 0
    errors: int = 0
    cache_hits: int = 0  # prompts that reused some tokens
    cache_misses: int = 0
    disk_hits: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    replayed_tokens: int = 0
    decoded_tokens: int = 0
    evictions: int = 0  # pages and checkpoints
    evicted_sessions: int = 0
    preemptions: int = 0  # running commands that gave up their memory for a while
    deferred_prefills: int = 0  # times that a tick had no room for one
    interrupted_ticks: int = 0
    dropped_ticks: int = 0
    plan_hits: int = 0
    plan_misses: int = 0

    def count_prompt(self, cached: int, computed: int) -> None:
        self.cached_tokens += cached
        self.computed_tokens += computed
        self.cache_hits += cached > 0
        self.cache_misses += cached == 0 < computed


class TickStats(Struct):
    """The times are those of recent ticks."""

    count: int
    tokens: int
    mean_ms: float
    p50_ms: float
    p95_ms: float
    max_ms: float


class Stats(Struct):
    sessions: dict[str, SessionStats]
    snapshots: dict[str, SnapshotStats]
    memory: MemoryStats
    running: int
    queued: int
    counters: Counters
    ticks: TickStats


class Meter:
    """Counts and times what the engine does, and traces it if asked to."""

    def __init__(self, trace: Path | None) -> None:
        self.counters = Counters()
        self.trace = Trace(trace) if trace else None
        self._ticks = self._tokens = 0
        self._recent_ms: deque[float] = deque(maxlen=RECENT_TICKS)

    def ran(self, began: float, ended: float, tokens: int, lanes: int, whole_seconds: float | None) -> None:
        """One stretch of a tick. `whole_seconds` is None unless that finished it."""
        if whole_seconds is None:
            self.counters.interrupted_ticks += 1
        else:
            self._ticks += 1
            self._tokens += tokens
            self._recent_ms.append(1000 * whole_seconds)
        if self.trace:
            self.trace.span("tick" if whole_seconds else "interrupted tick", began, ended, tokens=tokens, lanes=lanes)

    def answered(self, action: str, order: int, received: float, now: float, *, failed: bool) -> None:
        self.counters.commands += 1
        self.counters.errors += failed
        if self.trace:
            self.trace.request(action, order, received, now, failed=failed)

    def ticks(self) -> TickStats:
        times = sorted(self._recent_ms.copy()) or [0.0]
        figures = sum(times) / len(times), times[len(times) // 2], times[len(times) * 95 // 100], times[-1]
        return TickStats(self._ticks, self._tokens, *(round(figure, 3) for figure in figures))
