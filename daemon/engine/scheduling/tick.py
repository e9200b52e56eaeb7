"""One batch, from its validated plan to its commit."""

from collections import abc
from collections.abc import Callable

from msgspec import Struct

from tokend.daemon.engine.memory.cache import BlockLock, Cache
from tokend.daemon.engine.memory.pools import Units, total
from tokend.daemon.engine.memory.tree import RefKind
from tokend.daemon.engine.request import Priority
from tokend.daemon.engine.scheduling.sequences import Sequence
from tokend.kernels.backend import Backend, Interrupt, Lane, Step, StepResult
from tokend.kernels.sampling import Draw

Fail = Callable[[Sequence, Exception], None]


class PlannedLane(Struct, frozen=True):
    sequence: Sequence
    tokens: abc.Sequence[int]
    stops: abc.Sequence[int]  # the positions that get a checkpoint

    @property
    def end(self) -> int:
        """How far it writes."""
        span = self.sequence.span
        return span.end if span else self.sequence.block_table.position + len(self.tokens)

    def need(self) -> Units:
        return self.sequence.block_table.need(self.end, len(self.stops))


def validate(plan: abc.Sequence[PlannedLane], cache: Cache, budget: int, context: int) -> Units:
    """Checks a whole plan before anything changes, and returns the units that it needs."""
    assert len({entry.sequence for entry in plan}) == len(plan), "a context has two lanes"
    assert sum(len(entry.tokens) for entry in plan) <= budget, "the plan is over its token budget"
    for entry in plan:
        sequence, start = entry.sequence, entry.sequence.block_table.position
        assert sequence.admitted and not sequence.in_flight, "a lane's state is not its own to write"
        assert start < entry.stops[0] <= entry.stops[-1] == start + len(entry.tokens) <= context, (
            "a lane is off its end"
        )
    need = total(*(entry.need() for entry in plan))
    assert not cache.pools.lacking(total(cache.pinned(), need)), "the plan does not fit in memory"
    return need


class Tick:
    def __init__(self, plan: abc.Sequence[PlannedLane], cache: Cache) -> None:
        """Allocates what the plan needs. The caller has made room."""
        self._cache = cache
        self._step: Step | None = None
        self._lanes = [self._prepare(entry) for entry in plan]
        self._widened = [
            entry.sequence.images.widen(lane, entry.sequence.embeddings)
            for entry, lane in zip(plan, self._lanes, strict=True)
        ]
        self.is_span = plan[0].sequence.span is not None
        # Those that still want their lanes, each with its lane's index.
        self.sequences = {entry.sequence: index for index, entry in enumerate(plan)}
        self.tokens = sum(len(lane.tokens) for lane in self._lanes)
        self.decodes = sum(sequence.decoding for sequence in self.sequences)
        self.lanes = len(plan)
        self.seconds = 0.0
        self.passed_over = 0  # ticks that have run while this one was set aside
        self._abandoned: list[BlockLock] = []

    @property
    def priority(self) -> Priority:
        return min(sequence.request.priority for sequence in self.sequences)

    @property
    def line(self) -> abc.Hashable:
        return self.is_span, self.priority

    def abandon(self, sequence: Sequence) -> bool:
        """Lets a sequence leave while its lane goes on. Returns whether the rest are still worth the step."""
        del self.sequences[sequence]
        sequence.in_flight = False
        self._abandoned.append(BlockLock(self._cache, sequence.block_table.blocks(), RefKind.RUNNING))
        return 2 * sum(len(self._lanes[index].tokens) for index in self.sequences.values()) > self.tokens

    def run(self, backend: Backend, interrupt: Interrupt) -> StepResult | None:
        if self._step is None:
            self._step = backend.start(self._widened)
        return self._step.run(interrupt)

    def commit(self, result: StepResult, fail: Fail) -> None:
        """A fault in one lane fails its sequence alone."""
        first_output, first_row = [0], [0]
        for lane in self._lanes:
            first_output.append(first_output[-1] + len(lane.outputs))
            first_row.append(first_row[-1] + lane.logits)
        draws: list[Draw] = []
        spans = {}
        for sequence, index in self.sequences.items():
            try:
                start = len(draws)
                draws += sequence.draws(first_row[index], self._lanes[index])
                spans[sequence] = slice(start, len(draws))
            except Exception as error:
                fail(sequence, error)
        picks = result.logits.sample(draws) if draws else []

        def absorb(sequence: Sequence) -> None:
            index = self.sequences[sequence]
            hidden = result.hidden[first_output[index] : first_output[index + 1]]
            try:
                sequence.absorb(self._lanes[index], hidden, result.logits, first_row[index], picks[spans[sequence]])
            except Exception as error:
                fail(sequence, error)

        _absorb_all(spans, absorb)

    def close(self) -> None:
        """Undoes whatever was not committed."""
        for sequence in self.sequences:
            sequence.block_table.retreat()
            sequence.in_flight = False
        for lock in self._abandoned:
            lock.release()

    def _prepare(self, entry: PlannedLane) -> Lane:
        sequence, count, table = entry.sequence, len(entry.tokens), entry.sequence.block_table
        start, logits = table.position, sequence.logit_rows(count)
        table.prepare(entry.end, entry.stops)
        sequence.in_flight = True
        last_rows = range(count - sequence.hidden_rows(count), count)
        outputs = sorted({*(stop - start - 1 for stop in entry.stops), *last_rows})
        if not self._cache.tree.recurrent:
            return Lane(entry.tokens, start, table.tables(), outputs, logits)
        resume = table.checkpoint.unit if table.checkpoint else None
        saves = [(checkpoint.position - start - 1, checkpoint.unit) for checkpoint in table.fresh]
        return Lane(entry.tokens, start, table.tables(), outputs, logits, resume, saves)


def _absorb_all(sequences: abc.Collection[Sequence], absorb: Callable[[Sequence], None]) -> None:
    """The quick ones go first, so that their tokens for one client can share a write and wait for no slow one."""
    quick = [sequence for sequence in sequences if sequence.absorbs_quickly]
    slow = [sequence for sequence in sequences if not sequence.absorbs_quickly]
    for sequence in quick:
        sequence.request.sink.cork()
    try:
        for sequence in quick:
            absorb(sequence)
    finally:
        for sequence in quick:
            sequence.request.sink.uncork()
    for sequence in slow:
        absorb(sequence)
