"""A backend made of shards: a step runs through each in turn, and the last has the head."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from msgspec import Struct

from tokend.kernels.backend import Backend, Interrupt, Lane, Shard, Step, StepResult
from tokend.kernels.errors import Unsupported
from tokend.kernels.graph import Graph
from tokend.kernels.sampling import Logits
from tokend.kernels.split.microbatches import microbatches
from tokend.kernels.split.pipeline import PipelinedStep
from tokend.kernels.split.store import SplitStore
from tokend.kernels.split.values import carry
from tokend.kernels.weights import Floats

# Of a full batch. The shards stand idle while the first and the last of them pass through, so more is better.
_MICROBATCHES_PER_SHARD = 4


class Part(Struct, frozen=True):
    shard: Shard
    layers: range
    memory: str  # equal for shards that draw on the same memory
    peer_copy: bool = False  # it takes values straight from the GPU before it, not by way of the host


class SplitBackend:
    def __init__(self, graph: Graph, device: str, parts: Sequence[Part], pipelined: bool = False) -> None:
        """It is `pipelined` if the parts can all work at once, as those on different hosts can."""
        self.device = device
        self.arithmetic = _arithmetic(parts)
        self.chunk_tokens = min(part.shard.chunk_tokens for part in parts)
        self._microbatch_tokens = self.chunk_tokens // 2 if pipelined and len(parts) > 1 else None
        if self._microbatch_tokens:
            self.chunk_tokens = self._microbatch_tokens * _MICROBATCHES_PER_SHARD * len(parts)
        self.state = SplitStore(graph.state, [part.shard.state for part in parts], [part.memory for part in parts])
        self.parts = parts

    def start(self, lanes: Sequence[Lane]) -> Step:
        if self._microbatch_tokens and sum(len(lane.tokens) for lane in lanes) > self._microbatch_tokens:
            batches = microbatches(lanes, self._microbatch_tokens, bool(self.state.layout.blocks))
            return PipelinedStep([part.shard for part in self.parts], lanes, batches)
        return _SplitStep(self.parts, lanes)

    def head(self, hidden: Floats) -> Logits:
        return self.parts[-1].shard.head(hidden)

    def beside(self, graph: Graph) -> Backend:
        for part in reversed(self.parts):
            if {cache.index for cache in graph.borrowed} <= {cache.index for cache in part.shard.state.layout.caches}:
                return part.shard.beside(graph)
        raise Unsupported("this split puts the keys and values that it reads on different devices")

    def counters(self) -> Mapping[str, int]:
        total: Counter[str] = Counter()
        for part in self.parts:
            total.update(part.shard.counters())
        return dict(total)

    def close(self) -> None:
        for part in self.parts:
            part.shard.close()


class _SplitStep:
    def __init__(self, parts: Sequence[Part], lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._waiting = list(parts[1:])
        self._step = parts[0].shard.start(lanes)

    def run(self, interrupt: Interrupt | None = None) -> StepResult | None:
        while True:
            result = self._step.run(interrupt)
            if result is None or isinstance(result, StepResult):
                return result
            part = self._waiting.pop(0)
            self._step = part.shard.start(self._lanes, [carry(value, part.peer_copy) for value in result])
            if interrupt is not None and interrupt.is_set():
                return None


def _arithmetic(parts: Sequence[Part]) -> str:
    """Like devices give the bits of no split. Among unlike ones, the bits depend on where the layers change hands."""
    runs: list[tuple[str, list[Part]]] = [
        (tag, list(run)) for tag, run in groupby(parts, lambda part: part.shard.arithmetic)
    ]
    if len(runs) == 1:
        return runs[0][0]
    return " + ".join(f"{tag} [{run[0].layers.start}:{run[-1].layers.stop}]" for tag, run in runs)
