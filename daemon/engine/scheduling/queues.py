"""Decides which sequences hold memory: admits them, makes them wait for a shared prefix or for room, and preempts."""

import time
from collections import deque
from collections.abc import Iterable

from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import NOTHING, Units, total
from tokend.daemon.engine.memory.tree import Match, RefKind, Tokens
from tokend.daemon.engine.request import Priority
from tokend.daemon.engine.scheduling.sequences import Sequence
from tokend.daemon.engine.scheduling.tick import Tick
from tokend.daemon.protocol.stats import Counters
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.state import PAGE_TOKENS
from tokend.models.text.tokens import common_prefix

WORTH_SHARING = 16  # tokens, for which a sequence waits on another instead of computing them too

# Two contexts that do not fit together would evict each other at every keystroke. So the less urgent one waits until
# the other has been quiet for this long, doubled for each time that it has had to give up its memory.
QUIET_SECONDS = 1.0
MOST_YIELDED_SECONDS = 30.0  # once it has waited so long in all, it runs, and the urgent one waits instead


class SequenceQueues:
    def __init__(self, cache: Cache, counters: Counters) -> None:
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.ticks: list[Tick] = []  # under way or set aside, newest last
        self.span_ticks: list[Tick] = []  # likewise, each for one two-way tile: too long to share a tick, or to drop
        self.ended: deque[tuple[Sequence, Exception | None]] = deque()  # they stay pinned until they are removed
        self._cache, self._pools, self._counters = cache, cache.pools, counters
        self._recent: dict[Priority, tuple[Tokens, float]] = {}  # the longest context that ran lately, and when

    def add(self, sequence: Sequence) -> None:
        """One that has ended, but was not removed, goes on with the pages that it has."""
        sequence.ended = False
        if not sequence.admitted:
            self.waiting[sequence] = None

    def end(self, sequence: Sequence, error: Exception | None = None) -> None:
        sequence.ended = True
        self.waiting.pop(sequence, None)
        self.ended.append((sequence, error))

    def remove(self, sequence: Sequence) -> None:
        """What it computed stays in the cache."""
        self.waiting.pop(sequence, None)
        if not sequence.admitted:
            return
        if sequence.in_flight:
            tick = self._tick_of(sequence)
            if not tick.abandon(sequence):
                self.drop(tick)
        sequence.admitted = False
        del self.running[sequence]
        sequence.block_table.release()
        now, priority = time.monotonic(), sequence.request.priority
        tokens, ran_at = self._recent.get(priority, ((), 0.0))
        if len(sequence.tokens) >= len(tokens) or now > ran_at + QUIET_SECONDS:
            self._recent[priority] = sequence.tokens, now

    def drop(self, tick: Tick) -> None:
        self.close(tick)
        self._counters.dropped_ticks += 1

    def close(self, tick: Tick) -> None:
        (self.span_ticks if tick.is_span else self.ticks).remove(tick)
        tick.close()

    def admit(self, until: float) -> bool:
        """Goes through the waiting in order. Nothing passes one that lacks room, unless it needs none."""
        if not self.waiting:
            return False
        moved = blocked = False
        for sequence in sorted(self.waiting, key=lambda sequence: sequence.seniority):
            now = time.monotonic()
            if moved and now > until:
                break
            # A request that has become interactive since has no one to make way for.
            if sequence.retry_at and now < sequence.retry_at and sequence.request.priority > Priority.INTERACTIVE:
                continue
            sequence.retry_at = None
            if (blocked and sequence.considered) or _is_following(sequence) or sequence.request.sink.congested():
                continue
            sequence.considered = True
            match = self._cache.tree.find(sequence.tokens, sequence.reusable)
            if not sequence.is_met_by(match):
                if self._pools.lacking(least := self._least(sequence, match)):
                    self.end(sequence, self.out_of_memory(sequence))
                    moved = True
                    continue
                urgent, quiet_at = self._urgent_room(sequence, now)
                if self._pools.lacking(total(least, urgent)):
                    sequence.retry_at = quiet_at
                    sequence.yielded_seconds += quiet_at - now
                    continue
                if self._follow(sequence, match):
                    continue
                preemptions = self._counters.preemptions
                if blocked or not self._clear_room(sequence, match, urgent):
                    blocked = True
                    continue
                if self._counters.preemptions > preemptions:  # which may have swept some of the match away
                    match = self._cache.tree.find(sequence.tokens, sequence.reusable)
            self._attach(sequence, match)
            moved = True
        return moved

    def next_retry(self) -> float | None:
        """When a sequence that has made way for more urgent work should be looked at again."""
        return min((sequence.retry_at for sequence in self.waiting if sequence.retry_at), default=None)

    def reserved_from(self, sequence: Sequence) -> Units:
        """What it must leave to idle interactive sessions."""
        return NOTHING if sequence.request.priority is Priority.INTERACTIVE else self._cache.protected()

    def is_alone(self, sequence: Sequence) -> bool:
        """Whether waiting could free nothing."""
        return len(self._cache.holders[RefKind.RUNNING]) == sequence.admitted

    def preempt_for(self, sequence: Sequence) -> bool:
        """Takes the memory of a sequence that is paused or has less right to it. That one rebuilds its state later."""
        return self._preempt(other for other in self.running if other.seniority > sequence.seniority)

    def out_of_memory(self, sequence: Sequence) -> OutOfMemory:
        needed = self._pools.bytes(sequence.footprint(self._pools, len(sequence.tokens)))
        pinned = self._pools.bytes(self._cache.units[RefKind.SNAPSHOT])
        advice = f", of which named snapshots pin {pinned}; drop some, or" if pinned else ";"
        return OutOfMemory(
            f"{len(sequence.tokens)} tokens need {needed} bytes of state, and the budget is {self._pools.budget}"
            f"{advice} raise --cache-bytes",
            needed=needed,
            available=self._pools.budget - pinned,
        )

    def _attach(self, sequence: Sequence, match: Match) -> None:
        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.attach(self._cache, match)
        sequence.admitted = True
        if sequence.needs_op:
            self.end(sequence)

    def _follow(self, sequence: Sequence, match: Match) -> bool:
        """Waits for a sequence that is about to compute the same tokens."""
        start, stop = match.position, match.position + WORTH_SHARING
        if stop > sequence.reusable:
            return False
        upcoming, best = sequence.tokens[start:stop], stop - 1
        sequence.leader = None
        for other in self.running:
            if other.tokens[start:stop] == upcoming and sequence.can_follow(other):
                shared = min(common_prefix(other.tokens, sequence.tokens), sequence.reusable)
                if shared > max(best, other.block_table.position):
                    sequence.leader, best = (other, shared), shared
        if sequence.leader:
            sequence.leader[0].forks.add(best)
        return sequence.leader is not None

    def _least(self, sequence: Sequence, match: Match) -> Units:
        """What memory would hold if nothing else ran."""
        need = self._need(sequence, len(sequence.tokens), match, RefKind.SNAPSHOT)
        return total(self._cache.units[RefKind.SNAPSHOT], need)

    def _need(self, sequence: Sequence, length: int, match: Match, pinned: RefKind) -> Units:
        """The footprint of a context, less the shared pages that have this kind of reference or a stronger one."""
        full, window, slots = sequence.footprint(self._pools, length)
        return full - sum(page.ref_kind <= pinned for page in sequence.shared_pages(match)), window, slots

    def _urgent_room(self, sequence: Sequence, now: float) -> tuple[Units, float]:
        """What more urgent contexts that ran lately would need to run again, and when the first will count as quiet."""
        room, quiet_at = NOTHING, now + MOST_YIELDED_SECONDS
        for priority, (tokens, ran_at) in self._recent.items():
            until = ran_at + QUIET_SECONDS * 2 ** min(sequence.num_preemptions, 8)
            if priority < sequence.request.priority and now < until and not _has_yielded_enough(sequence):
                full, window, slots = self._pools.footprint(len(tokens))
                room = total(room, (full - common_prefix(tokens, sequence.tokens) // PAGE_TOKENS, window, slots))
                quiet_at = min(quiet_at, until)
        return room, quiet_at

    def _clear_room(self, sequence: Sequence, match: Match, urgent: Units) -> bool:
        while not self.is_alone(sequence):
            need = self._need(sequence, sequence.expected_length, match, RefKind.RUNNING)
            reserved = list(map(max, self.reserved_from(sequence), urgent))
            promised = [self._promised(other) for other in self.running]
            if not self._pools.lacking(total(self._cache.pinned(), reserved, need, *promised)):
                break
            less_urgent = (other for other in self.running if other.request.priority > sequence.request.priority)
            if not self._preempt(other for other in less_urgent if not _has_yielded_enough(other)):
                return False
        return True

    def _promised(self, sequence: Sequence) -> Units:
        """What an admitted sequence is expected to take yet."""
        wanted = sequence.footprint(self._pools, sequence.expected_length)
        return [max(0, want - has) for want, has in zip(wanted, sequence.block_table.units(), strict=True)]

    def _preempt(self, candidates: Iterable[Sequence]) -> bool:
        paused = [sequence for sequence in self.running if sequence.request.sink.congested()]
        victims = list(filter(_can_yield, paused)) or list(filter(_can_yield, candidates))
        if not victims:
            return False
        victim = max(victims, key=lambda sequence: sequence.seniority)
        if victim.in_flight:
            self.drop(self._tick_of(victim))
        self.remove(victim)
        if not victim.ended:
            self.add(victim)
        victim.num_preemptions += 1
        self._counters.preemptions += 1
        return True

    def _tick_of(self, sequence: Sequence) -> Tick:
        return next(tick for tick in (*self.ticks, *self.span_ticks) if sequence in tick.sequences)


def _can_yield(sequence: Sequence) -> bool:
    """An op may be using the pages of one that has ended, unless it has stopped for an image to be encoded."""
    return not sequence.ended or sequence.images.tile_at(sequence.block_table.position) is not None


def _has_yielded_enough(sequence: Sequence) -> bool:
    return sequence.yielded_seconds >= MOST_YIELDED_SECONDS


def _is_following(sequence: Sequence) -> bool:
    if sequence.leader:
        leader, shared = sequence.leader
        if leader.admitted and leader.block_table.position < shared and sequence.can_follow(leader):
            return True
        sequence.leader = None
    return False
