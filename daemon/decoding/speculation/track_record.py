"""How often a model's guesses come true: in all, and by how sure of them it was."""

from array import array
from bisect import bisect
from collections.abc import Sequence

from tokend.daemon.decoding.speculation.estimates import AcceptanceRate
from tokend.daemon.decoding.speculation.source import Guess
from tokend.kernels.sampling import Pick

_PRIOR = 0.65
_CONFIDENCE_STEPS = (-1.5, -0.7, -0.2)  # the guesser's own log-probability of its guess
_PRIORS_BY_CONFIDENCE = (0.35, 0.55, 0.75, 0.93)


class TrackRecord:
    def __init__(self) -> None:
        self.acceptance = AcceptanceRate(_PRIOR)
        self._by_confidence = [AcceptanceRate(prior) for prior in _PRIORS_BY_CONFIDENCE]
        # Guesses not yet known to be right or wrong: the context's length then, and a draft that ends in the guess.
        self.unjudged: list[tuple[int, list[int], AcceptanceRate]] = []

    def note(self, pick: Pick, length: int, draft: Sequence[int]) -> Guess | None:
        """The guess that `pick` makes after a context of this length and `draft`, if its logits were finite."""
        if pick.token is None or pick.logprob is None:
            self.acceptance.record(False)
            return None
        acceptance = self._by_confidence[bisect(_CONFIDENCE_STEPS, pick.logprob)]
        self.unjudged.append((length, [*draft, pick.token], acceptance))
        return Guess(pick.token, acceptance.chance)

    def judge(self, context: "array[int]") -> None:
        """Learn from the last draft's guesses, as far as the context has followed them."""
        for start, path, acceptance in self.unjudged:
            came = context[start : start + len(path)].tolist()
            if len(came) == len(path) and came[:-1] == path[:-1]:
                acceptance.record(came == path)
                self.acceptance.record(came == path)
        self.unjudged.clear()
