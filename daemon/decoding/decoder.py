"""One decode, from its command to its `done`. It knows tokens and text, and nothing of pages.

The engine drives it so:

    decoder = decoders.open(command, context, limit)     # then take `decoder.healed` tokens off the context
    advance = decoder.accept(logits.sample(decoder.draws(row)))     # from the logits after that context
    while decoder.finish is None:
        if decoder.blocked:
            advance = decoder.unblock()
            continue
        draft = decoder.draft(room, beside)
        # Run a lane of the newest token and the draft, with logits for every row.
        advance = decoder.accept(logits.sample(decoder.draws(first_row, draft)))
    decoder.report(done)

`open` and `unblock` may be slow, so they run off the engine's thread. `finish` may be set from the start (no room, or
no tokens asked for). Any call may raise a TokendError, which ends this decode alone. However it ends, call `close`.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from tokend.daemon.decoding.healing import Healing, PieceIndex
from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.costs import StepCosts
from tokend.daemon.decoding.speculation.draft_model import DraftModel
from tokend.daemon.decoding.speculation.drafter import Drafter
from tokend.daemon.decoding.speculation.model_guesses import ModelGuesses
from tokend.daemon.decoding.text import TextStream, cut_character
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.daemon.protocol.events import Done, Finish, Token
from tokend.daemon.protocol.rules import CONSTRAINTS
from tokend.kernels.errors import BadRequest, TokendError
from tokend.kernels.sampling import Draw, Pick
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.constraints.constraint import Constraint, ConstraintWorkers


class Advance(Struct, frozen=True):
    """`tokens` join the context. After a lane, its first len(tokens) rows stand, and the newest token has not run."""

    tokens: Sequence[int]
    events: Sequence[Token]  # may lag behind `tokens`, and has caught up once `finish` is set


class Decoder:
    def __init__(
        self,
        command: SamplingCommand,
        limit: int,
        processor: LogitsProcessor,
        constraint: "Constraint | None",
        text: TextStream,
        drafter: Drafter | None,
    ) -> None:
        self.healed = len(processor.missing)  # never the whole context
        self._command, self._limit = command, limit
        self._processor, self._constraint, self._text, self._drafter = processor, constraint, text, drafter
        self._start = len(processor.context)
        self.max_length = min(self._start + command.max_tokens, limit)  # that the context can reach
        self._draft: Sequence[int] = ()
        self._drafted = self._accepted = 0
        self.finish = self._why_finished()

    @property
    def blocked(self) -> bool:
        """Whether it cannot go on, or know if it has finished, until its constraint has worked out a slow mask."""
        return self._constraint is not None and self._constraint.pending

    def unblock(self) -> Advance:
        assert self._constraint is not None
        self._constraint.wait()
        self.finish = self._why_finished()
        return self._advance([])

    def draft(self, room: int, beside: int = 0) -> Sequence[int]:
        """Up to `room` guesses at what follows the newest token, in a tick where other decodes have `beside` rows.

        They fit `max_tokens` and the context limit. The engine may run only a leading part of them, or none.
        """
        room = min(room, self.max_length - len(self._processor.context) - 1)  # the last row gives one token more
        if self._drafter is None or room <= 0 or self._processor.missing:
            return ()
        return self._drafter.draft(room, beside)

    def draws(self, row: int, draft: Sequence[int] = ()) -> list[Draw]:
        """A draw for the logits at `row` and one for each drafted token after it. Asking again is harmless."""
        self._draft = draft
        alternatives = self._command.logprobs
        return [self._processor.draw(row + depth, draft[:depth], alternatives) for depth in range(len(draft) + 1)]

    def accept(self, picks: Sequence[Pick]) -> Advance:
        """Takes the answers to the last `draws`: at least one token joins the context."""
        tokens = []
        self._drafted += len(self._draft)
        for pick, guess in zip(picks, [*self._draft, None], strict=True):
            if (token := pick.token) is None:
                raise TokendError(
                    f"The model's logits for position {len(self._processor.context)} are not finite. "
                    "Its weights may be damaged, or overflow on this input: try another file or input."
                )
            tokens.append(token)
            self._text.push(token, self._processor.take(token), pick)
            self._accepted += token == guess
            self.finish = None if self.blocked else self._why_finished(token)
            if self.finish is not None or token != guess:
                break
        return self._advance(tokens)

    def end(self, finish: Finish) -> Advance:
        """Stop early and release held text. Healed tokens that were not yet spelt again come back, without running."""
        self.finish = self.finish or finish
        tokens = list(self._processor.missing)
        for token in tokens:
            self._text.push(token, self._processor.take(token), Pick(token))
        return Advance(tokens, self._text.release(everything=True))

    def report(self, done: Done) -> None:
        assert self.finish is not None
        done.text, done.finish = self._text.text(), self.finish
        done.tokens = self._processor.context[self._start :].tolist()
        done.drafted, done.accepted = self._drafted, self._accepted
        done.healed = self.healed if self._command.heal else None

    def close(self) -> None:
        """Gives back the constraint's worker and the draft model's slot."""
        if self._constraint is not None:
            self._constraint.close()
        if self._drafter is not None:
            self._drafter.close()

    def _advance(self, tokens: list[int]) -> Advance:
        if self.finish == "eos":
            self._text.give_up_fragment()
        return Advance(tokens, self._text.release(everything=self.finish is not None))

    def _why_finished(self, token: int | None = None) -> Finish | None:
        length = len(self._processor.context)
        if self._text.stopped:
            return "stop"
        if (self._constraint and self._constraint.complete) or (token is not None and self._processor.is_end(token)):
            return "eos"
        if length - self._start >= self._command.max_tokens:
            return "length"
        return "context" if length >= self._limit else None


class Decoders:
    """What outlives a decode: the constraints' workers, the cost of a row, and the draft model."""

    def __init__(self, tokenizer: Tokenizer, draft_model: DraftModel | None = None) -> None:
        self.costs = StepCosts()
        self._tokenizer, self._draft_model = tokenizer, draft_model

    def open(self, command: SamplingCommand, context: Sequence[int], limit: int) -> Decoder:
        """Any thread may call it. `context` is copied, and `limit` bounds its length."""
        with ExitStack() as on_failure:
            constraint, healing, text_so_far = self._constraint(command), None, context
            if constraint is not None:
                on_failure.callback(constraint.close)
                start = len(context) if command.constraint_from is None else command.constraint_from
                if start > len(context):
                    raise BadRequest(f"`constraint_from` is {start}, but must be a position from 0 to {len(context)}")
                # A character that was cut before that cannot be finished, and its U+FFFD would break the constraint.
                text_so_far = context[start:]
                constraint.begin(text_so_far, start)
            if command.heal and not (constraint is not None and constraint.complete):
                healing = Healing(self._piece_index, context, command.max_tokens, constraint)
            processor = LogitsProcessor(self._tokenizer, command, context, healing, constraint)
            fragment = cut_character(self._tokenizer, text_so_far, command.ignore_eos)
            drafter = self._drafter(command, processor) if command.speculate else None
            on_failure.pop_all()
        return Decoder(command, limit, processor, constraint, TextStream(self._tokenizer, command, fragment), drafter)

    def _constraint(self, command: SamplingCommand) -> "Constraint | None":
        for field in CONSTRAINTS:
            if (value := getattr(command, field)) is not None:
                from tokend.daemon.decoding.constraints.constraint import Constraint

                return Constraint(self._constraint_workers, field, value, command.ignore_eos)
        return None

    def _drafter(self, command: SamplingCommand, processor: LogitsProcessor) -> Drafter:
        model, prediction = self._draft_model, command.prediction or ()
        if isinstance(prediction, str):
            prediction = self._tokenizer.encode(prediction, continuation=True)
        guesses = None if model is None else ModelGuesses(model, self.costs, processor, command.max_tokens)
        return Drafter(processor, prediction, self.costs, guesses)

    @cached_property
    def _constraint_workers(self) -> "ConstraintWorkers":
        from tokend.daemon.decoding.constraints.constraint import ConstraintWorkers

        return ConstraintWorkers(self._tokenizer)

    @cached_property
    def _piece_index(self) -> PieceIndex:
        return PieceIndex(self._tokenizer)
