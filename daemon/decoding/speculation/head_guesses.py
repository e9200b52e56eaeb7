"""Guesses by the model's prediction head. One step of the head gives the next guess of every decode that asks."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.head_state import LOOK_BACK, MAX_GUESSES, HeadState, Reader, Slot, Slots
from tokend.daemon.decoding.speculation.source import Ask, Guess, Proposer, Source, Verified, likelier
from tokend.daemon.decoding.speculation.track_record import TrackRecord
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.kernels.backend import Backend, Lane
from tokend.kernels.sampling import Draw, Logits, Pick
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Floats
from tokend.models.heads.head import Head

_FIRST_PRICE = 0.25
_TRIAL_STEPS = 16  # run whatever they cost, to measure them
_REST_TICKS = 32  # after so many without the head, it is measured again
_ROWS_A_TOKEN = 8  # of the prompt that the head reads, for each token that the decode may give
_USUAL_ROWS = MAX_GUESSES + 2  # in a lane of a decode that drafts in every tick
_CATCH_UP_ROWS = 2 * LOOK_BACK  # in one tick, for all decodes together


class HeadGuesses(Proposer):
    def __init__(self, source: "HeadSource", processor: LogitsProcessor, costs: StepCosts, max_tokens: int) -> None:
        self.look_back = min(LOOK_BACK, _ROWS_A_TOKEN * max_tokens) if source.slots else 0
        self._source, self._processor, self._costs = source, processor, costs
        self._state: HeadState | None = None
        # A later guess of a draft is made from the head's own hidden row, so it is right less often than the first.
        self._records = TrackRecord(), TrackRecord()
        self.depth = 0  # steps of the head in this draft: the first runs the context's newest token
        self._fed_back: Floats  # the last step's hidden row

    @property
    def price(self) -> float:
        return self._source.price(self._costs)

    @property
    def expected_chance(self) -> float:
        return self._records[self.depth > 0].acceptance.chance

    def insists(self, draft: Sequence[int]) -> bool:
        return not draft and self._source.is_due

    def attach(self, pages: Callable[[], PageTables]) -> None:
        if self._source.slots is None:
            self._state = Reader(self._processor.context, pages)

    def read_prompt(self, position: int, hidden: Floats) -> None:
        if self._state is None and self._source.slots:
            self._state = self._source.slots.take(self._processor.context, position, position + len(hidden))
        if self._state is not None:
            self._state.take(position, hidden)

    def follow(self) -> None:
        for record in self._records:
            record.judge(self._processor.context)
        self.depth = 0
        self._source.join(self)

    def observe(self, rows: Verified) -> None:
        self._source.drafting.discard(self)
        if rows.hidden is not None:
            self.read_prompt(rows.position, rows.hidden[: rows.num_kept])

    def close(self) -> None:
        self._source.drafting.discard(self)
        if isinstance(self._state, Slot) and self._source.slots:
            self._source.slots.give_back(self._state)
        self._state = None

    def backlog(self) -> int:
        """Rows that the next step has to run. 0 if the head lacks a slot or a hidden row, and so cannot guess."""
        return 1 if self.depth else 0 if self._state is None else len(self._state.backlog())

    def lane(self, draft: Sequence[int]) -> Lane:
        """The next step towards a guess at what follows `draft`, whose tokens other sources may have guessed."""
        assert self._state is not None
        length, logits = len(self._processor.context), self.depth == len(draft)
        if self.depth:
            return self._state.lane(length - 1 + self.depth, [draft[self.depth - 1]], self._fed_back, logits)
        tokens = self._state.backlog()
        given = self._source.trunk.normalized(np.stack(self._state.waiting))
        return self._state.lane(length - len(tokens), tokens, given, logits)

    def advance(self, hidden: Floats) -> None:
        assert self._state is not None
        del self._state.waiting[:-1]  # the last stays, in case that the tick is dropped and its draft made again
        self._fed_back = np.ascontiguousarray(hidden[None, : self._source.trunk.width])
        self.depth += 1

    def draw(self, row: int, draft: Sequence[int]) -> Draw:
        """As the real token will be drawn, so that the two agree at any temperature."""
        return self._processor.draw(row, draft, alternatives=0)

    def note(self, pick: Pick, draft: Sequence[int]) -> Guess | None:
        return self._records[bool(draft)].note(pick, len(self._processor.context), draft)


class HeadSource(Source[HeadGuesses]):
    name = "head"

    def __init__(self, head: Head, model: Backend, *, always: bool) -> None:
        """With `always`, each draft has the head's first guess, whether or not that pays."""
        self.trunk, self._always = head.trunk, always
        self.backend = model.beside(head.graph)
        self.slots = Slots(self.backend.state, head.graph.vocab) if head.graph.state.caches else None
        self.drafting: set[HeadGuesses] = set()  # in this tick
        self._costs = StepCosts()  # of the head's steps with their draws, by their lanes
        self._steps = 0
        self._rested = 0  # ticks since the last step

    @property
    def is_due(self) -> bool:
        return self._always or self._steps < _TRIAL_STEPS or self._rested > _REST_TICKS

    def price(self, model: StepCosts) -> float:
        """One decode's share of a step for all that are drafting. Most of a step goes on reading the output matrix."""
        ours, theirs, lanes = self._costs.unit_seconds, model.unit_seconds, max(1, len(self.drafting))
        return (ours / theirs if ours and theirs else _FIRST_PRICE) * self._costs.relative(lanes) / lanes

    def join(self, proposer: HeadGuesses) -> None:
        self._rested += not self.drafting
        self.drafting.add(proposer)

    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> HeadGuesses | None:
        """The first token needs no draft, and the last row of a draft gives one token more."""
        return HeadGuesses(self, processor, costs, command.max_tokens) if command.max_tokens > 2 else None

    def guess(self, asks: Sequence[Ask[HeadGuesses]]) -> Sequence[Guess | None]:
        ready, room = [], _CATCH_UP_ROWS
        for ask in asks:
            if len(ask.draft) < MAX_GUESSES and 0 < (rows := ask.proposer.backlog()) <= max(room, _USUAL_ROWS):
                ready.append(ask)
                room -= rows
        while behind := [ask for ask in ready if ask.proposer.depth < len(ask.draft)]:
            self._step(behind)
        guesses = dict(zip([ask.proposer for ask in ready], self._guess(ready), strict=True)) if ready else {}
        return [(guess := guesses.get(ask.proposer)) and likelier(guess, ask.rival) for ask in asks]

    def _guess(self, asks: Sequence[Ask[HeadGuesses]]) -> list[Guess | None]:
        began, usual = time.perf_counter(), all(ask.proposer.backlog() <= _USUAL_ROWS for ask in asks)
        picks = self._step(asks).sample([ask.proposer.draw(row, ask.draft) for row, ask in enumerate(asks)])
        if usual:
            self._costs.observe(len(asks), time.perf_counter() - began)
        self._steps, self._rested = self._steps + 1, 0
        return [ask.proposer.note(pick, ask.draft) for ask, pick in zip(asks, picks, strict=True)]

    def _step(self, asks: Sequence[Ask[HeadGuesses]]) -> Logits:
        result = self.backend.start([ask.proposer.lane(ask.draft) for ask in asks]).run()
        assert result is not None  # nothing interrupts it
        for ask, hidden in zip(asks, result.hidden, strict=True):
            ask.proposer.advance(hidden)
        return result.logits
