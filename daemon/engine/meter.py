"""Counts and times what the engine does, and traces it if asked to."""

from collections import deque
from pathlib import Path

from tokend.daemon.engine.trace import Trace
from tokend.daemon.protocol.stats import Counters, TickStats

RECENT_TICKS = 1024


class Meter:
    def __init__(self, trace: Path | None) -> None:
        self.counters = Counters()
        self.trace = Trace(trace) if trace else None
        self._ticks = self._tokens = 0
        self._recent_ms: deque[float] = deque(maxlen=RECENT_TICKS)

    def ran(self, began: float, ended: float, tokens: int, lanes: int, whole_seconds: float | None) -> None:
        """A tick has run from `began` to `ended`. If it finished, `whole_seconds` includes its earlier stretches."""
        if whole_seconds is None:
            self.counters.interrupted_ticks += 1
        else:
            self._ticks += 1
            self._tokens += tokens
            self._recent_ms.append(1000 * whole_seconds)
        if self.trace:
            self.trace.span("tick" if whole_seconds else "interrupted tick", began, ended, tokens=tokens, lanes=lanes)

    def encoded(self, began: float, ended: float, rows: int, *, finished: bool) -> None:
        self.counters.encoded_rows += rows * finished
        if self.trace:
            self.trace.span("encode" if finished else "interrupted encode", began, ended, rows=rows)

    def prefilled(self, num_cached_tokens: int, num_computed_tokens: int) -> None:
        self.counters.cached_tokens += num_cached_tokens
        self.counters.computed_tokens += num_computed_tokens
        self.counters.cache_hits += num_cached_tokens > 0
        self.counters.cache_misses += num_cached_tokens == 0 < num_computed_tokens

    def answered(self, op: str, order: int, received: float, now: float, *, failed: bool) -> None:
        self.counters.commands += 1
        self.counters.errors += failed
        if self.trace:
            self.trace.request(op, order, received, now, failed=failed)

    def ticks(self) -> TickStats:
        times = sorted(self._recent_ms.copy()) or [0.0]
        figures = sum(times) / len(times), times[len(times) // 2], times[len(times) * 95 // 100], times[-1]
        return TickStats(self._ticks, self._tokens, *(round(figure, 3) for figure in figures))
