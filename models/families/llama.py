"""Llama 2 and 3, Mistral, Mixtral, SmolLM and their kin."""

from typing import ClassVar

from tokend.kernels.graph import Routing, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import read_windows
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope
from tokend.models.families.blocks.tensors import Tensors


class Llama(Adapter):
    # The converter reorders this family's queries and keys, so that the rope turns neighbours.
    interleaved_rope: ClassVar[bool] = True

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.rope = read_rope(metadata, tensors, self.head_size, interleaved=self.interleaved_rope)
        self.windows = read_windows(metadata, period=0)
        self.routed = metadata.count("expert_count", 0, least=0) > 0

    def embed(self, ops: Ops) -> Rows:
        return ops.given(self.width, otherwise=super().embed(ops))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.tensors.layer(index)
        x = self.mix(ops, self.norm(ops, x, w, "attn_norm"), index, residual=x)
        return self.feed_forward(ops, self.norm(ops, x, w, "ffn_norm"), index, residual=x)

    def mix(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        """The half of a layer that looks at earlier tokens."""
        w, heads = self.tensors.layer(index), self.heads(index)
        q, k, v = ops.linear(x, *heads.qkv(w))
        q, k = self.before_rope(ops, q, k, w)
        mixed = self.attention(ops, q, k, v, heads.cache(ops, self.windows[index]), index)
        return ops.linear_add(mixed, w.linear("attn_output"), residual=residual)

    def attention(self, ops: Ops, q: Rows, k: Rows, v: Rows, cache: KVCache, index: int) -> Rows:
        return ops.attention(q, k, v, cache, rope=self.rope)

    def feed_forward(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w = self.tensors.layer(index)
        if not self.routed or index < self.metadata.count("leading_dense_block_count", 0, least=0):
            return self.dense(ops, x, w, self.inner_width(index), residual=residual)
        (scores,) = ops.linear(x, self.router(w))
        if shared := self.shared_width(index):
            residual = self.dense(ops, x, w, shared, "_shexp", residual=residual)
        return ops.add(residual, self.experts(ops, x, scores, index, self.routing(w)))

    def routing(self, w: Tensors) -> Routing:
        return Routing()

    def shared_width(self, index: int) -> int:
        """Of the expert that every token uses beside its routed ones; 0 if there is none."""
        return 0

    def before_rope(self, ops: Ops, q: Rows, k: Rows, w: Tensors) -> tuple[Rows, Rows]:
        return q, k


ADAPTER = Llama
