"""One batch, from its validated plan to its commit."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from tokend.daemon.engine.memory.cache import Cache, Holding
from tokend.daemon.engine.memory.pools import Units, total
from tokend.daemon.engine.memory.tree import Claim
from tokend.daemon.engine.requests import Priority
from tokend.daemon.engine.scheduling.strands import Strand
from tokend.kernels.backend import Backend, Interrupt, Lane, Step, StepResult
from tokend.kernels.sampling import Draw

Fail = Callable[[Strand, Exception], None]


class Entry(Struct, frozen=True):
    """One lane of a plan."""

    strand: Strand
    tokens: Sequence[int]
    stops: Sequence[int]  # the positions that get a checkpoint

    def need(self) -> Units:
        cursor = self.strand.cursor
        return cursor.need(cursor.position + len(self.tokens), len(self.stops))


def validate(plan: Sequence[Entry], cache: Cache, budget: int, context: int) -> Units:
    """Checks a whole plan before anything changes, and returns the units that it needs."""
    assert len({entry.strand for entry in plan}) == len(plan), "a context has two lanes"
    assert sum(len(entry.tokens) for entry in plan) <= budget, "the plan is over its token budget"
    for entry in plan:
        strand, start = entry.strand, entry.strand.cursor.position
        assert strand.admitted and not strand.in_flight, "a lane's state is not its own to write"
        assert start < entry.stops[0] <= entry.stops[-1] == start + len(entry.tokens) <= context, (
            "a lane is off its end"
        )
    need = total(*(entry.need() for entry in plan))
    assert not cache.pools.lacking(total(cache.pinned(), need)), "the plan does not fit in memory"
    return need


class Tick:
    def __init__(self, plan: Sequence[Entry], cache: Cache) -> None:
        """Allocates what the plan needs. The caller has made room."""
        self._cache = cache
        self._step: Step | None = None
        self._lanes = [self._prepare(entry) for entry in plan]
        self.strands = {entry.strand: index for index, entry in enumerate(plan)}  # those that still want their lanes
        self.tokens = sum(len(lane.tokens) for lane in self._lanes)
        self.decodes = sum(strand.decoding for strand in self.strands)
        self.lanes = len(plan)
        self.seconds = 0.0
        self.passed_over = 0  # ticks that have run while this one was set aside
        self._abandoned: list[Holding] = []

    @property
    def priority(self) -> Priority:
        return min(strand.job.priority for strand in self.strands)

    def abandon(self, strand: Strand) -> bool:
        """Lets a strand leave while its lane goes on. Returns whether the rest are still worth the step."""
        del self.strands[strand]
        strand.in_flight = False
        self._abandoned.append(Holding(self._cache, strand.cursor.blocks(), Claim.RUNNING))
        return 2 * sum(len(self._lanes[index].tokens) for index in self.strands.values()) > self.tokens

    def run(self, backend: Backend, interrupt: Interrupt) -> StepResult | None:
        if self._step is None:
            self._step = backend.start(self._lanes)
        return self._step.run(interrupt)

    def commit(self, result: StepResult, fail: Fail) -> None:
        """A fault in one lane fails its strand alone."""
        first_output, first_row = [0], [0]
        for lane in self._lanes:
            first_output.append(first_output[-1] + len(lane.outputs))
            first_row.append(first_row[-1] + lane.logits)
        draws: list[Draw] = []
        spans = {}
        for strand, index in self.strands.items():
            try:
                start = len(draws)
                draws += strand.draws(first_row[index], self._lanes[index])
                spans[strand] = slice(start, len(draws))
            except Exception as error:
                fail(strand, error)
        picks = result.logits.sample(draws) if draws else []
        for strand, span in spans.items():
            index = self.strands[strand]
            hidden = result.hidden[first_output[index] : first_output[index + 1]]
            try:
                strand.absorb(self._lanes[index], hidden, result.logits, first_row[index], picks[span])
            except Exception as error:
                fail(strand, error)

    def close(self) -> None:
        """Undoes whatever was not committed."""
        for strand in self.strands:
            strand.cursor.retreat()
            strand.in_flight = False
        for holding in self._abandoned:
            holding.release()

    def _prepare(self, entry: Entry) -> Lane:
        strand, count, cursor = entry.strand, len(entry.tokens), entry.strand.cursor
        start, logits = cursor.position, strand.logit_rows(count)
        cursor.prepare(start + count, entry.stops)
        strand.in_flight = True
        outputs = sorted({*(stop - start - 1 for stop in entry.stops), *range(count - logits, count)})
        if not self._cache.tree.recurrent:
            return Lane(entry.tokens, start, cursor.tables(), outputs, logits)
        resume = cursor.checkpoint.unit if cursor.checkpoint else None
        saves = [(checkpoint.position - start - 1, checkpoint.unit) for checkpoint in cursor.fresh]
        return Lane(entry.tokens, start, cursor.tables(), outputs, logits, resume, saves)
