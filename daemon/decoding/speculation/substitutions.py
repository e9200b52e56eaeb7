"""The differences between a text and its copy that are likely to come again, as in a renaming."""

from array import array

from msgspec import Struct

from tokend.daemon.decoding.speculation.estimates import AcceptanceRate

MAX_TOKENS = 8  # on either side. A longer difference seldom comes twice
_PRIOR, _STEADINESS = 0.55, 0.3  # so a new one is guessed again, but not once the copy has gone on without it


class Substitution(Struct, frozen=True):
    old: "array[int]"
    new: "array[int]"  # it begins with another token than `old` does
    rate: AcceptanceRate  # how often it has been made where the copy came to `old`


class Substitutions:
    """Keeps the latest for each first token of `old`."""

    def __init__(self) -> None:
        self._by_token: dict[int, Substitution] = {}

    def learn(self, old: "array[int]", new: "array[int]") -> None:
        known = self._by_token.get(old[0])
        if max(len(old), len(new)) <= MAX_TOKENS and not (known and (known.old, known.new) == (old, new)):
            self._by_token[old[0]] = Substitution(old, new, AcceptanceRate(_PRIOR, _STEADINESS))

    def find(self, tokens: "array[int]", position: int) -> Substitution | None:
        known = self._by_token.get(tokens[position])
        return known if known and tokens[position : position + len(known.old)] == known.old else None
