"""Llama 2 and 3, Mistral, Mixtral, SmolLM and their kin."""

from typing import ClassVar

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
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

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        q, k, v = ops.linear(self.norm(ops, x, w, "attn_norm"), *heads.qkv(w))
        q, k = self.before_rope(ops, q, k, w)
        mixed = ops.attention(q, k, v, heads.cache(ops, self.windows[index]), rope=self.rope)
        x = ops.linear_add(mixed, w.linear("attn_output"), residual=x)

        normed = self.norm(ops, x, w, "ffn_norm")
        if self.routed:
            (scores,) = ops.linear(normed, self.router(w))
            return ops.add(x, self.experts(ops, normed, scores, index))
        return ops.linear_add(self.gated(ops, normed, w, self.inner_width(index)), w.linear("ffn_down"), residual=x)

    def before_rope(self, ops: Ops, q: Rows, k: Rows, w: Tensors) -> tuple[Rows, Rows]:
        return q, k


ADAPTER = Llama
