"""LFM2 and LFM2.5: Qwen3 with a gated short convolution in place of attention in most layers."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.attention import has_attention
from tokend.models.families.qwen3 import Qwen3


class Lfm2(Qwen3):
    def mix(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        if has_attention(self.metadata, index):
            return super().mix(ops, x, index, residual=residual)
        w, width = self.tensors.layer(index), self.width
        in_gate, out_gate, x = ops.linear(x, *w.split("shortconv.in_proj.weight", width, width, width))
        taps = w.floats("shortconv.conv.weight", width, self.metadata.count("shortconv.l_cache"))
        mixed = ops.multiply(out_gate, ops.convolve(ops.multiply(in_gate, x), taps))
        return ops.linear_add(mixed, w.linear("shortconv.out_proj.weight"), residual=residual)

    def head(self, ops: Ops, x: Rows) -> Rows:
        # Despite its name, this is the last norm.
        return ops.linear(self.norm(ops, x, self.tensors, "token_embd_norm"), self.output())[0]


ADAPTER = Lfm2
