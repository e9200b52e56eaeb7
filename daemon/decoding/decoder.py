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

from msgspec import Struct

from tokend.daemon.decoding.options import Decoded, DecodeOptions, Emitted, Finish
from tokend.kernels.errors import TokendError
from tokend.kernels.sampling import Draw, Pick
from tokend.models.text.tokenizer import Tokenizer


class Advance(Struct, frozen=True):
    """`tokens` join the context. After a lane, its first len(tokens) rows stand, and the newest token has not run."""

    tokens: Sequence[int]
    emitted: Sequence[Emitted]  # may lag behind `tokens`, and has caught up once `finish` is set


class Decoder:
    def __init__(self, tokenizer: Tokenizer, options: DecodeOptions, context: Sequence[int], limit: int) -> None:
        self.healed = 0  # never the whole context
        self.finish: Finish | None = None
        self._tokenizer, self._options, self._limit = tokenizer, options, limit
        self._context, self._start = list(context), len(context)
        self._check_room()

    def draft(self, room: int, beside: int = 0) -> Sequence[int]:
        """Up to `room` guesses at what follows the newest token, in a tick where other decodes have `beside` rows.

        They fit `max_tokens` and the context limit. The engine may run only a leading part of them, or none.
        """
        return ()

    def draws(self, row: int, draft: Sequence[int] = ()) -> list[Draw]:
        """A draw for the logits at `row` and one for each drafted token after it. Asking again is harmless."""
        options, context = self._options, self._context
        recent = context[max(0, len(context) - options.penalty_window) :]
        return [Draw(row, len(context), options.sampling, recent, None, options.logprobs)]

    def accept(self, picks: Sequence[Pick]) -> Advance:
        """Digest the answers to the last `draws`: at least one token joins the context."""
        pick = picks[0]
        if pick.token is None:
            raise TokendError("the model gave logits that are not finite")
        self._context.append(pick.token)
        if pick.token in self._tokenizer.end_tokens and not self._options.ignore_eos:
            self.finish = "eos"
        else:
            self._check_room()
        return Advance(
            [pick.token], [Emitted(pick.token, self._tokenizer.decode([pick.token]), pick.logprob, pick.top)]
        )

    def end(self, finish: Finish) -> Advance:
        """Stop early and release held text. Healed tokens that were not yet spelt again come back, without running."""
        self.finish = finish
        return Advance((), ())

    def result(self) -> Decoded:
        assert self.finish is not None
        tokens = self._context[self._start :]
        return Decoded(self._tokenizer.decode(tokens), tokens, self.finish, 0, 0, self.healed)

    def close(self) -> None:
        """Give back what the decode holds of the draft model."""

    def _check_room(self) -> None:
        if len(self._context) - self._start >= self._options.max_tokens:
            self.finish = "length"
        elif len(self._context) >= self._limit:
            self.finish = "context"


class Decoders:
    """What outlives a decode: compiled constraints, the cost of a row, and the draft model. One thread uses it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def open(self, options: DecodeOptions, context: Sequence[int], limit: int) -> Decoder:
        """Raises BadRequest for options that cannot be enforced. `context` is copied; `limit` bounds its length."""
        return Decoder(self._tokenizer, options, context, limit)

    def observe(self, rows: int, seconds: float) -> None:
        """Learn from a tick that held only decode lanes: their rows, drafts included, and the time to run and sample."""
