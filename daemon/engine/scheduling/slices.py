"""Shares the engine's thread by time, among steps that cannot be made small enough to share a tick."""

from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

from tokend.daemon.engine.request import Priority

SLICE_SECONDS = 0.05
SHARE_RATIO = 16  # of the time that one priority gets to that of the next


class Work(Protocol):
    @property
    def priority(self) -> Priority: ...

    @property
    def line(self) -> Hashable:
        """The same for the steps that follow one another, and so have one share between them."""


AnyWork = TypeVar("AnyWork", bound=Work)


class TimeShares:
    """Weighted fair queueing: the next slice goes to the line that would then be least ahead of its share."""

    def __init__(self) -> None:
        self._used: dict[Hashable, float] = {}  # seconds by weight, beyond those of the line that is furthest behind
        self._chosen: tuple[Hashable, int] = None, 1

    def choose(self, works: Sequence[AnyWork]) -> AnyWork:
        lines = [work.line for work in works]
        least = min((self._used[line] for line in lines if line in self._used), default=0.0)
        self._used = {line: self._used.get(line, least) - least for line in lines}
        chosen = min(works, key=lambda work: self._used[work.line] + SLICE_SECONDS * _weight(work))
        self._chosen = chosen.line, _weight(chosen)
        return chosen

    def charge(self, seconds: float) -> None:
        """For the work last chosen. A slice overruns by as long as its last operation takes."""
        line, weight = self._chosen
        self._used[line] += seconds * weight


def _weight(work: Work) -> int:
    return int(SHARE_RATIO**work.priority)
