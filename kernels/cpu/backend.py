"""Layers on the CPU: one plan, compiled at load, that serves every batch."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from tokend.kernels.backend import Interrupt, Lane, StepResult
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.abi import RowSet
from tokend.kernels.cpu.batch import BatchTables
from tokend.kernels.cpu.library import chosen_instruction_set, plan_runner, thread_pool
from tokend.kernels.cpu.machine import Region, default_threads
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.cpu.plan import Plan
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.cpu.store import HostStore
from tokend.kernels.graph import Graph
from tokend.kernels.lanes import LaneChecker
from tokend.kernels.sampling import Logits
from tokend.kernels.weights import Floats

if TYPE_CHECKING:
    from torch import Tensor

# Raise this with any change to the kernels that moves a bit: saved state is then rebuilt, not reused.
ARITHMETIC_VERSION = 1
_SCRATCH_BYTES = 32 << 20  # for attention's partial sums; only a very long context touches much of it


class CpuShard:
    device = "cpu"
    chunk_tokens = 256

    def __init__(self, graph: Graph, layers: range, threads: int | None = None) -> None:
        instruction_set = chosen_instruction_set()
        self.arithmetic = f"cpu-{instruction_set}-{ARITHMETIC_VERSION}"
        self.run_plan = plan_runner(instruction_set)
        self.threads = thread_pool(default_threads() if threads is None else threads)
        self.has_head = layers.stop == len(graph.layers)
        stage = graph.stage(layers)
        nodes = stage.nodes + graph.head if self.has_head else stage.nodes
        self.weights = PackedWeights((weight for node in nodes for weight in node.weights()), self.threads)
        self.state = HostStore(stage.state)
        self.plan = Plan(graph, stage, self.has_head, self.weights, self.state)
        self.scratch = Region(_SCRATCH_BYTES, "attention")
        self.spare_arena: Region | None = None  # the last step's, with its logits in it
        self._checker = LaneChecker(graph, stage.state)
        self._steps = 0

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> "CpuStep":
        self._checker.check(lanes, self.state.capacity)
        self._steps += 1
        step = CpuStep(self, BatchTables(lanes))
        for value, rows in zip(self.plan.takes, taken, strict=True):
            step.view(value)[:] = rows if isinstance(rows, np.ndarray) else cast("Tensor", rows).cpu().numpy()
        return step

    def head(self, hidden: Floats) -> Logits:
        tables = BatchTables(())
        tables.counts[RowSet.LOGITS] = len(hidden)
        step = CpuStep(self, tables, first_op=self.plan.head_start)
        step.view(self.plan.head_input)[:] = hidden
        step.advance(None)
        return HostLogits(step.view(self.plan.logits))

    def counters(self) -> Mapping[str, int]:
        return {"plan_hits": self._steps, "plan_misses": 1}

    def close(self) -> None:
        self.spare_arena = None


class CpuStep:
    """It owns its working memory until it ends, so it can be set aside at any op."""

    def __init__(self, shard: CpuShard, tables: BatchTables, first_op: int = 0) -> None:
        self._shard, self.tables, self._next = shard, tables, first_op
        self._starts = [0]
        for count, row_bytes in zip(tables.counts, shard.plan.layout.row_bytes, strict=True):
            self._starts.append(self._starts[-1] + count * row_bytes)
        spare, shard.spare_arena, size = shard.spare_arena, None, self._starts[-1]
        self.arena = spare if spare and spare.bytes.size >= size else Region(2 * size, "a step's working memory")

        self.batch = batch = abi.Batch(shard.threads, scratch=shard.scratch.address, scratch_bytes=_SCRATCH_BYTES)
        tables.describe(batch)
        batch.arenas[:] = [self.arena.address + start for start in self._starts[:-1]]
        batch.unit_strides[:] = shard.state.strides
        for pool, region in shard.state.regions.items():
            batch.pools[pool] = region.address

    def view(self, value: abi.Value) -> Floats:
        count = self.tables.counts[value.set]
        offset = self._starts[value.set] + value.offset * count
        return np.ndarray((count, value.width), np.float32, self.arena.bytes, offset)

    def advance(self, interrupt: Interrupt | None) -> bool:
        """Whether the plan has ended."""
        ops, flag = self._shard.plan.ops, interrupt and ctypes.byref(interrupt.flag)
        self._next = self._shard.run_plan(ops, self._next, len(ops), ctypes.byref(self.batch), flag)
        if self._next < len(ops):
            return False
        self._shard.spare_arena = self.arena
        return True

    def run(self, interrupt: Interrupt | None = None) -> StepResult | list[Floats] | None:
        if not self.advance(interrupt):
            return None
        given = [self.view(value).copy() for value in self._shard.plan.gives]
        return StepResult(given[0], HostLogits(self.view(self._shard.plan.logits))) if self._shard.has_head else given
