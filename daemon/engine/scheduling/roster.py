"""Decides which strands hold memory: admits them, makes them wait for a shared prefix or for room, and preempts."""

from collections import deque
from collections.abc import Iterable

from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import NOTHING, Units, total
from tokend.daemon.engine.memory.tree import Claim, Match, Page, common_prefix
from tokend.daemon.engine.requests import Priority
from tokend.daemon.engine.scheduling.strands import Strand
from tokend.daemon.engine.scheduling.tick import Tick
from tokend.daemon.engine.stats import Counters
from tokend.kernels.errors import OutOfMemory

WORTH_SHARING = 16  # tokens, for which a strand waits on another instead of computing them too


class Roster:
    def __init__(self, cache: Cache, counters: Counters) -> None:
        self.waiting: dict[Strand, None] = {}
        self.active: dict[Strand, None] = {}
        self.ticks: list[Tick] = []  # under way or set aside, newest last
        self.ended: deque[tuple[Strand, Exception | None]] = deque()  # they stay pinned until they are removed
        self._cache, self._pools, self._counters = cache, cache.pools, counters

    def add(self, strand: Strand) -> None:
        self.waiting[strand] = None

    def end(self, strand: Strand, error: Exception | None = None) -> None:
        strand.ended = True
        self.waiting.pop(strand, None)
        self.ended.append((strand, error))

    def remove(self, strand: Strand) -> None:
        """What it computed stays in the cache."""
        self.waiting.pop(strand, None)
        if not strand.admitted:
            return
        if strand.in_flight:
            tick = self._tick_of(strand)
            if not tick.abandon(strand):
                self.drop(tick)
        strand.admitted = False
        del self.active[strand]
        strand.cursor.release()

    def drop(self, tick: Tick) -> None:
        self.close(tick)
        self._counters.dropped_ticks += 1

    def close(self, tick: Tick) -> None:
        self.ticks.remove(tick)
        tick.close()

    def admit(self) -> bool:
        """Goes through the waiting in order. Nothing passes one that lacks room, unless it needs none."""
        moved = blocked = False
        for strand in sorted(self.waiting, key=lambda strand: strand.seniority):
            if (blocked and strand.considered) or _is_following(strand) or strand.job.congested():
                continue
            strand.considered = True
            match = self._cache.tree.find(strand.tokens, strand.reusable)
            if not strand.is_met_by(match):
                if self._pools.lacking(self._least(strand, match)):
                    self.end(strand, self.out_of_memory(strand))
                    moved = True
                    continue
                if self._follow(strand, match):
                    continue
                preemptions = self._counters.preemptions
                if blocked or not self._clear_room(strand, match):
                    blocked = True
                    continue
                if self._counters.preemptions > preemptions:  # which may have swept some of the match away
                    match = self._cache.tree.find(strand.tokens, strand.reusable)
            self._attach(strand, match)
            moved = True
        return moved

    def kept_from(self, strand: Strand) -> Units:
        return NOTHING if strand.job.priority is Priority.INTERACTIVE else self._cache.protected()

    def is_alone(self, strand: Strand) -> bool:
        """Whether waiting could free nothing."""
        return len(self._cache.holders[Claim.RUNNING]) == strand.admitted

    def preempt_for(self, strand: Strand) -> bool:
        """Takes the memory of a strand that is paused or has less right to it. That one rebuilds its state later."""
        return self._preempt(other for other in self.active if other.seniority > strand.seniority)

    def out_of_memory(self, strand: Strand) -> OutOfMemory:
        needed = self._pools.bytes(self._pools.footprint(len(strand.tokens)))
        pinned = self._pools.bytes(self._cache.units[Claim.SNAPSHOT])
        advice = f", of which named snapshots pin {pinned}; drop some, or" if pinned else ";"
        return OutOfMemory(
            f"{len(strand.tokens)} tokens need {needed} bytes of state, and the budget is {self._pools.budget}"
            f"{advice} raise --cache-bytes",
            needed=needed,
            available=self._pools.budget - pinned,
        )

    def _attach(self, strand: Strand, match: Match) -> None:
        del self.waiting[strand]
        self.active[strand] = None
        strand.attach(self._cache, match)
        strand.admitted = True
        if strand.finished:
            self.end(strand)

    def _follow(self, strand: Strand, match: Match) -> bool:
        """Waits for a strand that is about to compute the same tokens."""
        start, stop = match.position, match.position + WORTH_SHARING
        if stop > strand.reusable:
            return False
        upcoming, best = strand.tokens[start:stop], stop - 1
        strand.leader = None
        for other in self.active:
            if other.tokens[start:stop] == upcoming and strand.can_follow(other):
                shared = min(common_prefix(other.tokens, strand.tokens), strand.reusable)
                if shared > max(best, other.cursor.position):
                    strand.leader, best = (other, shared), shared
        if strand.leader:
            strand.leader[0].forks.add(best)
        return strand.leader is not None

    def _least(self, strand: Strand, match: Match) -> Units:
        """What memory would hold if nothing else ran."""
        need = self._need(len(strand.tokens), strand.shared_pages(match), Claim.SNAPSHOT)
        return total(self._cache.units[Claim.SNAPSHOT], need)

    def _need(self, length: int, shared: Iterable[Page], pinned: Claim) -> Units:
        """The footprint of a context, less the shared pages that have this claim or a stronger one."""
        full, window, slots = self._pools.footprint(length)
        return full - sum(page.claim <= pinned for page in shared), window, slots

    def _clear_room(self, strand: Strand, match: Match) -> bool:
        while not self.is_alone(strand):
            need = self._need(strand.expected_length, strand.shared_pages(match), Claim.RUNNING)
            promised = [self._promised(other) for other in self.active]
            if not self._pools.lacking(total(self._cache.pinned(), self.kept_from(strand), need, *promised)):
                break
            if not self._preempt(other for other in self.active if other.job.priority > strand.job.priority):
                return False
        return True

    def _promised(self, strand: Strand) -> Units:
        """What an admitted strand is expected to take yet."""
        wanted = self._pools.footprint(strand.expected_length)
        return [max(0, want - has) for want, has in zip(wanted, strand.cursor.units(), strict=True)]

    def _preempt(self, candidates: Iterable[Strand]) -> bool:
        paused = [strand for strand in self.active if strand.job.congested()]
        victims = [s for s in paused if not s.ended] or [s for s in candidates if not s.ended]
        if not victims:
            return False
        victim = max(victims, key=lambda strand: strand.seniority)
        if victim.in_flight:
            self.drop(self._tick_of(victim))
        self.remove(victim)
        self.add(victim)
        self._counters.preemptions += 1
        return True

    def _tick_of(self, strand: Strand) -> Tick:
        return next(tick for tick in self.ticks if strand in tick.strands)


def _is_following(strand: Strand) -> bool:
    if strand.leader:
        leader, shared = strand.leader
        if leader.admitted and leader.cursor.position < shared and strand.can_follow(leader):
            return True
        strand.leader = None
    return False
