"""One decode's guesses by the draft model: how likely they are, and what they cost."""

from array import array
from collections.abc import Sequence

import numpy as np

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.draft_model import CHUNK_TOKENS, MAX_GUESSES, DraftModel, Slot
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source, likelier
from tokend.daemon.decoding.speculation.track_record import TrackRecord
from tokend.daemon.protocol.commands import SamplingCommand

_TRIAL_GUESSES = 6  # made whatever they cost, to measure them
_READING_SHARE = 0.04  # of the longest that a decode could take, for the draft model to read its prompt
_LEAST_LOOK_BACK = 32
_FIRST_PRICE = 0.3


class ModelGuesses(Proposer):
    def __init__(
        self, model: DraftModel, costs: StepCosts, processor: LogitsProcessor, max_tokens: int, vocab: int
    ) -> None:
        self._record = TrackRecord()
        self._model, self._costs, self._processor = model, costs, processor
        ids = np.array(processor.context, np.int32)
        self._text = array("i", ids[(ids >= 0) & (ids < vocab)].tobytes())  # the context without its images
        self._left_out = len(ids) - len(self._text)
        self._slot: Slot | None = None
        self._reading_budget = _READING_SHARE * max_tokens
        self._made = 0
        self._forgone = 0.0

    @property
    def on_trial(self) -> bool:
        return self._made < _TRIAL_GUESSES

    @property
    def price(self) -> float:
        """Of a guess, in one-row steps of the main model."""
        ours, theirs = self._model.step_seconds, self._costs.unit_seconds
        return ours / theirs if ours and theirs else _FIRST_PRICE

    @property
    def expected_chance(self) -> float:
        return self._record.acceptance.chance

    def insists(self, draft: Sequence[int]) -> bool:
        return self.on_trial and not draft

    def follow(self) -> None:
        self._text += self._processor.context[len(self._text) + self._left_out :]
        self._record.judge(self._text)

    def guess(self, draft: Sequence[int]) -> Guess | None:
        """A token and its chance. It is drawn as the real one will be, so the two agree at any temperature."""
        context = self._text
        self._slot = self._slot or self._model.take_slot(context)
        if self._slot is None or not context or len(self._record.unjudged) >= MAX_GUESSES:
            return None
        backlog = self._slot.backlog(context, draft, self._look_back())
        if not self._worth_catching_up(len(backlog)) or (logits := self._slot.run(backlog)) is None:
            return None
        self._made += 1
        self._forgone = 0.0
        [pick] = logits.sample([self._processor.draw(0, draft, alternatives=0)])
        return self._record.note(pick, len(context), draft)

    def close(self) -> None:
        if self._slot is not None:
            self._model.give_back(self._slot)
            self._slot = None

    def _look_back(self) -> int:
        token_price = self.price * self._costs.relative(CHUNK_TOKENS) / CHUNK_TOKENS
        return max(_LEAST_LOOK_BACK, int(self._reading_budget / token_price))

    def _worth_catching_up(self, tokens: int) -> bool:
        """Not between one long copy and the next: only once doing without has cost as much as catching up would."""
        self._forgone += max(self._record.acceptance.chance - self.price, 0)
        return self.on_trial or tokens <= 2 or self._forgone >= self.price * (self._costs.relative(tokens) - 1)


class ModelSource(Source[ModelGuesses]):
    name = "model"
    is_draft_model = True

    def __init__(self, model: DraftModel, vocab: int) -> None:
        self._model, self._vocab = model, vocab

    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> ModelGuesses:
        return ModelGuesses(self._model, costs, processor, command.max_tokens, self._vocab)

    def guess(self, asks: Sequence[Ask[ModelGuesses]]) -> list[Guess | None]:
        guesses = [ask.proposer.guess(ask.draft) for ask in asks]
        return [guess and likelier(guess, ask.rival) for guess, ask in zip(guesses, asks, strict=True)]
