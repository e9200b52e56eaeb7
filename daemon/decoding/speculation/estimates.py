"""Running estimates of what a draft is worth: how often guesses come true, and what a step costs by its rows."""

import math

_PRIOR_WEIGHT = 6.0  # in guesses
_MEMORY = 64.0


class AcceptanceRate:
    """How often a kind of guess has come true: a running average that begins at a prior, and forgets."""

    __slots__ = ("_memory", "_weight", "chance")

    def __init__(self, prior: float, steadiness: float = 1.0) -> None:
        """A steadier one holds to its prior and to old guesses for so many times as long."""
        self.chance = prior
        self._weight, self._memory = _PRIOR_WEIGHT * steadiness, _MEMORY * steadiness

    def record(self, right: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.chance += (right - self.chance) / self._weight


# For each doubling of the rows (1 to 2, 2 to 4, ...), the cost grows as rows ** exponent. The first guess is a CPU's:
# a few rows hide behind reading the weights. The limits keep likely drafts worth trying, and so measured, even after
# a run of bad timings.
_FIRST_GUESS = (0.15, 0.45, 0.8, 0.9, 0.93, 0.95)
_STEEPEST = (0.6, 0.75, 0.92, 0.96, 0.98, 1.0)
_FLATTEST = 0.02
_FIRST_RATE, _LAST_RATE = 0.25, 0.04  # a doubling is learnt quickly at first, and then without following noise
_LARGEST_ERROR = 0.3  # in log2 of seconds; what lies beyond is noise


def _doublings(rows: int) -> list[float]:
    """How far `rows` reaches into each doubling. The last one has no end."""
    reach, last = math.log2(rows), len(_FIRST_GUESS) - 1
    return [min(max(reach - step, 0), 1 if step < last else math.inf) for step in range(last + 1)]


class StepCosts:
    """Learns from the ratio of each tick's time to the one before, in which the context's depth and the load cancel."""

    def __init__(self) -> None:
        self.unit_seconds: float | None = None  # what one row alone has lately taken
        self._exponents = list(_FIRST_GUESS)
        self._rates = [_FIRST_RATE] * len(_FIRST_GUESS)
        self._relative: dict[int, float] = {}
        self._last: tuple[int, float] | None = None

    def relative(self, rows: int) -> float:
        """The cost of a step of so many rows, in steps of one."""
        cost = self._relative.get(rows)
        if cost is None:
            cost = self._relative[rows] = 2 ** sum(map(float.__mul__, self._exponents, _doublings(rows)))
        return cost

    def observe(self, rows: int, seconds: float) -> None:
        if rows < 1 or seconds <= 0:
            return
        if self._last is not None and self._last[0] != rows:
            self._learn(*self._last, rows, seconds)
        self._last = rows, seconds
        self.unit_seconds = follow(self.unit_seconds, seconds / self.relative(rows))

    def _learn(self, rows_before: int, seconds_before: float, rows: int, seconds: float) -> None:
        """One step of normalized least mean squares."""
        error = math.log2(seconds / seconds_before * self.relative(rows_before) / self.relative(rows))
        spans = [now - before for now, before in zip(_doublings(rows), _doublings(rows_before), strict=True)]
        step = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR) / max(sum(span * span for span in spans), 1)
        for at, span in enumerate(spans):
            if span:
                rate = self._rates[at]
                self._exponents[at] = min(max(self._exponents[at] + rate * step * span, _FLATTEST), _STEEPEST[at])
                self._rates[at] = max(rate / (1 + rate * min(span * span, 1) / 2), _LAST_RATE)
        self._relative.clear()


def follow(estimate: float | None, seconds: float) -> float:
    """A running estimate of a time. Noise only ever adds to one, so it falls quickly and rises slowly."""
    if estimate is None:
        return seconds
    return (estimate + seconds) / 2 if seconds < estimate else min(0.9 * estimate + 0.1 * seconds, 1.1 * estimate)
