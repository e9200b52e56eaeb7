"""Follows a text as it copies an earlier one, through the differences between them."""

import math
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from tokend.daemon.decoding.speculation.estimates import AcceptanceRate
from tokend.daemon.decoding.speculation.source import Guess
from tokend.daemon.decoding.speculation.substitutions import MAX_TOKENS, Substitution, Substitutions
from tokend.daemon.decoding.speculation.suffix_index import SuffixIndex

_BOUNDARY = -1  # between the prediction and the context, and for an image's rows. It is never guessed

# The chance that a copy goes on, by the tokens that match so far: 0, 1, 2, 3, 4 to 5, 6 to 9, 10 to 19, and more.
_CLASS_OF_LENGTH = (0, 1, 2, 3, 4, 4, *[5] * 4, *[6] * 10, 7)
_LONG = len(_CLASS_OF_LENGTH) - 1
_PRIORS = (0.0, 0.15, 0.38, 0.57, 0.7, 0.82, 0.94, 0.98)
_PRIORS_RESUMED = (0.3, 0.35, 0.6, 0.75, 0.82, 0.88, 0.95, 0.985)
_STEADINESS = (1, 1, 1, 1, 1.5, 2, 3, 3)  # one break in a long copy says little about the rest of it
# After a token that broke a copy: the chance that it only replaced one of the copy's, as in a list or a table.
_PRIORS_REPLACED = (0.1, 0.07, 0.18, 0.3)  # by the tokens that matched before it: 0, 1, 2, and more

_ESTABLISHED = 6  # a copy this long is worth returning to after a difference
_REJOINED = 2  # so many matching tokens show that it has returned
_SKIP = 24  # how far past the difference it may resume
_PATIENCE = 48  # for how many tokens it is waited for


class Place(Struct, frozen=True):
    position: int  # of the token that is copied next
    length: int  # tokens before it that match
    resumed: bool  # whether it carries on an established copy, or the prediction
    length_before: int | None = None  # if the newest token replaced one of a copy: how many matched before that
    inserted: Sequence[int] = ()  # the rest of a substitution, which comes before the token at `position`

    @property
    def is_established(self) -> bool:
        return self.length >= (_REJOINED if self.resumed else _ESTABLISHED)

    @property
    def length_class(self) -> int:
        return _CLASS_OF_LENGTH[min(self.length, _LONG)]

    @property
    def prior(self) -> float:
        return (_PRIORS_RESUMED if self.resumed else _PRIORS)[self.length_class]

    def advanced(self) -> "Place":
        if self.inserted:
            return Place(self.position, self.length + 1, self.resumed, inserted=self.inserted[1:])
        return Place(self.position + 1, self.length + 1, self.resumed)

    def substituted(self, substitution: Substitution) -> "Place":
        """The place after the substitution's first new token."""
        position = self.position + len(substitution.old)
        return Place(position, self.length + 1, self.resumed, inserted=substitution.new[1:])


class Break(Struct):
    """Where an established copy last differed from its original."""

    original: int  # the position of the token that was not copied
    copy: int  # and of the one that came instead
    is_learnt: bool = False


class CopyFinder:
    """It guesses at every token, drafted or not, so acceptance rates are measured even while nothing is drafted."""

    def __init__(self, context: "array[int]", prediction: Sequence[int], vocab: int, copies: bool) -> None:
        """Without `copies`, the context only says where in the prediction to look."""
        self._tokens = array("i", [*prediction, _BOUNDARY]) + (context if copies else context[-_LONG:])
        ids = np.frombuffer(self._tokens, np.int32)
        ids[(ids < 0) | (ids >= vocab)] = _BOUNDARY
        self._limit = math.inf if copies else len(prediction)
        self._index = SuffixIndex(self._tokens)
        self._rates = [list(map(AcceptanceRate, priors, _STEADINESS)) for priors in (_PRIORS, _PRIORS_RESUMED)]
        self._replaced_rates = list(map(AcceptanceRate, _PRIORS_REPLACED))
        self._substitutions = Substitutions()
        self._break: Break | None = None
        self._place = Place(0, _ESTABLISHED, True) if prediction else self._search(None)

    def guesses(self) -> Iterator[Guess]:
        """The tokens to come, each with its chance if those before it are right. They hold until the next `take`."""
        place = self._place
        guessed: list[int] = []
        while place is not None:
            beyond = place.position - len(self._tokens)  # a copy that reaches the end goes on to copy itself
            token = self._expected(place) if beyond < 0 or place.inserted else guessed[beyond]
            if token == _BOUNDARY:
                return
            substitution = self._substitution_at(place) if beyond < 0 else None
            goes_on, changes = self._rate_of(place).chance, substitution.rate.chance if substitution else 0.0
            if substitution and changes > 0.5:
                guess, place = Guess(substitution.new[0], goes_on * changes), place.substituted(substitution)
            else:
                guess, place = Guess(token, goes_on * (1 - changes)), place.advanced()
            guessed.append(guess.token)
            yield guess

    def take(self, token: int) -> None:
        place = self._place and self._follow(self._place, token)
        self._tokens.append(token)
        is_long = place and place.length >= _LONG and self._has_next(place)
        self._place = place = place if is_long else self._search(place)
        if place and place.resumed and self._break and not self._break.is_learnt:
            self._learn_difference(self._break, place.position)

    def _follow(self, place: Place, token: int) -> Place:
        """Where the same copy stands after that token."""
        substitution = self._substitution_at(place)
        if substitution and token in (substitution.old[0], substitution.new[0]):
            was_made = token == substitution.new[0]
            self._substitutions.record(substitution, was_made)
            if was_made:
                self._note_break(place)  # to learn it afresh if it ends otherwise
                return place.substituted(substitution)
        right = token == self._expected(place)
        self._rate_of(place).record(right)
        advanced = place.advanced()
        if right:
            return advanced
        self._note_break(place)
        return Place(advanced.position, 0, place.is_established, place.length)

    def _note_break(self, place: Place) -> None:
        """Until the copy has rejoined its original, a difference soon after another is a part of that one."""
        last, end = self._break, len(self._tokens)
        is_part_of_last = place.inserted or (last and not last.is_learnt and end - last.copy <= MAX_TOKENS)
        if place.is_established and not is_part_of_last:
            self._break = Break(place.position, end)

    def _expected(self, place: Place) -> int:
        return place.inserted[0] if place.inserted else self._tokens[place.position]

    def _substitution_at(self, place: Place) -> Substitution | None:
        return None if place.inserted else self._substitutions.find(self._tokens, place.position)

    def _learn_difference(self, last: Break, position: int) -> None:
        """Learns what differed, once the copy matches its original again.

        Neither side may be empty, so an insertion or a deletion also takes the token after it.
        """
        tokens = self._tokens
        shared = min(self._match_length(position), position - last.original - 1, len(tokens) - last.copy - 1)
        if shared >= _REJOINED:
            last.is_learnt = True
            old, new = tokens[last.original : position - shared], tokens[last.copy : -shared]
            self._substitutions.learn(tuple(old), tuple(new))

    def _rate_of(self, place: Place) -> AcceptanceRate:
        if place.length_before is not None:
            return self._replaced_rates[min(place.length_before, len(_PRIORS_REPLACED) - 1)]
        return self._rates[place.resumed][place.length_class]

    def _is_usable(self, position: int) -> bool:
        return self._tokens[position] != _BOUNDARY and position < self._limit

    def _has_next(self, place: Place) -> bool:
        return bool(place.inserted) or self._is_usable(place.position)

    def _search(self, followed: Place | None) -> Place | None:
        """The likeliest place. Among equals: the present one, one that resumes, the longest match, the latest."""
        places = [] if followed is None else [followed]
        places += [Place(position, self._match_length(position), True) for position in self._resumptions()]
        found = self._index.candidates(near=self._break.original if self._break else len(self._tokens))
        matches = [(self._match_length(position), position) for position in found if self._is_usable(position)]
        length, position = max(matches, default=(0, 0))
        if length:
            places.append(Place(position, length, False))
        return max(filter(self._has_next, places), key=lambda place: place.prior, default=None)

    def _resumptions(self) -> list[int]:
        """Where the copy that broke off may go on: after the newest token, if that lies just ahead."""
        last, tokens = self._break, self._tokens
        if last is None or len(tokens) - last.copy > _PATIENCE:
            return []
        stop = min(last.original + _SKIP, len(tokens) - 1)
        return [at + 1 for at in range(last.original, stop) if tokens[at] == tokens[-1]]

    def _match_length(self, position: int) -> int:
        tokens, length, most = self._tokens, 0, min(position, _LONG)
        while length < most and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
