"""One decode, from its command to its `done`. It knows tokens and text, and nothing of pages.

The engine drives it so:

    decoder = decoders.open(command, context, limit)
    # Add `decoder.lead` to the context, then take `decoder.healed` tokens off it.
    advance = decoder.accept(logits.sample(decoder.draws(row)))     # from the logits after that context
    while decoder.finish is None:
        if decoder.blocked:
            advance = decoder.unblock()
            continue
        draft = decoders.draft({decoder: room, ...}, rows)[decoder]
        # Run a lane of the newest token and the draft, with logits for every row.
        if draws := decoder.draws(first_row, draft):    # if not, it is blocked, and draws from this row afterwards
            advance = decoder.accept(logits.sample(draws), hidden)
    decoder.report(done)

`open` and `unblock` may be slow, so they run off the engine's thread. `finish` may be set from the start (no room, or
no tokens asked for). Any call may raise a TokendError, which ends this decode alone. However it ends, call `close`.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tokend.daemon.decoding.healing import Healing, PieceIndex
from tokend.daemon.decoding.logits_processor import LogitsProcessor
from tokend.daemon.decoding.speculation.context import ContextSource
from tokend.daemon.decoding.speculation.drafter import Draft, DraftGain, grow_drafts
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.source import Proposer, Source, Verified
from tokend.daemon.decoding.steering import Steering
from tokend.daemon.decoding.text import TextStream, cut_character
from tokend.daemon.lazy import shared_property
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.daemon.protocol.events import Done, Finish, Token
from tokend.daemon.protocol.rules import CONSTRAINTS
from tokend.kernels.errors import BadRequest, TokendError
from tokend.kernels.sampling import Draw, Pick
from tokend.kernels.weights import Floats
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.constraints.constraint import Constraint, ConstraintWorkers
    from tokend.daemon.decoding.guide import ReplyGuide
    from tokend.daemon.decoding.replies import ReplySetting, ReplyStream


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
        steering: Steering | None,
        text: TextStream,
        proposers: Mapping[Source[Any], Proposer],
        lead: Sequence[int] = (),
        reply: "ReplyStream | None" = None,
    ) -> None:
        self.lead = lead  # tokens that the daemon writes first, as if they were the prompt's
        self._reply = reply  # None outside a conversation
        self.healed = len(processor.missing)  # never the whole context
        self._command, self._limit = command, limit
        self._processor, self._steering, self._text = processor, steering, text
        self.proposers = proposers  # none if it does not speculate
        self._ranked = max((source.ranked for source in proposers), default=0)
        self._start = len(processor.context)
        self.max_length = min(self._start + command.max_tokens, limit)  # that the context can reach
        self._draft: Sequence[int] = ()
        self._draws: list[Draw] = []
        self._drafted = self._accepted = 0
        self.finish = self._why_finished()

    @property
    def is_steered(self) -> bool:
        """Whether `accept` may wait for a grammar's worker."""
        return self._steering is not None

    @property
    def blocked(self) -> bool:
        """Whether it cannot go on, or know if it has finished, until its constraint has worked out a slow mask."""
        return self._steering is not None and self._steering.pending

    def unblock(self) -> Advance:
        assert self._steering is not None
        self._steering.wait()
        self.finish = self._why_finished()
        return self._advance([])

    def begin_draft(self, room: int) -> Draft | None:
        """For `Decoders.draft` to grow. It fits `max_tokens` and the context limit."""
        room = min(room, self.max_length - len(self._processor.context) - 1)  # the last row gives one token more
        if not self._command.speculate or room <= 0 or self._processor.missing or not self._has_mask():
            return None
        return Draft(self._processor, self.proposers, room)

    def draws(self, row: int, draft: Sequence[int] = ()) -> list[Draw]:
        """A draw for the logits at `row` and one for each drafted token after it. Asking again is harmless.

        There are none if it proves to be `blocked`, in which case it has given no draft.
        """
        if not self._has_mask():
            return []
        self._draft = draft
        alternatives, ranked = self._command.logprobs, self._ranked
        self._draws = [self._processor.draw(row + at, draft[:at], alternatives, ranked) for at in range(len(draft) + 1)]
        return self._draws

    def accept(self, picks: Sequence[Pick], hidden: Floats | None = None) -> Advance:
        """Takes the answers to the last `draws`, and those rows' hidden rows: at least one token joins the context."""
        tokens, position = [], len(self._processor.context) - 1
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
            if self.finish is not None or token != guess or not self._still_holds(self._draws[len(tokens)]):
                break
        for proposer in self.proposers.values():
            proposer.observe(Verified(position, self._draft, picks, hidden, len(tokens)))
        return self._advance(tokens)

    def end(self, finish: Finish) -> Advance:
        """Stop early and release held text. Healed tokens that were not yet spelt again come back, without running."""
        self.finish = self.finish or ("stop" if self._text.stopped else finish)  # a blocked one may have met a stop
        tokens = list(self._processor.missing)
        for token in tokens:
            self._text.push(token, self._processor.take(token), Pick(token))
        return self._release(tokens)

    def report(self, done: Done) -> None:
        assert self.finish is not None
        done.text, done.finish, done.stop = self._text.text(), self.finish, self._text.stop_string
        done.tokens = self._processor.context[self._start :].tolist()
        done.drafted, done.accepted = self._drafted, self._accepted
        done.healed = self.healed if self._command.heal else None
        if self._reply is not None:
            self._reply.report(done)

    def close(self) -> None:
        """Gives back the constraint's worker and what the sources of drafts hold for it."""
        if self._steering is not None:
            self._steering.close()
        for proposer in self.proposers.values():
            proposer.close()

    def _has_mask(self) -> bool:
        if self._steering is not None:
            self._steering.collect()
        return not self.blocked

    def _advance(self, tokens: list[int]) -> Advance:
        if self.finish == "eos":
            self._text.give_up_fragment()
        return self._release(tokens)

    def _release(self, tokens: list[int]) -> Advance:
        if self._reply is None:
            return Advance(tokens, self._text.release(everything=self.finish is not None))
        if self.blocked and self.finish is None:  # this may prove to be the last token, which takes the last pieces
            return Advance(tokens, ())
        events = self._text.release(everything=self.finish is not None)
        self._reply.annotate(events, self.finish)
        return Advance(tokens, events)

    def _still_holds(self, draw: Draw) -> bool:
        """A drafted token may open a call or end a thought. The next row was then drawn under the wrong mask."""
        return self._steering is None or (not self.blocked and self._steering.mask() is draw.mask)

    def _why_finished(self, token: int | None = None) -> Finish | None:
        length = len(self._processor.context)
        if self._text.stopped:
            return "stop"
        if (self._steering and self._steering.complete) or (token is not None and self._processor.is_end(token)):
            return "eos"
        if length - self._start >= self._command.max_tokens:
            return "length"
        return "context" if length >= self._limit else None


class Decoders:
    """What outlives a decode: the constraints' workers, the cost of a row, and the sources of drafts."""

    def __init__(self, tokenizer: Tokenizer, sources: Sequence[Source[Any]] | None = None) -> None:
        self.costs = StepCosts()
        self.sources = [ContextSource(tokenizer)] if sources is None else sources
        self._tokenizer = tokenizer

    def draft(self, rooms: Mapping[Decoder, int], rows: int) -> dict[Decoder, Sequence[int] | Exception]:
        """For each decode, up to so many guesses at what follows its newest token, or the fault that ends it.

        The tick has `rows` rows of decodes before any draft. The engine may run only a leading part of a draft.
        """
        results: dict[Decoder, Sequence[int] | Exception] = {}
        drafts = {}
        for decoder, room in rooms.items():
            try:
                results[decoder] = ()
                if draft := decoder.begin_draft(room):
                    drafts[decoder] = draft
            except Exception as error:
                results[decoder] = error
        grow_drafts(list(drafts.values()), self.sources, DraftGain(self.costs, rows))
        return results | {decoder: draft.error or draft.tokens for decoder, draft in drafts.items()}

    def open(
        self, command: SamplingCommand, context: Sequence[int], limit: int, setting: "ReplySetting | None" = None
    ) -> Decoder:
        """Any thread may call it. `context` is copied, and `limit` bounds its length."""
        start = len(context) if command.constraint_from is None else command.constraint_from
        if start > len(context):
            raise BadRequest(f"`constraint_from` is {start}, but must be a position from 0 to {len(context)}")
        with ExitStack() as on_failure:
            constraint, healing, lead = self._constraint(command), None, []
            guide = None if setting is None else self._guide(command, context, setting, constraint, start)
            if steering := guide or constraint:
                on_failure.callback(steering.close)
            if guide is not None:
                lead = guide.begin(context, start)
                context = [*context, *lead] if lead else context
            elif constraint is not None:
                constraint.begin(context[start:], start)
            if command.heal and not (steering is not None and steering.complete):
                healing = Healing(self._piece_index, context, command.max_tokens, steering)
            processor = LogitsProcessor(self._tokenizer, command, context, healing, steering)
            # A character that was cut before a constraint cannot be finished, and its U+FFFD would break that.
            fragment = cut_character(self._tokenizer, context[start:] if constraint else context, command.ignore_eos)
            proposers = self._proposers(command, processor) if command.speculate else {}
            reply = None if setting is None else setting.stream(command, context, len(lead), guide)
            on_failure.pop_all()
        text = TextStream(self._tokenizer, command, fragment)
        return Decoder(command, limit, processor, steering, text, proposers, lead, reply)

    def _guide(
        self,
        command: SamplingCommand,
        context: Sequence[int],
        setting: "ReplySetting",
        constraint: "Constraint | None",
        constraint_from: int,
    ) -> "ReplyGuide | None":
        """None where nothing needs steering, or a constraint that began in the prompt does it all."""
        wanted = setting.tools or command.reasoning_budget is not None
        if not (wanted if constraint is None else constraint_from >= setting.start):
            return None
        from tokend.daemon.decoding.guide import ReplyGuide

        return ReplyGuide(setting, command, context, self._constraint_workers, constraint)

    def _constraint(self, command: SamplingCommand) -> "Constraint | None":
        for field in CONSTRAINTS:
            if (value := getattr(command, field)) is not None:
                from tokend.daemon.decoding.constraints.constraint import Constraint

                return Constraint(self._constraint_workers, field, value, command)
        return None

    def _proposers(self, command: SamplingCommand, processor: LogitsProcessor) -> dict[Source[Any], Proposer]:
        opened = {source: source.open(processor, command, self.costs) for source in self.sources}
        return {source: proposer for source, proposer in opened.items() if proposer is not None}

    @shared_property
    def _constraint_workers(self) -> "ConstraintWorkers":
        from tokend.daemon.decoding.constraints.constraint import ConstraintWorkers

        return ConstraintWorkers(self._tokenizer)

    @shared_property
    def _piece_index(self) -> PieceIndex:
        return PieceIndex(self._tokenizer)
