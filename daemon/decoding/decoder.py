"""One decode, from its options to its result. It knows tokens and text, and neither pages nor JSON.

The engine drives it so:

    decoder = decoders.open(options, context, limit)     # then take `decoder.healed` tokens off the context
    advance = decoder.accept(logits.sample(decoder.draws(row)))     # from the logits after that context
    while decoder.finish is None:
        draft = decoder.draft(room, beside)
        # Run a lane of the newest token and the draft, with logits for every row.
        advance = decoder.accept(logits.sample(decoder.draws(first_row, draft)))
    decoder.result()

`finish` may be set from the start (no room, or no tokens asked for). Any call may raise a TokendError, which ends
this decode alone. However it ends, call `close`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from tokend.daemon.decoding.healing import Healing, PieceIndex
from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.options import Decoded, DecodeOptions, Emitted, Finish
from tokend.daemon.decoding.speculation.costs import StepCosts
from tokend.daemon.decoding.speculation.draft_model import DraftModel
from tokend.daemon.decoding.speculation.drafter import Drafter
from tokend.daemon.decoding.speculation.model_guesses import ModelGuesses
from tokend.daemon.decoding.text import TextStream, cut_character
from tokend.kernels.errors import TokendError
from tokend.kernels.sampling import Draw, Pick
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.constraints.compiler import Compiler


class Advance(Struct, frozen=True):
    """`tokens` join the context. After a lane, its first len(tokens) rows stand, and the newest token has not run."""

    tokens: Sequence[int]
    emitted: Sequence[Emitted]  # may lag behind `tokens`, and has caught up once `finish` is set


class Decoder:
    def __init__(
        self, options: DecodeOptions, limit: int, processor: LogitsProcessor, text: TextStream, drafter: Drafter | None
    ) -> None:
        self.healed = len(processor.missing)  # never the whole context
        self._options, self._limit = options, limit
        self._processor, self._text, self._drafter = processor, text, drafter
        self._start = len(processor.context)
        self._draft: Sequence[int] = ()
        self._drafted = self._accepted = 0
        self.finish = self._why_finished()

    def draft(self, room: int, beside: int = 0) -> Sequence[int]:
        """Up to `room` guesses at what follows the newest token, in a tick where other decodes have `beside` rows.

        They fit `max_tokens` and the context limit. The engine may run only a leading part of them, or none.
        """
        stop = min(self._start + self._options.max_tokens, self._limit)
        room = min(room, stop - len(self._processor.context) - 1)  # the last row gives a token beyond the draft
        if self._drafter is None or room <= 0 or self._processor.missing:
            return ()
        return self._drafter.draft(room, beside)

    def draws(self, row: int, draft: Sequence[int] = ()) -> list[Draw]:
        """A draw for the logits at `row` and one for each drafted token after it. Asking again is harmless."""
        self._draft = draft
        alternatives = self._options.logprobs
        return [self._processor.draw(row + depth, draft[:depth], alternatives) for depth in range(len(draft) + 1)]

    def accept(self, picks: Sequence[Pick]) -> Advance:
        """Digest the answers to the last `draws`: at least one token joins the context."""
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
            self.finish = self._why_finished(token)
            if self.finish is not None or token != guess:
                break
        if self.finish == "eos":
            self._text.give_up_fragment()
        return Advance(tokens, self._text.release(everything=self.finish is not None))

    def end(self, finish: Finish) -> Advance:
        """Stop early and release held text. Healed tokens that were not yet spelt again come back, without running."""
        self.finish = self.finish or finish
        tokens = list(self._processor.missing)
        for token in tokens:
            self._text.push(token, self._processor.take(token), Pick(token))
        return Advance(tokens, self._text.release(everything=True))

    def result(self) -> Decoded:
        assert self.finish is not None
        tokens = self._processor.context[self._start :].tolist()
        return Decoded(self._text.text(), tokens, self.finish, self._drafted, self._accepted, self.healed)

    def close(self) -> None:
        """Give back what the decode holds of the draft model."""
        if self._drafter is not None:
            self._drafter.close()

    def _why_finished(self, token: int | None = None) -> Finish | None:
        length = len(self._processor.context)
        if self._text.stopped:
            return "stop"
        if self._processor.complete or (token is not None and self._processor.is_end(token)):
            return "eos"
        if length - self._start >= self._options.max_tokens:
            return "length"
        return "context" if length >= self._limit else None


class Decoders:
    """What outlives a decode: compiled constraints, the cost of a row, and the draft model. One thread uses it."""

    def __init__(self, tokenizer: Tokenizer, draft_model: DraftModel | None = None) -> None:
        self._tokenizer, self._draft_model = tokenizer, draft_model
        self._costs = StepCosts()

    def open(self, options: DecodeOptions, context: Sequence[int], limit: int) -> Decoder:
        """Raises BadRequest for options that cannot be enforced. `context` is copied; `limit` bounds its length."""
        constraint = healing = None
        text_so_far = context
        if (spec := options.constraint) is not None:
            constraint = self._compiler.open(spec, context, options.ignore_eos)
            # A character cut before the constraint began cannot be finished, and its U+FFFD would break the constraint.
            text_so_far = () if spec.start is None else context[spec.start :]
        if options.heal and not (constraint is not None and constraint.complete):
            healing = Healing(self._piece_index, context, options.max_tokens)
        processor = LogitsProcessor(self._tokenizer, options, context, healing, constraint)
        text = TextStream(options, cut_character(self._tokenizer, text_so_far, options.ignore_eos))
        return Decoder(
            options, limit, processor, text, self._drafter(options, processor) if options.speculate else None
        )

    def observe(self, rows: int, seconds: float) -> None:
        """Learn from a tick of decode lanes alone: their rows, drafts included, and the time to run and sample."""
        self._costs.observe(rows, seconds)

    def _drafter(self, options: DecodeOptions, processor: LogitsProcessor) -> Drafter:
        model = self._draft_model
        guesses = None if model is None else ModelGuesses(model, self._costs, processor, options.max_tokens)
        return Drafter(processor, options.prediction, self._costs, guesses)

    @cached_property
    def _compiler(self) -> "Compiler":
        from tokend.daemon.decoding.constraints.compiler import Compiler  # llguidance is slow to import

        return Compiler(self._tokenizer)

    @cached_property
    def _piece_index(self) -> PieceIndex:
        return PieceIndex(self._tokenizer)
