"""Steers a chat reply: closes its thought, binds its answer, and holds its calls to the tools' schemas.

Nothing of this is stored. Each decode works out where the reply stands from the reply's tokens, so it goes the same way
however it is cut into decodes, and after a restore.
"""

from collections.abc import Sequence
from itertools import accumulate

from tokend.daemon.decoding.constraints.call_constraint import CallConstraint
from tokend.daemon.decoding.constraints.constraint import Constraint, ConstraintWorkers
from tokend.daemon.decoding.masks import Mask, allows, mask_of, mask_without
from tokend.daemon.decoding.replies import ReplySetting
from tokend.daemon.decoding.text import split_characters
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.daemon.protocol.rules import allows_several_calls, forces_call
from tokend.models.text.conventions import Opening

_NO_TOKEN = -1  # for the parser, with text that is only a part of a token's


class ReplyGuide:
    """A `Steering`. At each token one of these applies, and the first that can does:

    1. a script: tokens that the daemon writes itself, such as those that close a thought;
    2. the command's constraint, once the answer has begun;
    3. the grammar for calls, while the parser has a call open;
    4. only a ban on some tokens, or nothing at all.
    """

    def __init__(
        self,
        setting: ReplySetting,
        command: SamplingCommand,
        context: Sequence[int],
        workers: ConstraintWorkers,
        constraint: Constraint | None,
    ) -> None:
        self.answer_start: int | None = None  # how many of the reply's tokens come before the constrained answer
        self._setting, self._command, self._workers, self._constraint = setting, command, workers, constraint
        self._tokenizer = setting.convention.tokenizer
        self._parser = setting.parser(context, command)
        self._must_call = forces_call(command)
        may_call = setting.tools and command.tool_choice != "none" and constraint is None
        self._calls = CallConstraint(workers, setting, command) if may_call else None
        self._opening: Opening | None = None
        self._script: list[tuple[int, Mask | None]] = []  # each token's mask is made when first needed
        self._num_unseen = 0  # of the script's first tokens, that are written as if they were the prompt's
        self._constrain_from = 0  # the constraint applies to none of the reply's tokens before this one
        self._num_tokens = self._num_thought = 0
        self._has_thought = False  # a thought has ended
        self._fragment = b""
        self._bans: dict[tuple[bool, bool], Mask] = {}

    def begin(self, context: Sequence[int], constraint_from: int) -> list[int]:
        """Catches up with the reply. Returns the tokens that must join the context before any is decoded."""
        start = self._setting.start
        self._constrain_from = constraint_from - start
        self._plan()
        for token, piece in self._setting.pieces(context):
            if self.answer_start is not None:
                break
            self._follow(token, piece)
        lead = [token for token, _ in self._script[: self._num_unseen]]
        for token in lead:
            self.take(token)
        if self._constraint is not None:  # even if it applies only later, since it may have to be refused
            position = len(context) if self.answer_start is None else start + self.answer_start
            self._constraint.begin(context[position:], position)
        if self.pending:
            self.wait()
        return lead

    @property
    def unenforced_tools(self) -> list[str]:
        return [] if self._calls is None else self._calls.unenforced

    @property
    def pending(self) -> bool:
        return (active := self._active) is not None and active.pending

    @property
    def complete(self) -> bool:
        if self.answer_start is not None:
            return self.mask() is None
        return self._command.ignore_eos and self.mask() is self._workers.ends

    def mask(self, draft: Sequence[int] = ()) -> Mask | None:
        if self._script:
            token, mask = self._script[len(draft)]
            if mask is None:
                self._script[len(draft)] = token, (mask := mask_of([token], self._tokenizer.size))
            return mask
        if self._constraint is not None and self.answer_start is not None:
            return self._constraint.mask(draft)
        if (active := self._active) is not None and not active.complete:
            return active.mask(draft)
        return self._free_mask()

    def look_ahead(self, draft: Sequence[int], token: int) -> bool:
        """It assumes that the draft changes no rule. The decoder drops the rows after a token that does."""
        if self._script:
            return len(draft) + 1 < len(self._script) and token == self._script[len(draft)][0]
        if (active := self._active) is not None and not active.complete:
            return active.look_ahead(draft, token)
        return (mask := self._free_mask()) is None or allows(mask, token)

    def may_begin(self, texts: Sequence[bytes]) -> list[bool]:
        if (active := self._active) is not None and not active.complete:
            return active.may_begin(texts)
        return [not self._script and self._free_mask() is not self._workers.ends] * len(texts)

    def take(self, token: int) -> None:
        if self._constraint is not None and self.answer_start is not None:
            self._constraint.take(token)
        else:
            self._follow(token, self._tokenizer.piece(token))

    def take_bytes(self, text: bytes) -> None:
        if self._constraint is not None and self.answer_start is not None:
            self._constraint.take_bytes(text)
        else:
            self._follow(_NO_TOKEN, text)

    def collect(self) -> None:
        if (active := self._active) is not None:
            active.collect()

    def wait(self) -> None:
        assert self._active is not None
        self._active.wait()

    def close(self) -> None:
        for each in (self._constraint, self._calls):
            if each is not None:
                each.close()

    @property
    def _active(self) -> Constraint | CallConstraint | None:
        if self.answer_start is not None:
            return self._constraint
        return self._calls if self._opening is not None and not self._script else None

    def _follow(self, token: int, piece: bytes) -> None:
        parser = self._parser
        self._num_tokens += 1
        was_thinking = parser.place == "thought"
        text, self._fragment = split_characters(self._fragment + piece if piece else b"")
        parser.feed(token, text)
        self._num_thought += was_thinking
        self._has_thought |= was_thinking and parser.place != "thought"
        if self._calls is not None:
            self._follow_call(self._calls, token, piece)
        if self._script and token == self._script[0][0]:
            del self._script[0]
            self._num_unseen -= self._num_unseen > 0
        elif self._script and (piece or token != _NO_TOKEN):  # an earlier decode, with other options, went its own way
            self._script, self._num_unseen = [], 0
        if not self._script:
            self._plan()

    def _follow_call(self, calls: CallConstraint, token: int, piece: bytes) -> None:
        if (opening := self._parser.opening) is not self._opening:
            self._opening = opening
            calls.close()
            if opening is not None:
                calls.open(opening.text + self._fragment)
        elif opening is not None:
            calls.take(piece if token == _NO_TOKEN else token)

    def _plan(self) -> None:
        """Decides whether the daemon must now write something, or the constraint begins."""
        parser, budget = self._parser, self._command.reasoning_budget
        constrained = self._constraint is not None and self._num_tokens >= self._constrain_from
        bound = constrained or (self._must_call and not self._has_call)
        thinking, at_start = parser.place == "thought", not self._num_tokens
        if thinking and budget is not None and self._num_thought < budget:
            return
        if bound and budget and at_start and (tokens := parser.to_thought()):
            num_unseen = len(tokens)
        elif constrained:
            tokens = parser.to_answer()
            num_unseen = len(tokens)
            if not tokens:
                self.answer_start = self._num_tokens
        elif bound:
            tokens = parser.to_call()
            num_unseen = self._num_shared(tokens, parser.to_answer())  # the call's opener belongs in `text`
        elif thinking and budget is not None:
            # Once, the model is left free to call a tool. If it goes back to thinking, it is made to answer.
            tokens = parser.to_close() if self._calls is not None and not self._has_thought else parser.to_answer()
            num_unseen = len(tokens)
        else:
            return
        self._script = [(token, None) for token in tokens]
        # What a budget writes in mid-reply is decoded, wherever the reply happens to be cut into decodes.
        self._num_unseen = num_unseen if at_start or (bound and not budget) else 0

    def _num_shared(self, tokens: Sequence[int], others: Sequence[int]) -> int:
        """How many of `tokens` spell a beginning of what `others` do, which may be cut into tokens differently."""
        spelling = self._tokenizer.vocabulary.spellings.__getitem__
        return sum(map("".join(map(spelling, others)).startswith, accumulate(map(spelling, tokens))))

    @property
    def _has_call(self) -> bool:
        return self._parser.opening is not None or self._parser.num_calls > 0

    def _free_mask(self) -> Mask | None:
        if self._calls is not None and self._parser.num_calls and not allows_several_calls(self._command):
            return self._workers.ends
        owes_answer = self._constraint is not None or (self._must_call and not self._has_call)
        ban = owes_answer, bool(self._setting.tools) and self._calls is None
        if not any(ban):
            return None
        if ban not in self._bans:
            ends, openers = self._tokenizer.end_tokens, self._setting.convention.call_tokens
            banned = [*(ends if ban[0] else ()), *(openers if ban[1] else ())]
            self._bans[ban] = mask_without(banned, self._tokenizer.size)
        return self._bans[ban]
