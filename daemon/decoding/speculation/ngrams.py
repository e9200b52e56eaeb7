"""Guesses that the text goes on as it did at some place in the context or the client's prediction."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.estimates import AcceptanceRate, StepCosts
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source, Verified
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.models.text.tokenizer import Tokenizer

# An entry packs hashes of the four tokens before a position, the nearest first, above the position itself. In sorted
# order, its neighbours are then the positions with the longest such match.
_HASH_BITS = (15, 9, 8, 7)
_POSITION_BITS = 24
_MULTIPLIER = 0x9E3779B1
_NEIGHBOURS = 6


class SuffixIndex:
    """Finds earlier places in `tokens` that end as it does. Its owner may append to it."""

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._indexed = len(tokens)  # every position below this has an entry
        hashes = np.array(tokens, np.int64) * _MULTIPLIER >> 16
        entries = np.zeros(len(tokens), np.int64)
        for back, bits in enumerate(_HASH_BITS, 1):
            entries <<= bits
            entries[back:] |= hashes[:-back] & (1 << bits) - 1
        entries = entries << _POSITION_BITS | np.arange(len(tokens)) % (1 << _POSITION_BITS)
        entries.sort()
        self._built = entries.data
        self._added = array("q")  # kept apart, so that adding one does not move all the others

    def candidates(self, near: int) -> list[int]:
        """Positions that may follow the same tokens as the end does. Among equals, those about `near` are chosen."""
        for position in range(self._indexed, len(self._tokens)):
            entry = self._entry(position, position)
            self._added.insert(bisect_left(self._added, entry), entry)
        self._indexed = len(self._tokens)
        wanted = self._entry(len(self._tokens), near)
        same_last_token = _POSITION_BITS + sum(_HASH_BITS[1:])
        found = []
        for entries in (self._built, self._added):
            at = bisect_left(entries, wanted)
            nearby = entries[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            found += [entry % (1 << _POSITION_BITS) for entry in nearby if not (entry ^ wanted) >> same_last_token]
        return found

    def _entry(self, end: int, position: int) -> int:
        entry = 0
        for back, bits in enumerate(_HASH_BITS, 1):
            hashed = self._tokens[end - back] * _MULTIPLIER >> 16 if back <= end else 0
            entry = entry << bits | hashed & (1 << bits) - 1
        return entry << _POSITION_BITS | position % (1 << _POSITION_BITS)


_BOUNDARY = -1  # between the prediction and the context, and for an image's rows. No copy goes past it

# The chance that a copy goes on, by the tokens that match so far: 0, 1, 2, 3, 4 to 5, 6 to 9, 10 to 19, and more.
_CLASS_OF_LENGTH = (0, 1, 2, 3, 4, 4, *[5] * 4, *[6] * 10, 7)
_LONG = len(_CLASS_OF_LENGTH) - 1
_PRIORS = (0.0, 0.15, 0.38, 0.57, 0.7, 0.82, 0.94, 0.98)
_PRIORS_RESUMED = (0.3, 0.35, 0.6, 0.75, 0.82, 0.88, 0.95, 0.985)
_STEADINESS = (1, 1, 1, 1, 1.5, 2, 3, 3)  # one break in a long copy says little about the rest of it
# After a new token, which matches nowhere: the chance that it only replaced one of a copy, as in a list or a table.
_PRIORS_REPLACED = (0.1, 0.07, 0.18, 0.3)  # by the tokens that matched before it: 0, 1, 2, and more

_ESTABLISHED = 6  # a copy this long is worth returning to after a difference
_SKIP = 24  # how far past the difference it may resume
_PATIENCE = 48  # for how many tokens it is waited for
_PREDICTION_TRIAL = 4  # with a prediction, so many tokens are drafted whatever they cost


class Place(Struct, frozen=True):
    position: int  # of the token that is guessed next
    length: int  # tokens before it that match
    resumed: bool  # whether it carries on an established copy, or the prediction
    length_before: int | None = None  # if the newest token replaced one of a copy: how many matched before that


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
        self._left: tuple[int, int] | None = None  # where the last established copy broke off, and the length then
        self._place = Place(0, _ESTABLISHED, True) if prediction else self._search(None)

    def guess(self, ahead: int) -> Guess | None:
        """The token that comes after so many others of the copy."""
        if (place := self._place) is None:
            return None
        period = len(self._tokens) - place.position  # a copy that reaches the end goes on to copy itself
        token = self._tokens[place.position + ahead % period]
        return None if token == _BOUNDARY else Guess(token, self._rate_of(place, ahead).chance)

    def take(self, token: int) -> None:
        place, continued = self._place, None
        if place is not None:
            right = self._tokens[place.position] == token
            self._rate_of(place).record(right)
            if right:
                continued = Place(place.position + 1, place.length + 1, place.resumed)
            elif place.length >= (2 if place.resumed else _ESTABLISHED):
                self._left = place.position, len(self._tokens)
        self._tokens.append(token)
        is_long = continued is not None and continued.length >= _LONG and self._is_usable(continued.position)
        self._place = continued if is_long else self._search(continued)
        if self._place is None and place and not continued and self._is_usable(place.position + 1):
            self._place = Place(place.position + 1, 0, False, place.length)

    def _rate_of(self, place: Place, ahead: int = 0) -> AcceptanceRate:
        if place.length_before is not None and not ahead:
            return self._replaced_rates[min(place.length_before, len(_PRIORS_REPLACED) - 1)]
        return self._rates[place.resumed][_CLASS_OF_LENGTH[min(place.length + ahead, _LONG)]]

    def _is_usable(self, position: int) -> bool:
        return self._tokens[position] != _BOUNDARY and position < self._limit

    def _search(self, continued: Place | None) -> Place | None:
        """The likeliest place. Among equals: the present one, one that resumes, the longest match, the latest."""
        end = len(self._tokens)
        places = [] if continued is None else [continued]
        places += [Place(position, self._match_length(position), True) for position in self._resumptions()]
        found = self._index.candidates(near=end if self._left is None else self._left[0])
        matches = [(self._match_length(position), position) for position in found if self._is_usable(position)]
        length, position = max(matches, default=(0, 0))
        if length:
            places.append(Place(position, length, False))
        return max((place for place in places if self._is_usable(place.position)), key=self._merit, default=None)

    def _merit(self, place: Place) -> float:
        return (_PRIORS_RESUMED if place.resumed else _PRIORS)[_CLASS_OF_LENGTH[min(place.length, _LONG)]]

    def _resumptions(self) -> list[int]:
        """Where the copy that broke off may go on: after the newest token, if that lies just ahead, or in step."""
        if self._left is None:
            return []
        (position, length), tokens = self._left, self._tokens
        since = len(tokens) - length
        if since > _PATIENCE:
            return []
        stop = min(position + _SKIP, len(tokens) - 1)
        positions = [at + 1 for at in range(position, stop) if tokens[at] == tokens[-1]]
        return [*positions, position + 1] if since == 1 else positions

    def _match_length(self, position: int) -> int:
        tokens, length, most = self._tokens, 0, min(position, _LONG)
        while length < most and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


class ContextProposer(Proposer):
    def __init__(self, context: "array[int]", prediction: Sequence[int], vocab: int, copies: bool) -> None:
        self._context, self._followed, self._vocab = context, len(context), vocab
        # A prediction may be long, so it is indexed now, off the engine's thread. The context alone is indexed at the
        # first draft, which a decode of one token never reaches.
        self._finder = CopyFinder(context, prediction, vocab, copies) if prediction else None
        self._untried = _PREDICTION_TRIAL if prediction else 0
        self._copied: list[int] = []  # in this draft

    def insists(self, draft: Sequence[int]) -> bool:
        return len(draft) < self._untried

    def follow(self) -> None:
        if self._finder is None:
            self._finder = CopyFinder(self._context[: self._followed], (), self._vocab, copies=True)
        for token in self._context[self._followed :]:
            self._finder.take(token)
        self._followed = len(self._context)
        self._copied.clear()

    def guess(self, draft: Sequence[int]) -> Guess | None:
        assert self._finder is not None
        for ahead in range(len(self._copied), len(draft) + 1):
            if (guess := self._finder.guess(ahead)) is None:
                return None
            self._copied.append(guess.token)
        return guess if self._copied[:-1] == draft else None

    def observe(self, rows: Verified) -> None:
        self._untried -= len(rows.draft)


class ContextSource(Source[ContextProposer]):
    name = "context"

    def __init__(self, tokenizer: Tokenizer, *, copies: bool = True) -> None:
        """Without `copies`, it still follows a prediction, which the client asked for."""
        self._tokenizer, self._copies = tokenizer, copies

    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> ContextProposer | None:
        prediction = command.prediction or ()
        if isinstance(prediction, str):
            prediction = self._tokenizer.encode(prediction, continuation=True)
        if not (prediction or self._copies):
            return None
        return ContextProposer(processor.context, prediction, self._tokenizer.size, self._copies)

    def guess(self, asks: Sequence[Ask[ContextProposer]]) -> list[Guess | None]:
        return [ask.proposer.guess(ask.draft) for ask in asks]
