"""A plan laid out for one shape of batch. A decode keeps its shape, so its steps hand one frame on."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import mul

import numpy as np

from tokend.kernels.cpu import abi
from tokend.kernels.cpu.machine import Region
from tokend.kernels.cpu.plan import Plan
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.weights import Floats


class Frame:
    def __init__(self, plan: Plan, batch: abi.Batch, counts: Sequence[int], spare: Region | None) -> None:
        """`counts` has the size of each set of rows. The `spare` memory is used if it is enough."""
        self.batch, self.counts, self._plan = batch, counts, plan
        *self._starts, size = accumulate(map(mul, counts, plan.layout.row_bytes), initial=0)
        self.arena = spare if spare and spare.bytes.size >= size else Region(2 * size, "a step's working memory")
        batch.counts[:] = counts
        batch.arenas[:] = [self.arena.address + start for start in self._starts]
        self.takes = [self.view(value) for value in plan.takes]
        self.gives = [self.view(value) for value in plan.gives]

    @cached_property
    def logits(self) -> HostLogits:
        return HostLogits(self.view(self._plan.logits))

    def view(self, value: abi.Value) -> Floats:
        count = self.counts[value.set]
        offset = self._starts[value.set] + value.offset * count
        return np.ndarray((count, value.width), np.float32, self.arena.bytes, offset, (value.stride, 4))
