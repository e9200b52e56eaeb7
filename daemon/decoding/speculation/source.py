"""What every source of drafts offers. A `Source` lasts as long as the daemon, and opens a `Proposer` for each decode.

In each tick the drafter calls `Proposer.follow`. Then it grows the batch's drafts together, a token at a time, with one
call of `Source.guess` for each token. After the step it calls `Proposer.observe`. A step may be dropped or run only a
part of a draft, so none of these calls promises the next. All but `Source.open` are made on the engine's thread.

A context may hold ids outside the vocabulary, which stand for an image's rows. No source proposes, learns or runs one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.kernels.sampling import Pick
from tokend.kernels.state import PageTables
from tokend.kernels.weights import Floats


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if the draft before it is


def likelier(guess: Guess, rival: Guess | None) -> Guess:
    return guess if rival is None or guess.chance >= rival.chance else rival


class Verified(Struct, frozen=True):
    """One decode's rows in a step. The first row is that of the context's newest token, and the others the draft's."""

    position: int  # of the first row
    draft: Sequence[int]
    picks: Sequence[Pick]  # one for each row, the rejected ones too
    hidden: Floats | None  # [rows, width]; None where the caller has none
    num_kept: int  # leading rows that stand. Their picks have joined the context


class Proposer:
    """A source's state for one decode."""

    look_back = 0  # how many of the prompt's last hidden rows `read_prompt` wants

    @property
    def price(self) -> float:
        """Of a guess, in one-row steps of the main model. A source whose guesses are free is always asked."""
        return 0.0

    @property
    def expected_chance(self) -> float:
        """Of a guess that is yet to be paid for."""
        return 1.0

    def insists(self, draft: Sequence[int]) -> bool:
        """Whether to guess what follows `draft`, and run the guess, whatever that costs."""
        return False

    def attach(self, pages: Callable[[], PageTables]) -> None:
        """The decode is admitted, again after a preemption. `pages` tells where the model's keys and values lie."""

    def read_prompt(self, position: int, hidden: Floats) -> None:
        """Hidden rows of tokens that the context has already, from `position` on. Cached tokens may give none."""

    def follow(self) -> None:
        """A new draft begins. The context may have grown since the last one."""

    def observe(self, rows: Verified) -> None:
        """Also for the row that gives the decode's first token."""

    def close(self) -> None:
        """The decode has ended, in whatever way. It may be called twice."""


P = TypeVar("P", bound=Proposer)


class Ask(Struct, Generic[P], frozen=True):
    proposer: P
    draft: Sequence[int]  # so far; any source may have guessed its tokens
    rival: Guess | None  # from the sources that were asked before


class Source(ABC, Generic[P]):
    name: str  # as `--drafts` spells it
    is_draft_model = False  # whether `--draft-model` gave it
    ranked = 0  # how many of each row's best tokens it wants in `Pick.ranking`

    @abstractmethod
    def open(self, processor: LogitsProcessor, command: SamplingCommand, costs: StepCosts) -> P | None:
        """On any thread. `processor.context` is the decode's own, and grows with it. None sits this decode out."""

    @abstractmethod
    def guess(self, asks: Sequence[Ask[P]]) -> Sequence[Guess | None]:
        """For each decode, a guess to take its rival's place, which may be the rival. None if it did not guess."""

    def close(self) -> None:
        """The engine has drained, and the daemon is about to exit."""
