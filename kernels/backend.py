"""What the engine asks of a device: run a batch of lanes, and store, copy and export their state.

A backend's results for a row depend on that row's context alone: not on the other lanes, the lane's length, the
page numbers, what a page held before, or the thread count.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.graph import Graph
from tokend.kernels.sampling import Logits
from tokend.kernels.state import KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats

Halves = NDArray[np.float16]
Positions = NDArray[np.int32]  # [tokens, graph.AXES]


class Lane(Struct, frozen=True):
    """Consecutive tokens of one context. No other lane of the batch reads or writes what this one writes."""

    tokens: Sequence[int]
    start: int  # the first token's position
    pages: PageTables  # covers every position that these tokens write or see
    outputs: Sequence[int] = ()  # rising indexes into `tokens`, whose hidden rows are wanted
    logits: int = 0  # how many of the last `outputs` also go through the head
    # Recurrent state is never changed in place, so a dropped step or a rejected draft leaves nothing to undo.
    resume: int | None = None  # the slot with the state after `start` tokens; None at position 0
    saves: Sequence[tuple[int, int]] = ()  # rising (index into `tokens`, slot to hold the state after that token)
    # Rising (index into `tokens`, [rows, the graph's embedding width]). Their tokens are placeholder ids.
    embeddings: Sequence[tuple[int, Floats]] = ()
    positions: Positions | None = None  # what rope and tables read, if not start + index. The cache still goes by that
    spans: Sequence[tuple[int, int]] = ()  # rising (start, stop) indexes into `tokens`, of rows that see each other


class Interrupt:
    """A flag that any thread may raise, and that native code can read without the GIL."""

    def __init__(self) -> None:
        self.flag = ctypes.c_int32(0)

    def set(self) -> None:
        self.flag.value = 1

    def clear(self) -> None:
        self.flag.value = 0

    def is_set(self) -> bool:
        return bool(self.flag.value)


class StepResult:
    """A device may still be at work on it. Draw from the logits before reading `hidden`, and one wait serves both."""

    def __init__(self, hidden: Floats | Callable[[], Floats], logits: Logits) -> None:
        self._hidden = hidden
        self.logits = logits  # a row for each output that asked for one, in order

    @property
    def hidden(self) -> Floats:
        """[all lanes' outputs in order, width]; the caller's to keep, even if it is first read after later steps."""
        if callable(self._hidden):
            self._hidden = self._hidden()
        return self._hidden


class Step(Protocol):
    """A batch under way. Other steps may run while it is set aside; to drop it, forget it."""

    def run(self, interrupt: Interrupt | None = None) -> StepResult | None:
        """Go on to the end, or return None soon after `interrupt` is set. Each call makes some progress."""


class StateStore(Protocol):
    """Pages and slots, numbered from 0 in each pool. The engine decides which are in use.

    The reads and writes use a layout that no backend owns. A worker thread may call them while a step runs, on
    units that the step does not write.
    """

    layout: StateLayout

    def default_budget(self) -> int:
        """Bytes of state that fit this device beside the weights."""

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        """Make the pools, once, and return how many units each has.

        Where memory is touched only when used, each pool may be as large as the whole budget; the engine keeps the
        sum of what it uses within it.
        """

    def copy(self, pool: Pool, source: int, target: int) -> None: ...

    def touch(self, pool: Pool, unit: int) -> None:
        """Have the system provide this free unit's memory now, where a step that first wrote it would have to wait."""

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        """Give these free units' memory back to the system, where that is possible. Using them again is slower."""

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        """Keys, [stop - start, heads, head size], and values, [stop - start, heads, stored value size]."""

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None: ...

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        """Arrays of `block.history_shape` and `block.matrix_shape`."""

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None: ...


class Backend(Protocol):
    """A whole model on a device, or on several. One thread at a time runs steps."""

    device: str  # as `--device` spells it
    arithmetic: str  # equal tags promise equal bits
    chunk_tokens: int  # the batch size beyond which a prefill gets no faster

    @property
    def state(self) -> StateStore: ...

    def start(self, lanes: Sequence[Lane]) -> Step: ...

    def head(self, hidden: Floats) -> Logits:
        """Logits for hidden rows kept from earlier steps: the same bits as those steps would have given."""

    def beside(self, graph: Graph) -> "Backend":
        """A second graph, such as a prediction head, on the device of the last layer. It may raise Unsupported.

        Weights that both graphs have are loaded once. If it borrows caches, its store is this one, and it runs where
        they lie. Otherwise it has a store of its own. Its steps leave this backend's logits valid.
        """

    def counters(self) -> Mapping[str, int]:
        """`plan_hits` and `plan_misses`."""

    def close(self) -> None: ...


class ShardStep(Protocol):
    def run(self, interrupt: Interrupt | None = None) -> StepResult | Sequence[object] | None:
        """As `Step.run`, but a shard without the last layer returns its stage's `gives`, each [tokens, width]."""


class Shard(Protocol):
    """A range of layers on one device, with their weights and state alone. The last layer brings the head.

    Values cross between shards as float32 numpy arrays or torch tensors, and a shard takes either kind. Its store's
    layout lists only its own caches and blocks, under the indexes that they have in the whole model.
    """

    device: str
    arithmetic: str
    chunk_tokens: int

    @property
    def state(self) -> StateStore: ...

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> ShardStep: ...

    def head(self, hidden: Floats) -> Logits: ...

    def beside(self, graph: Graph) -> Backend: ...

    def counters(self) -> Mapping[str, int]: ...

    def close(self) -> None: ...
