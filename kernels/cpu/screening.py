"""Decides when greedy draws go through a `Screen`, and when one is worth its memory and the time to make it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tokend.kernels.cpu import abi
from tokend.kernels.cpu.frame import Frame
from tokend.kernels.cpu.machine import available_memory
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.cpu.screen import RunOp, Screen, coarse_bytes
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.graph import Graph, Project
from tokend.kernels.sampling import Draw, Pick
from tokend.kernels.weights import Floats, Weight

MAX_ROWS = 4  # of logits in a step. The gain shrinks with each row, and by 8 a Q8_0 head has none
MIN_SAVED_BYTES = 4 << 20  # a smaller head's product is too short to gain by it
MIN_SAVED_SHARE = 0.04  # of all the model's weights
MAX_MEMORY_SHARE = 0.125  # of what is available
FIRST_WAIT = 32  # greedy steps before a screen is begun, so that a daemon for one short answer makes none
WAIT_GROWTH = 8  # after each screen that did not fit, or did not pay
# A screen's credit is the time that it has lately saved, in products with the whole head. With none, it is dropped.
FIRST_CREDIT, MAX_CREDIT = 4.0, 16.0
_FIXED_COST = 0.1  # of a screen's own passes over the logits
_SETTLING_COST = 1.5  # of a panel on its own, over one among its neighbours


def _best_saving(head: Weight) -> float:
    """The share of the head's product that a screen saves, if no estimate is in doubt."""
    return 1 - coarse_bytes(head.rows, head.columns) / head.data.size - _FIXED_COST


def screenable_head(graph: Graph) -> Weight | None:
    """The output matrix, if the logits are its plain product and a coarse copy would save enough reading."""
    last = graph.head[-1] if graph.head else None
    if not isinstance(last, Project) or last.out is not graph.logits or last.residual is not None:
        return None
    head = last.linear.weight
    if last.linear.bias is not None or head.scale is not None or head.type.block_weights == 1:
        return None
    saved = _best_saving(head) * head.data.size
    total = sum(weight.data.size for weight in graph.weights)
    return head if saved >= max(MIN_SAVED_BYTES, MIN_SAVED_SHARE * total) else None


def _takes_greatest(draw: Draw) -> bool:
    """Whether its token is that of the greatest raw logit, and it reports no probability."""
    sampling = draw.sampling
    is_adjusted = sampling.temperature or sampling.bias or draw.recent or draw.mask is not None
    return not is_adjusted and draw.alternatives is None


class Screening:
    """What a shard keeps from step to step. `last_op` is its plan's, which multiplies by `head`."""

    def __init__(self, head: Weight, last_op: abi.Op) -> None:
        self.last_op = last_op
        self.screen: Screen | None = None
        self._product = abi.ProjectOp.from_address(last_op.arguments)
        self._bytes = coarse_bytes(head.rows, head.columns)
        self._best_saving = _best_saving(head)
        self._magnitudes = np.zeros(head.columns)
        self._wait = self._steps_left = FIRST_WAIT
        self._credit = FIRST_CREDIT

    @property
    def is_ready(self) -> bool:
        return self.screen is not None and self.screen.is_built

    def prepare(self, frame: Frame, run: RunOp) -> None:
        """After a step that a screen could have served. Such steps show it the outliers, and then build it."""
        if self.screen is not None:
            self.screen.build_part(run)
            return
        for row in frame.view(self._product.x.floats):
            self._magnitudes += np.abs(row)
        self._steps_left -= 1
        if self._steps_left:
            return
        with suppress(OutOfMemory):  # the whole head gives the same tokens
            if self._bytes <= MAX_MEMORY_SHARE * available_memory():
                self.screen = Screen(self._product, self._magnitudes)
        if self.screen is None:
            self._put_off()

    def estimate(self, run: RunOp) -> None:
        assert self.screen is not None
        self._credit += self._best_saving - _SETTLING_COST * self.screen.estimate(run)
        if self._credit >= MAX_CREDIT:
            self._credit, self._wait = MAX_CREDIT, FIRST_WAIT
        elif self._credit < 0:
            self._put_off()

    def _put_off(self) -> None:
        self.screen, self._credit = None, FIRST_CREDIT
        self._wait = self._steps_left = self._wait * WAIT_GROWTH
        self._magnitudes[:] = 0


class LazyLogits:
    """`Logits` whose last product may wait until it is known what is asked of them."""

    def __init__(self, screening: Screening, frame: Frame, run: RunOp, *, is_exact: bool) -> None:
        self._screening, self._frame, self._run, self._is_exact = screening, frame, run, is_exact
        self._needs_exact = False  # once they have been asked for, a screen could save nothing

    def sample(self, draws: Sequence[Draw]) -> list[Pick]:
        screening = self._screening
        if draws and not self._needs_exact and all(map(_takes_greatest, draws)):
            if not screening.is_ready:
                screening.prepare(self._frame, self._run)
            elif not self._is_exact:
                screening.estimate(self._run)
                return self._frame.logits.sample(draws)
        return self._exact().sample(draws)

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        return self._exact().score(rows, tokens)

    def read(self, row: int) -> Floats:
        return self._exact().read(row)

    def _exact(self) -> HostLogits:
        self._needs_exact = True
        if not self._is_exact:
            self._run(self._screening.last_op)
            self._is_exact = True
        return self._frame.logits
