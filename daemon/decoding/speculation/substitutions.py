"""The differences between a text and its copy that are likely to come again, as in a renaming."""

from array import array

from msgspec import Struct

from tokend.daemon.decoding.speculation.estimates import AcceptanceRate

MAX_TOKENS = 8  # on either side. A longer difference seldom comes twice
_PRIOR = 0.45  # just under a half, so that no change is drafted until one has come twice
_STEADINESS = 0.3  # low, so that twice is enough


class Substitution(Struct):
    old: tuple[int, ...]
    new: tuple[int, ...]  # it begins with another token than `old` does
    rate: AcceptanceRate  # how often the copy went on with `new`, and not with `old`


class Substitutions:
    """Those of one decode. Until the copy comes to their old tokens again, they share one rate.

    So once one name has been changed twice, a second is drafted after its first change. Among scattered corrections,
    that rate falls, and drafts run on past them.
    """

    def __init__(self) -> None:
        self._by_old: dict[tuple[int, ...], Substitution] = {}
        self._first_tokens: set[int] = set()
        self._shared_rate = AcceptanceRate(_PRIOR, _STEADINESS)

    def learn(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        known = self._by_old.get(old)
        if max(len(old), len(new)) <= MAX_TOKENS and (known is None or known.new != new):
            self._by_old[old] = Substitution(old, new, self._shared_rate)
            self._first_tokens.add(old[0])

    def find(self, tokens: "array[int]", position: int) -> Substitution | None:
        """The one with the most old tokens that match from there."""
        if tokens[position] not in self._first_tokens:
            return None
        ahead = tuple(tokens[position : position + MAX_TOKENS])
        return next(filter(None, (self._by_old.get(ahead[:count]) for count in range(len(ahead), 0, -1))), None)

    def record(self, substitution: Substitution, was_made: bool) -> None:
        if substitution.rate is self._shared_rate:
            self._shared_rate.record(was_made)
            substitution.rate = AcceptanceRate(_PRIOR, _STEADINESS)
        substitution.rate.record(was_made)
