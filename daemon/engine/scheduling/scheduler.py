"""Chooses each tick's batch from the running sequences, and commits what comes of it."""

import time
from collections import abc

import numpy as np

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import NOTHING, Units, total
from tokend.daemon.engine.meter import Meter
from tokend.daemon.engine.scheduling.planner import PATIENCE, share_tokens
from tokend.daemon.engine.scheduling.queues import SequenceQueues
from tokend.daemon.engine.scheduling.sequences import DecodeSequence, Sequence
from tokend.daemon.engine.scheduling.tick import PlannedLane, Tick, validate
from tokend.kernels.backend import Backend, StepResult
from tokend.kernels.sampling import Draw

SCORED_LOGITS = 1 << 23  # in one tick, which bounds the memory of `score`


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        cache: Cache,
        queues: SequenceQueues,
        decoders: Decoders,
        meter: Meter,
        context: int,
        vocab: int,
    ) -> None:
        self.queues = queues
        self._backend, self._cache, self._decoders, self._meter = backend, cache, decoders, meter
        self._context = context
        self._budget = backend.chunk_tokens
        self._scored_rows = max(1, SCORED_LOGITS // vocab)

    def draw_first_tokens(self) -> bool:
        """Decodes that stand at the end of their tokens draw from the hidden row there."""
        ready = [s for s in self.queues.running if not s.remaining and isinstance(s, DecodeSequence) and _is_free(s)]
        if not ready:
            return False
        draws: dict[DecodeSequence, Draw] = {}
        for sequence in ready:
            try:
                for draw in sequence.decoder.draws(len(draws)):  # one, unless it is blocked
                    draws[sequence] = draw
            except Exception as error:
                self.queues.end(sequence, error)
        try:
            rows = [sequence.block_table.checkpoint.hidden for sequence in draws if sequence.block_table.checkpoint]
            picks = self._backend.head(np.stack(rows)).sample(list(draws.values())) if draws else []
        except Exception as error:
            for sequence in draws:
                self.queues.end(sequence, error)
            return True
        for sequence, pick, row in zip(draws, picks, rows, strict=True):
            try:
                sequence.accept([pick], np.atleast_2d(row))
            except Exception as error:
                self.queues.end(sequence, error)
        self._end_finished(ready)
        return True

    def schedule_spans(self) -> None:
        """For each priority that has no such tick, starts one for a sequence that stands in a two-way tile."""
        ready = [sequence for sequence in self.queues.running if sequence.span and _is_free(sequence)]
        for sequence in sorted(ready, key=lambda sequence: sequence.seniority):
            if sequence.admitted and all(tick.priority != sequence.request.priority for tick in self.queues.span_ticks):
                self._start_span(sequence)

    def schedule(self) -> Tick | None:
        """The tick to run next: a new one, or one that was set aside."""
        ticks = self.queues.ticks
        while True:
            free = [each for each in self.queues.running if _is_free(each) and each.remaining and not each.span]
            if ticks and not self._is_overtaken(ticks[-1], free):
                return ticks[-1]
            # Work that stays set aside would starve. Dropped, it goes on in small chunks beside the urgent work.
            if ticks and (overdue := next((tick for tick in ticks if tick.passed_over >= PATIENCE), None)):
                for sequence in overdue.sequences:  # or its next chunk could come too late, and be dropped in turn
                    sequence.waited = overdue.passed_over
                self.queues.drop(overdue)
                continue
            if not free:
                return None
            suspect = next((sequence for sequence in free if sequence.suspect), None)
            plan, stalled = self._plan([suspect] if suspect else free)
            if stalled and self._relieve(stalled):
                if self.queues.ended:  # its memory is free only once its op has heard of that
                    return None
                continue
            if suspect and not plan:
                plan, _ = self._plan([sequence for sequence in free if not sequence.suspect] or free)
            if plan:
                self._start(plan, free)
            return ticks[-1] if ticks else None

    def commit(self, tick: Tick, result: StepResult | None, began: float) -> None:
        """With no result, the tick was interrupted, and stays to be resumed."""
        if result:
            tick.commit(result, self.queues.end)
        ended = time.monotonic()
        tick.seconds += ended - began
        self._meter.ran(began, ended, tick.tokens, tick.lanes, tick.seconds if result else None)
        if result:
            self.queues.close(tick)
            if tick.decodes == tick.lanes:
                self._decoders.costs.observe(tick.tokens, tick.seconds)
            for sequence in tick.sequences:
                sequence.suspect = False
            self._end_finished(tick.sequences)

    def isolate(self, tick: Tick, error: Exception) -> None:
        """The backend failed a whole batch. Running each lane alone shows whose fault that was."""
        self.queues.drop(tick)
        for sequence in tick.sequences:
            if tick.lanes > 1:
                sequence.suspect = True
            elif not sequence.ended:
                self.queues.end(sequence, error)

    def _is_overtaken(self, tick: Tick, free: abc.Iterable[Sequence]) -> bool:
        """By more urgent work. Within a priority, short work is more urgent than a long prefill."""

        def urgency(sequence: Sequence) -> tuple[int, bool]:
            return sequence.request.priority, sequence.demand().is_long(self._budget)

        own = min(map(urgency, tick.sequences))
        return any(urgency(sequence) < own for sequence in free)

    def _plan(self, sequences: abc.Sequence[Sequence]) -> tuple[list[PlannedLane], Sequence | None]:
        """Also gives the most senior sequence for which not one token would fit, even in a tick of its own."""
        grants = share_tokens([sequence.demand() for sequence in sequences], self._budget, self._scored_rows)
        plan: list[PlannedLane] = []
        stalled: list[Sequence] = []
        pinned = taken = self._cache.pinned()
        drafts = self._draft({sequences[grant.index]: grant.tokens - 1 for grant in grants})
        for grant in grants:
            sequence = sequences[grant.index]
            if isinstance(draft := drafts.get(sequence, ()), Exception):
                self.queues.end(sequence, draft)
                continue
            count, frugal = self._fit(sequence, 1 + len(draft) if sequence.decoding else grant.tokens, taken)
            if not count:
                if not self._fit(sequence, 1, pinned)[0]:
                    stalled.append(sequence)
                continue
            try:
                entry = PlannedLane(sequence, *sequence.lane(count, draft, frugal=frugal))
            except Exception as error:
                self.queues.end(sequence, error)
                continue
            plan.append(entry)
            taken = total(taken, entry.need())
        if not plan and 0 < len(grants) < len(sequences):  # those that made way need not wait for ones that cannot run
            granted = {grant.index for grant in grants}
            plan, other = self._plan([sequence for index, sequence in enumerate(sequences) if index not in granted])
            stalled += [other] if other else []
        return plan, min(stalled, key=lambda sequence: sequence.seniority, default=None)

    def _draft(self, rooms: abc.Mapping[Sequence, int]) -> dict[Sequence, abc.Sequence[int] | Exception]:
        decoders = {each: each.decoder for each in rooms if isinstance(each, DecodeSequence) and each.decoding}
        drafts = self._decoders.draft({decoders[each]: rooms[each] for each in decoders}, len(decoders))
        return {sequence: drafts[decoder] for sequence, decoder in decoders.items()}

    def _fit(self, sequence: Sequence, granted: int, taken: Units) -> tuple[int, bool]:
        """How many of the granted tokens memory allows, and whether only without spare checkpoints."""
        table, reserved = sequence.block_table, self.queues.reserved_from(sequence)
        # Alone, it would wait for ever for the protected share, so it may have that as a last resort.
        for protected in (reserved, NOTHING) if self.queues.is_alone(sequence) else (reserved,):
            count, frugal, base = granted, False, total(taken, protected)
            while count:
                need = table.need(table.position + count, len(sequence.stops(count, frugal=frugal)))
                if not self._cache.pools.lacking(total(base, need)):
                    return count, frugal
                count, frugal = count // 2 if frugal else count, True
        return 0, True

    def _relieve(self, stalled: Sequence) -> bool:
        if self.queues.is_alone(stalled):
            self.queues.end(stalled, self.queues.out_of_memory(stalled))
            return True
        return self.queues.preempt_for(stalled)

    def _start_span(self, sequence: Sequence) -> None:
        assert sequence.span
        count = sequence.span.stop - sequence.block_table.position
        lanes = [PlannedLane(sequence, *sequence.lane(count, (), frugal=frugal)) for frugal in (False, True)]
        while not sequence.ended and sequence.admitted:
            protected = NOTHING if self.queues.is_alone(sequence) else self.queues.reserved_from(sequence)
            for lane in lanes:
                if not self._cache.pools.lacking(total(self._cache.pinned(), protected, lane.need())):
                    self._cache.make_room(validate([lane], self._cache, count, self._context))
                    self.queues.span_ticks.append(Tick([lane], self._cache))
                    return
            if not self._relieve(sequence):
                return

    def _start(self, plan: list[PlannedLane], free: abc.Sequence[Sequence]) -> None:
        self._cache.make_room(validate(plan, self._cache, self._budget, self._context))
        tick = Tick(plan, self._cache)
        for sequence in free:
            sequence.waited = 0 if sequence.in_flight else sequence.waited + 1
            self._meter.counters.deferred_prefills += not (sequence.in_flight or sequence.decoding)
        for earlier in self.queues.ticks:
            earlier.passed_over += 1
        self.queues.ticks.append(tick)

    def _end_finished(self, sequences: abc.Iterable[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.ended and sequence.needs_op:
                self.queues.end(sequence)


def _is_free(sequence: Sequence) -> bool:
    return not (sequence.ended or sequence.in_flight or sequence.request.sink.congested())
