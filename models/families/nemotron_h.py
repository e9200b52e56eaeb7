"""Nemotron-H and Nemotron Nano 2: each layer is one block, of Mamba-2, attention or an ungated network.

It has no rope, although its files have the keys for one.
"""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import has_attention
from tokend.models.families.blocks.mamba import mamba2
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors


class NemotronH(Adapter):
    activation = Activation.RELU_SQUARED

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        if self.eps_key not in metadata:
            self.eps_key = "attention.layer_norm_epsilon"
        super().__init__(metadata, tensors)

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.tensors.layer(index)
        normed = self.norm(ops, x, w, "attn_norm")
        if self.metadata.count("feed_forward_length", layer=index, least=0):
            return self.feed_forward(ops, normed, index, residual=x)
        if not has_attention(self.metadata, index):
            return mamba2(ops, normed, self.metadata, w, self.eps, residual=x)
        return self.attend(ops, normed, index, residual=x)

    def attend(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        q, k, v = ops.linear(x, *heads.qkv(w))
        return ops.linear_add(ops.attention(q, k, v, heads.cache(ops)), w.linear("attn_output"), residual=residual)

    def feed_forward(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w = self.tensors.layer(index)
        (inner,) = ops.linear(x, w.linear("ffn_up", self.inner_width(index)))
        return ops.linear_add(ops.activate(inner, self.activation), w.linear("ffn_down"), residual=residual)


ADAPTER = NemotronH
