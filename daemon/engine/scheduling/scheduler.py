"""Runs the admitted strands, a tick at a time."""

import time
from collections.abc import Sequence

import numpy as np

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.engine.inbox import Inbox
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import NOTHING, Units, total
from tokend.daemon.engine.scheduling.planner import PATIENCE, share_tokens
from tokend.daemon.engine.scheduling.roster import Roster
from tokend.daemon.engine.scheduling.strands import Decoding, Strand
from tokend.daemon.engine.scheduling.tick import Entry, Tick, validate
from tokend.daemon.engine.stats import Meter
from tokend.kernels.backend import Backend
from tokend.kernels.sampling import Draw

SCORED_LOGITS = 1 << 23  # in one tick, which bounds the memory of `score`


class Scheduler:
    def __init__(
        self, backend: Backend, cache: Cache, decoders: Decoders, inbox: Inbox, meter: Meter, context: int, vocab: int
    ) -> None:
        self.roster = Roster(cache, meter.counters)
        self._backend, self._cache, self._decoders, self._inbox, self._meter = backend, cache, decoders, inbox, meter
        self._context = context
        self._budget = backend.chunk_tokens
        self._scored_rows = max(1, SCORED_LOGITS // vocab)

    def draw_first_tokens(self) -> bool:
        """Decodes that stand at the end of their tokens draw from the hidden row there."""
        ready = [s for s in self._free() if isinstance(s, Decoding) and not s.remaining]
        if not ready:
            return False
        draws: dict[Decoding, Draw] = {}
        for strand in ready:
            try:
                (draws[strand],) = strand.decoder.draws(len(draws))
            except Exception as error:
                self.roster.end(strand, error)
        try:
            rows = [strand.cursor.checkpoint.hidden for strand in draws if strand.cursor.checkpoint]
            picks = self._backend.head(np.stack(rows)).sample(list(draws.values())) if draws else []
        except Exception as error:
            for strand in draws:
                self.roster.end(strand, error)
            return True
        for strand, pick in zip(draws, picks, strict=True):
            try:
                strand.accept([pick])
            except Exception as error:
                self.roster.end(strand, error)
        self._end_finished(ready)
        return True

    def tick(self) -> bool:
        """Runs one batch to its end, or until it is interrupted. Returns whether anything happened."""
        free = [strand for strand in self._free() if strand.remaining]
        ticks = self.roster.ticks
        if ticks and not any(strand.job.priority < ticks[-1].priority for strand in free):
            self._run(ticks[-1])
            return True
        # Work that stays set aside would starve. Dropped, it goes on in small chunks beside the urgent work.
        if overdue := next((tick for tick in ticks if tick.passed_over >= PATIENCE), None):
            self.roster.drop(overdue)
            return True
        if not free:
            return False
        suspect = next((strand for strand in free if strand.suspect), None)
        plan, stalled = self._plan([suspect] if suspect else free)
        if stalled and self._relieve(stalled):
            return True
        if suspect and not plan:
            plan, _ = self._plan([strand for strand in free if not strand.suspect] or free)
        if plan:
            self._start(plan, free)
        elif ticks:
            self._run(ticks[-1])
        return bool(plan or ticks or self.roster.ended)

    def _free(self) -> list[Strand]:
        return [s for s in self.roster.active if not (s.ended or s.in_flight or s.job.congested())]

    def _plan(self, strands: Sequence[Strand]) -> tuple[list[Entry], Strand | None]:
        """Also gives the most senior strand for which not one token would fit, even in a tick of its own."""
        grants = share_tokens([strand.demand() for strand in strands], self._budget, self._scored_rows)
        plan: list[Entry] = []
        stalled: list[Strand] = []
        pinned = taken = self._cache.pinned()
        rows = sum(strands[grant.index].decoding for grant in grants)
        for grant in grants:
            strand = strands[grant.index]
            count, frugal = self._fit(strand, grant.tokens, taken)
            if not count:
                if not self._fit(strand, 1, pinned)[0]:
                    stalled.append(strand)
                continue
            try:
                entry = Entry(strand, *strand.lane(count, rows - 1, frugal=frugal))
            except Exception as error:
                self.roster.end(strand, error)
                continue
            plan.append(entry)
            taken = total(taken, entry.need())
            rows += len(entry.tokens) - 1 if strand.decoding else 0
        return plan, min(stalled, key=lambda strand: strand.seniority, default=None)

    def _fit(self, strand: Strand, granted: int, taken: Units) -> tuple[int, bool]:
        """How many of the granted tokens memory allows, and whether only without spare checkpoints."""
        cursor, kept = strand.cursor, self.roster.kept_from(strand)
        # Alone, it would wait for ever for the protected share, so it may have that as a last resort.
        for protected in (kept, NOTHING) if self.roster.is_alone(strand) else (kept,):
            count, frugal, base = granted, False, total(taken, protected)
            while count:
                need = cursor.need(cursor.position + count, len(strand.stops(count, frugal=frugal)))
                if not self._cache.pools.lacking(total(base, need)):
                    return count, frugal
                count, frugal = count // 2 if frugal else count, True
        return 0, True

    def _relieve(self, stalled: Strand) -> bool:
        if self.roster.is_alone(stalled):
            self.roster.end(stalled, self.roster.out_of_memory(stalled))
            return True
        return self.roster.preempt_for(stalled)

    def _start(self, plan: list[Entry], free: Sequence[Strand]) -> None:
        self._cache.make_room(validate(plan, self._cache, self._budget, self._context))
        tick = Tick(plan, self._cache)
        for strand in free:
            strand.waited = 0 if strand.in_flight else strand.waited + 1
            self._meter.counters.deferred_prefills += not (strand.in_flight or strand.decoding)
        for earlier in self.roster.ticks:
            earlier.passed_over += 1
        self.roster.ticks.append(tick)
        self._run(tick)

    def _run(self, tick: Tick) -> None:
        began = time.monotonic()
        try:
            with self._inbox.interruptible(tick.priority) as interrupt:
                result = tick.run(self._backend, interrupt)
            if result:
                tick.commit(result, self.roster.end)
        except Exception as error:
            self._isolate(tick, error)
            return
        ended = time.monotonic()
        tick.seconds += ended - began
        self._meter.ran(began, ended, tick.tokens, tick.lanes, tick.seconds if result else None)
        if result:
            self.roster.close(tick)
            if tick.decodes == tick.lanes:
                self._decoders.observe(tick.tokens, tick.seconds)
            for strand in tick.strands:
                strand.suspect = False
            self._end_finished(list(tick.strands))

    def _isolate(self, tick: Tick, error: Exception) -> None:
        """The backend failed a whole batch. Running each lane alone shows whose fault that was."""
        self.roster.drop(tick)
        for strand in tick.strands:
            if tick.lanes > 1:
                strand.suspect = True
            elif not strand.ended:
                self.roster.end(strand, error)

    def _end_finished(self, strands: Sequence[Strand]) -> None:
        for strand in strands:
            if not strand.ended and strand.finished:
                self.roster.end(strand)
