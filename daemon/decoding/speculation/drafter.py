"""Builds each tick's draft from forced tokens, copies and the draft model, for as long as another row pays."""

from collections.abc import Sequence

from tokend.daemon.decoding.frontier import Frontier
from tokend.daemon.decoding.speculation.copies import Copies
from tokend.daemon.decoding.speculation.costs import StepCosts
from tokend.daemon.decoding.speculation.model_guesses import ModelGuesses

_PREDICTION_TRIAL = 4  # with a prediction, so many tokens are drafted whatever they cost


class Tick:
    """A tick's expected tokens and cost, as rows join it. The measure is tokens a second for the whole batch."""

    def __init__(self, costs: StepCosts, rows: int) -> None:
        self._costs, self._rows = costs, rows
        self._tokens, self._reached = float(rows), 1.0  # `_reached` is the chance that the whole draft is right
        self._spent = 0.0  # on the draft model

    def pays(self, chance: float, price: float = 0.0) -> bool:
        cost = self._costs.relative(self._rows)
        added = self._costs.relative(self._rows + 1) - cost + price
        return self._reached * chance * (cost + self._spent) > self._tokens * added

    def spend(self, price: float) -> None:
        self._spent += price

    def add(self, chance: float) -> None:
        self._rows += 1
        self._reached *= chance
        self._tokens += self._reached


class Drafter:
    def __init__(
        self, frontier: Frontier, prediction: Sequence[int], costs: StepCosts, model: ModelGuesses | None
    ) -> None:
        self._frontier, self._prediction, self._costs, self._model = frontier, prediction, costs, model
        self._copies: Copies | None = None  # made late: a decode of one token never needs it
        self._followed = len(frontier.context)
        self._untried = _PREDICTION_TRIAL if prediction else 0

    def draft(self, room: int, beside: int) -> list[int]:
        tick, copied = Tick(self._costs, beside + 1), self._follow_context().guesses()
        draft: list[int] = []
        while len(draft) < room:
            copy = next(copied, None)
            token = self._next_token(draft, tick, copy, insist=copy is not None and len(draft) < self._untried)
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

    def _follow_context(self) -> Copies:
        context = self._frontier.context
        if self._copies is None:
            self._copies = Copies(context[: self._followed], self._prediction)
        for token in context[self._followed :]:
            self._copies.take(token)
        self._followed = len(context)
        if self._model is not None:
            self._model.judge()
        return self._copies

    def _next_token(self, draft: list[int], tick: Tick, copy: tuple[int, float] | None, insist: bool) -> int | None:
        guess, model = copy, self._model
        if (forced := self._frontier.forced(draft)) is not None:
            guess = forced, 1.0
        elif model and not insist and _prefers(model, tick, copy, not draft) and (drawn := model.guess(draft)):
            tick.spend(model.price)
            guess = drawn if copy is None or drawn[1] > copy[1] else copy
            insist = model.on_trial and not draft
        if guess is None or not (insist or tick.pays(guess[1])) or not self._frontier.admits(draft, guess[0]):
            return None
        tick.add(guess[1])
        return guess[0]


def _prefers(model: ModelGuesses, tick: Tick, copy: tuple[int, float] | None, first: bool) -> bool:
    """A copy is free, so the model must be likelier by what it costs."""
    chance, price, rival = model.odds.chance, model.price, 0.0 if copy is None else copy[1]
    if model.on_trial and first:
        return chance > rival
    return chance - price > rival and tick.pays(chance, price)
