"""Holds the calls of one reply to the tools' schemas. A worker is borrowed only while a call is open."""

from collections.abc import Sequence
from functools import cached_property

import msgspec

from tokend.daemon.decoding.constraints.constraint import Constraint, ConstraintWorkers
from tokend.daemon.decoding.constraints.messages import CALLS_FIELD, Answer, Calls
from tokend.daemon.decoding.masks import Mask
from tokend.daemon.decoding.replies import ReplySetting
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.daemon.protocol.rules import allows_several_calls
from tokend.kernels.errors import BadRequest
from tokend.models.text.conventions.base.schemas import parameters_by_name


class CallConstraint:
    """As `Constraint`, for one call after another. `open` only notes a call, and leaves it `pending`."""

    def __init__(self, workers: ConstraintWorkers, setting: ReplySetting, command: SamplingCommand) -> None:
        self.unenforced: list[str] = []  # the tools that were held only to the convention's syntax, or not at all
        self._workers, self._setting, self._command = workers, setting, command
        self._constraint: Constraint | None = None
        self._backlog: list[int | bytes] = []  # of a call that has opened, until a worker takes it

    @property
    def pending(self) -> bool:
        return bool(self._backlog) or (self._constraint is not None and self._constraint.pending)

    @property
    def complete(self) -> bool:
        """Whether the grammar has no more to say."""
        return self._constraint is None or self._constraint.complete

    def open(self, text: bytes) -> None:
        self._backlog = [text]

    def take(self, written: int | bytes) -> None:
        if self._backlog:
            self._backlog.append(written)
        elif self._constraint is None or self._constraint.complete:
            self.close()
        elif isinstance(written, int):
            # No end token will be drawn under `ignore_eos`, so there the mask decides whether the decode has finished.
            self._constraint.take(written, defer=not self._command.ignore_eos)
        else:
            self._constraint.take_bytes(written)

    def collect(self) -> None:
        if self._constraint is not None:
            self._constraint.collect()

    def mask(self, draft: Sequence[int]) -> Mask | None:
        assert self._constraint is not None
        return self._constraint.mask(draft)

    def look_ahead(self, draft: Sequence[int], token: int) -> bool:
        assert self._constraint is not None
        return self._constraint.look_ahead(draft, token)

    def may_begin(self, texts: Sequence[bytes]) -> list[bool]:
        assert self._constraint is not None
        return self._constraint.may_begin(texts)

    def wait(self) -> None:
        if not self._backlog:
            assert self._constraint is not None
            self._constraint.wait()
            return
        spell = self._workers.spell
        tokens = [token for each in self._backlog for token in ([each] if isinstance(each, int) else spell(each))]
        self._backlog = []
        try:
            answer = self._begin(self._calls, tokens)
        except BadRequest:
            self._loosen(list(self._calls.tools))
            answer = self._begin(self._calls, tokens)
        self.unenforced = sorted({*self.unenforced, *answer.unenforced})
        # The token that opened the call may have gone on into something that the grammar does not take.
        if answer.num_consumed < len(tokens) and not answer.may_end:
            self.unenforced = sorted(self._calls.tools)
        if answer.num_consumed < len(tokens):
            self.close()

    def close(self) -> None:
        if self._constraint is not None:
            self._constraint.close()
        self._constraint, self._backlog = None, []

    @cached_property
    def _calls(self) -> Calls:
        tools = parameters_by_name(self._setting.tools)
        return Calls(self._setting.convention.template, tools, allows_several_calls(self._command))

    def _begin(self, calls: Calls, tokens: Sequence[int]) -> Answer:
        self.close()
        self._constraint = Constraint(self._workers, CALLS_FIELD, calls, self._command)
        return self._constraint.try_begin(tokens)

    def _loosen(self, names: list[str]) -> None:
        """These tools' grammar fails, or kills its worker. Finds the schemas at fault by halving, and gives them up."""
        tools = self._calls.tools
        for half in (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ():
            if not self._compiles(half):
                self._loosen(half)
        if len(names) == 1 or not self._compiles(names):
            tools.update(dict.fromkeys(names, False))  # a schema that cannot be enforced

    def _compiles(self, names: list[str]) -> bool:
        try:
            self._begin(msgspec.structs.replace(self._calls, tools={n: self._calls.tools[n] for n in names}), [])
        except BadRequest:
            return False
        return True
