"""A coarse copy of the output head, which finds the greatest logits in fewer bytes. See native/ops/screen.h."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.cpu import abi
from tokend.kernels.cpu.machine import Region
from tokend.kernels.cpu.panels import lay_out
from tokend.kernels.weights import WeightType

_COARSE_TYPE = WeightType.Q4_0
_PARTS = 32  # in which it is built, so that each takes about as long as the head's product

RunOp = Callable[[abi.Op], None]  # on the rows of one step


def coarse_bytes(rows: int, columns: int) -> int:
    return rows * (columns + abi.OUTLIERS) // _COARSE_TYPE.block_weights * _COARSE_TYPE.block_bytes


class Screen:
    def __init__(self, product: abi.ProjectOp, magnitudes: NDArray[np.float64]) -> None:
        """For the head's `product`. The outliers are the columns where its input has had the most magnitude."""
        head, logits = product.projections[0].matrix, product.projections[0].out
        self.panels: int = -(-head.rows // abi.PANEL_ROWS)
        rows = self.panels * abi.PANEL_ROWS
        sizes = 8, 4 * abi.OUTLIERS, 4 * head.columns, 4 * rows, 4 * rows, coarse_bytes(rows, head.columns)
        offsets, size = lay_out(sizes)
        self.region = Region(size, "a coarse copy of the output head")
        *tables, panels = (self.region.address + offset for offset in offsets)
        self._num_settled = ctypes.c_int64.from_address(tables[0])
        outliers = self.region.bytes[offsets[1] :].view(np.int32)[: abi.OUTLIERS]
        outliers[:] = np.sort(magnitudes.argsort()[-abi.OUTLIERS :])
        coarse = abi.Matrix(panels, type=_COARSE_TYPE, rows=head.rows, columns=head.columns + abi.OUTLIERS)
        self._num_built = 0  # panels
        self.arguments = abi.ScreenOp(logits, product.x.quants, head, coarse, *tables)
        self._screen_op = abi.op_for(self.arguments)
        self._build_op = abi.op_for(abi.BuildScreenOp.from_buffer(self.arguments))  # the same memory

    @property
    def is_built(self) -> bool:
        return self._num_built == self.panels

    def build_part(self, run: RunOp) -> None:
        end = min(self._num_built + -(-self.panels // _PARTS), self.panels)
        self.arguments.first_panel, self.arguments.end_panel = self._num_built, end
        run(self._build_op)
        self._num_built = end

    def estimate(self, run: RunOp) -> float:
        """Fills the logits. Returns the share of the head itself that was read, summed over the rows."""
        self._num_settled.value = 0
        run(self._screen_op)
        return self._num_settled.value / self.panels
