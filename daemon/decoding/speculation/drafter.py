"""Builds a tick's drafts from forced tokens and the sources' guesses, for as long as another row pays."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source


class DraftGain:
    """A tick's expected tokens and cost, as rows join it. The measure is tokens a second for the whole batch."""

    def __init__(self, costs: StepCosts, rows: int) -> None:
        self._costs, self._rows = costs, rows
        self._tokens = float(rows)
        self._spent = 0.0  # on guesses

    def pays(self, tokens: float, price: float = 0.0) -> bool:
        """Whether a row that is expected to give so many tokens raises the rate."""
        cost = self._costs.relative(self._rows)
        added = self._costs.relative(self._rows + 1) - cost + price
        return tokens * (cost + self._spent) > self._tokens * added

    def spend(self, price: float) -> None:
        self._spent += price

    def add(self, tokens: float) -> None:
        self._rows += 1
        self._tokens += tokens


class Draft:
    """One decode's draft, while it grows."""

    def __init__(self, processor: LogitsProcessor, proposers: Mapping[Source[Any], Proposer], room: int) -> None:
        self.tokens: list[int] = []
        self.error: Exception | None = None  # a fault in one decode's draft ends that decode alone
        self.proposers = proposers
        self.guess: Guess | None = None  # the best so far for the next token
        self._processor, self._room = processor, room
        self._all_right = 1.0  # the chance that every token so far is right
        self._forced = self._insisted = False

    @property
    def expected_tokens(self) -> float:
        """From the row of the present guess."""
        return 0.0 if self.guess is None else self._all_right * self.guess.chance

    def begin_token(self) -> None:
        if not self.tokens:
            for proposer in self.proposers.values():
                proposer.follow()
        forced = self._processor.forced(self.tokens)
        self.guess = None if forced is None else Guess(forced, 1.0)
        self._forced, self._insisted = forced is not None, False

    def asks(self, source: Source[Any], gain: DraftGain) -> bool:
        """A guess that has a price must be likelier than a free one by that price."""
        proposer = self.proposers.get(source)
        if proposer is None or self._forced or self.error:
            return False
        if not (price := proposer.price):
            return True
        chance, rival = proposer.expected_chance, 0.0 if self.guess is None else self.guess.chance
        if proposer.insists(self.tokens):
            return chance > rival
        return not self._insisted and chance - price > rival and gain.pays(self._all_right * chance, price)

    def hear(self, source: Source[Any], guess: Guess, gain: DraftGain) -> None:
        proposer, self.guess = self.proposers[source], guess
        self._insisted = self._insisted or proposer.insists(self.tokens)
        gain.spend(proposer.price)

    def grow(self, gain: DraftGain) -> bool:
        """Takes the guess if it pays. Returns whether the draft may grow further."""
        tokens = self.expected_tokens
        if self.guess is None or self.error or not (self._insisted or gain.pays(tokens)):
            return False
        if not self._processor.admits(self.tokens, self.guess.token):
            return False
        gain.add(tokens)
        self._all_right = tokens
        self.tokens.append(self.guess.token)
        return len(self.tokens) < self._room


def grow_drafts(drafts: Sequence[Draft], sources: Sequence[Source[Any]], gain: DraftGain) -> None:
    """A token for each draft in a round, so that a source that runs a model can take one step for them all."""
    while drafts:
        for draft in drafts:
            try:
                draft.begin_token()
            except Exception as error:
                draft.error = error
        for source in sources:
            if asking := [draft for draft in drafts if draft.asks(source, gain)]:
                _ask(source, asking, gain)
        growing = []
        for draft in sorted(drafts, key=lambda draft: -draft.expected_tokens):
            try:
                if draft.grow(gain):
                    growing.append(draft)
            except Exception as error:
                draft.error = error
        drafts = growing


def _ask(source: Source[Any], drafts: Sequence[Draft], gain: DraftGain) -> None:
    try:
        guesses = source.guess([Ask(draft.proposers[source], draft.tokens, draft.guess) for draft in drafts])
    except Exception as error:
        for draft in drafts:
            draft.error = error
        return
    for draft, guess in zip(drafts, guesses, strict=True):
        if guess is not None:
            draft.hear(source, guess, gain)
