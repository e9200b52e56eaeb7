"""Granite 4.0-H, dense or with experts: Granite with Mamba-2 in place of attention in most layers."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.attention import has_attention
from tokend.models.families.blocks.mamba import mamba2
from tokend.models.families.granite import Granite


class GraniteHybrid(Granite):
    def mix(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        if has_attention(self.metadata, index):
            return super().mix(ops, x, index, residual=residual)
        eps = self.metadata.number(self.eps_key)  # self.eps is scaled for norms of the residual stream
        return mamba2(ops, x, self.metadata, self.tensors.layer(index), eps, residual=residual)


ADAPTER = GraniteHybrid
