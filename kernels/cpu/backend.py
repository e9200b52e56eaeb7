"""Layers on the CPU: one plan, compiled at load, that serves every batch."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from tokend.kernels.backend import Backend, Interrupt, Lane, StepResult
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.batch import BatchTables
from tokend.kernels.cpu.frame import Frame
from tokend.kernels.cpu.library import chosen_instruction_set, fuses_multiply_add, plan_runner, thread_pool
from tokend.kernels.cpu.machine import Region, default_threads
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.cpu.plan import Plan
from tokend.kernels.cpu.screening import MAX_ROWS, LazyLogits, Screening, screenable_head
from tokend.kernels.cpu.store import HostStore
from tokend.kernels.graph import Graph
from tokend.kernels.lanes import LaneChecker
from tokend.kernels.sampling import Logits
from tokend.kernels.weights import Floats

if TYPE_CHECKING:
    from torch import Tensor

# Raise this with any change to the kernels that moves a bit: saved state is then rebuilt, not reused.
ARITHMETIC_VERSION = 6
_SCRATCH_BYTES = 32 << 20  # for attention's partial sums; only a very long context touches much of it


def _passes_trial(instruction_set: str, graph: Graph) -> bool:
    from tokend.kernels.cpu.trial import matches_avx2

    return matches_avx2(instruction_set, graph)


class CpuShard:
    device = "cpu"
    chunk_tokens = 256

    def __init__(
        self,
        graph: Graph,
        layers: range,
        threads: int | None = None,
        state: HostStore | None = None,
        instruction_set: str | None = None,
    ) -> None:
        self.instruction_set = instruction_set or chosen_instruction_set(lambda name: _passes_trial(name, graph))
        fused = fuses_multiply_add(self.instruction_set)
        self.arithmetic = f"cpu-{ARITHMETIC_VERSION}" if fused else f"cpu-unfused-{ARITHMETIC_VERSION}"
        self.run_plan = plan_runner(self.instruction_set)
        self._thread_count = default_threads() if threads is None else threads
        self.threads = thread_pool(self._thread_count)
        self.has_head = layers.stop == len(graph.layers)
        stage = graph.stage(layers)
        nodes = stage.nodes + graph.head if self.has_head else stage.nodes
        self.weights = PackedWeights((weight for node in nodes for weight in node.weights()), self.threads)
        self.state = state or HostStore(stage.state, self.weights.paged)
        self.plan = Plan(graph, stage, self.has_head, self.weights, self.state)
        head = screenable_head(graph) if self.has_head and not self.weights.paged else None
        self.screening = None if head is None else Screening(head, self.plan.ops[-1])
        self.scratch = Region(_SCRATCH_BYTES, "attention")
        self.spare_frame: Frame | None = None  # the last step's, with its logits in it
        self._checker = LaneChecker(graph, stage.state)
        self._hits = self._misses = 0

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> "CpuStep":
        self._checker.check(lanes, self.state.capacity)
        tables = BatchTables(lanes)
        frame = self._take_frame(tables.counts)
        for view, rows in zip(frame.takes, taken, strict=True):
            view[:] = rows if isinstance(rows, np.ndarray) else cast("Tensor", rows).cpu().numpy()
        return CpuStep(self, frame, tables, 0)

    def head(self, hidden: Floats) -> Logits:
        frame = self._take_frame([0, 0, len(hidden)])
        frame.view(self.plan.head_input)[:] = hidden
        return cast(StepResult, CpuStep(self, frame, BatchTables(()), self.plan.head_start).run()).logits

    def beside(self, graph: Graph) -> Backend:
        state = self.state if graph.borrowed else None
        return cast(Backend, CpuShard(graph, range(len(graph.layers)), self._thread_count, state))

    def counters(self) -> Mapping[str, int]:
        return {"plan_hits": self._hits, "plan_misses": self._misses}

    def close(self) -> None:
        self.spare_frame = None

    def _take_frame(self, counts: Sequence[int]) -> Frame:
        spare, self.spare_frame = self.spare_frame, None
        if spare and spare.counts == counts:
            self._hits += 1
            return spare
        self._misses += 1
        batch = abi.Batch(self.threads, scratch=self.scratch.address, scratch_bytes=_SCRATCH_BYTES)
        batch.unit_strides[:] = self.state.strides
        for pool, region in self.state.regions.items():
            batch.pools[pool] = region.address
        return Frame(self.plan, batch, counts, spare.arena if spare else None)


class CpuStep:
    """It owns its frame until it ends, so it can be set aside at any op."""

    def __init__(self, shard: CpuShard, frame: Frame, tables: BatchTables, first_op: int) -> None:
        self._shard, self.frame, self.tables, self._next = shard, frame, tables, first_op
        tables.describe(frame.batch)

    def run(self, interrupt: Interrupt | None = None) -> StepResult | list[Floats] | None:
        shard, frame, ops = self._shard, self.frame, self._shard.plan.ops
        flag = interrupt and ctypes.byref(interrupt.flag)
        screening = shard.screening if 0 < frame.counts[abi.RowSet.LOGITS] <= MAX_ROWS else None
        end = len(ops) - 1 if screening and screening.is_ready else len(ops)  # a screen may stand in for the last
        self._next = shard.run_plan(ops, self._next, end, ctypes.byref(frame.batch), flag)
        if self._next < end:
            return None
        shard.spare_frame = frame
        given = [view.copy() for view in frame.gives]
        if screening:
            return StepResult(given[0], LazyLogits(screening, frame, self.run_op, is_exact=end == len(ops)))
        return StepResult(given[0], frame.logits) if shard.has_head else given

    def run_op(self, op: abi.Op) -> None:
        self._shard.run_plan((abi.Op * 1)(op), 0, 1, ctypes.byref(self.frame.batch), None)
