"""Granite 3 and 4: Llama with scales on the embedding, the attention scores, each block's result and the logits.

The residual stream is kept divided by `residual_scale`, so that a block's result is added as it is, in the same pass
as its last product. Only RMS norms read the stream, and they give the same result once their epsilon is scaled too.
"""

import math

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.llama import Llama


class Granite(Llama):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self._residual_scale = metadata.scale("residual_scale")
        self.eps /= self._residual_scale * self._residual_scale
        self._has_rope = metadata.flag("rope.scaling.finetuned", True)  # the converter's switch for this family
        if self._has_rope and 2 * self.rope.frequencies.size < self.head_size:  # as in Bamba
            raise metadata.unsupported("rope.dimension_count", "its queries and keys were reordered for a whole rope")

    def embed(self, ops: Ops) -> Rows:
        return ops.scale(super().embed(ops), self.metadata.scale("embedding_scale") / self._residual_scale)

    def attention(self, ops: Ops, q: Rows, k: Rows, v: Rows, cache: KVCache, index: int) -> Rows:
        scale = self.metadata.scale("attention.scale", 1 / math.sqrt(self.head_size))
        return ops.attention(q, k, v, cache, rope=self.rope if self._has_rope else None, scale=scale)

    def shared_width(self, index: int) -> int:
        return self.metadata.count("expert_shared_feed_forward_length", 0, least=0)

    def head(self, ops: Ops, x: Rows) -> Rows:
        return self.divided_head(ops, x, self.metadata.scale("logit_scale"))


ADAPTER = Granite
