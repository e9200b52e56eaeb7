"""Builds each tick's draft from forced tokens, copies and the draft model, for as long as another row pays."""

from collections.abc import Sequence

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.model_guesses import ModelGuesses
from tokend.daemon.decoding.speculation.ngrams import NgramProposer

_PREDICTION_TRIAL = 4  # with a prediction, so many tokens are drafted whatever they cost


class DraftGain:
    """A tick's expected tokens and cost, as rows join it. The measure is tokens a second for the whole batch."""

    def __init__(self, costs: StepCosts, rows: int) -> None:
        self._costs, self._rows = costs, rows
        self._tokens = float(rows)
        self._all_right = 1.0  # the chance that the whole draft so far is right
        self._spent = 0.0  # on the draft model

    def pays(self, chance: float, price: float = 0.0) -> bool:
        cost = self._costs.relative(self._rows)
        added = self._costs.relative(self._rows + 1) - cost + price
        return self._all_right * chance * (cost + self._spent) > self._tokens * added

    def spend(self, price: float) -> None:
        self._spent += price

    def add(self, chance: float) -> None:
        self._rows += 1
        self._all_right *= chance
        self._tokens += self._all_right


class Drafter:
    def __init__(
        self, processor: LogitsProcessor, prediction: Sequence[int], costs: StepCosts, model: ModelGuesses | None
    ) -> None:
        self._processor, self._costs, self._model = processor, costs, model
        # A prediction may be long, so it is indexed now, off the engine's thread. The context alone is indexed at the
        # first draft, which a decode of one token never reaches.
        self._ngrams = NgramProposer(processor.context, prediction) if prediction else None
        self._followed = len(processor.context)
        self._untried = _PREDICTION_TRIAL if prediction else 0

    def draft(self, room: int, beside: int) -> list[int]:
        gain, copied = DraftGain(self._costs, beside + 1), self._follow_context().guesses()
        draft: list[int] = []
        while len(draft) < room:
            copy = next(copied, None)
            token = self._next_token(draft, gain, copy, insist=copy is not None and len(draft) < self._untried)
            if token is None:
                break
            if copy is not None and token != copy[0]:
                copied = iter(())
            draft.append(token)
        self._untried -= len(draft)
        return draft

    def close(self) -> None:
        if self._model is not None:
            self._model.close()

    def _follow_context(self) -> NgramProposer:
        context = self._processor.context
        if self._ngrams is None:
            self._ngrams = NgramProposer(context[: self._followed], ())
        for token in context[self._followed :]:
            self._ngrams.take(token)
        self._followed = len(context)
        if self._model is not None:
            self._model.judge()
        return self._ngrams

    def _next_token(
        self, draft: list[int], gain: DraftGain, copy: tuple[int, float] | None, insist: bool
    ) -> int | None:
        guess, model = copy, self._model
        if (forced := self._processor.forced(draft)) is not None:
            guess = forced, 1.0
        elif model and not insist and _prefers(model, gain, copy, not draft) and (drawn := model.guess(draft)):
            gain.spend(model.price)
            guess = drawn if copy is None or drawn[1] > copy[1] else copy
            insist = model.on_trial and not draft
        if guess is None or not (insist or gain.pays(guess[1])) or not self._processor.admits(draft, guess[0]):
            return None
        gain.add(guess[1])
        return guess[0]


def _prefers(model: ModelGuesses, gain: DraftGain, copy: tuple[int, float] | None, first: bool) -> bool:
    """A copy is free, so the model must be likelier by what it costs."""
    chance, price, rival = model.acceptance.chance, model.price, 0.0 if copy is None else copy[1]
    if model.on_trial and first:
        return chance > rival
    return chance - price > rival and gain.pays(chance, price)
