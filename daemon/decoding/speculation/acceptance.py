"""How often a kind of guess has come true."""

_PRIOR_WEIGHT = 6.0  # in guesses
_MEMORY = 64.0


class AcceptanceRate:
    """A running average that begins at a prior, and forgets."""

    __slots__ = ("_weight", "chance")

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._weight = _PRIOR_WEIGHT

    def record(self, right: bool) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.chance += (right - self.chance) / self._weight
