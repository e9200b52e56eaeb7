"""The reference device: a shard that runs its nodes one by one."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from tokend.kernels.backend import Backend, Interrupt, Lane, StepResult
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.graph import Graph, Node
from tokend.kernels.lanes import LaneChecker
from tokend.kernels.reference.nodes import Evaluation, Matrices
from tokend.kernels.reference.store import ReferenceStore
from tokend.kernels.weights import Floats

Outcome = StepResult | Sequence[object]


class ReferenceStep:
    def __init__(self, evaluation: Evaluation, nodes: Sequence[Node], finish: Callable[[Evaluation], Outcome]) -> None:
        self._evaluation = evaluation
        self._waiting = deque(nodes)
        self._finish = finish

    def run(self, interrupt: Interrupt | None = None) -> Outcome | None:
        while self._waiting:
            self._evaluation.run(self._waiting.popleft())
            if self._waiting and interrupt is not None and interrupt.is_set():
                return None
        return self._finish(self._evaluation)


class ReferenceShard:
    """Torch sums in an order that depends on the batch, so this device does not promise the same bits twice."""

    device = "reference"
    arithmetic = "reference"
    chunk_tokens = 256

    def __init__(self, graph: Graph, layers: range, beside: "ReferenceShard | None" = None) -> None:
        self._graph = graph
        self._stage = graph.stage(layers)
        self._has_head = layers.stop == len(graph.layers)
        self._matrices: Matrices = Matrices() if beside is None else beside._matrices
        self._checker = LaneChecker(graph, self._stage.state)
        self.state: ReferenceStore = beside.state if beside and graph.borrowed else ReferenceStore(self._stage.state)

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> ReferenceStep:
        self._checker.check(lanes, self.state.capacity)
        given = {
            rows: value.cpu() if isinstance(value, torch.Tensor) else torch.tensor(value)
            for rows, value in zip(self._stage.takes, taken, strict=True)
        }
        return ReferenceStep(Evaluation(self._matrices, self.state, lanes, given), self._stage.nodes, self._finish)

    def head(self, hidden: Floats) -> HostLogits:
        evaluation = Evaluation(self._matrices, self.state, (), {self._graph.hidden: torch.tensor(hidden)})
        for node in self._graph.head:
            evaluation.run(node)
        return HostLogits(evaluation.values[self._graph.logits].numpy())

    def beside(self, graph: Graph) -> Backend:
        return cast(Backend, ReferenceShard(graph, range(len(graph.layers)), self))

    def counters(self) -> Mapping[str, int]:
        """It makes no plans."""
        return {"plan_hits": 0, "plan_misses": 0}

    def close(self) -> None:
        self._matrices.clear()

    def _finish(self, evaluation: Evaluation) -> Outcome:
        if not self._has_head:
            return [evaluation.values[rows].contiguous().numpy() for rows in self._stage.gives]
        outputs: list[int] = []
        scored: list[int] = []
        for lane, rows in evaluation.lane_rows():
            outputs += [rows.start + index for index in lane.outputs]
            scored += outputs[len(outputs) - lane.logits :]
        hidden = evaluation.values[self._graph.hidden].numpy()
        return StepResult(hidden[outputs], self.head(hidden[scored]))
