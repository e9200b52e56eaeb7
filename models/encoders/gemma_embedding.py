"""EmbeddingGemma: Gemma 3 whose rows see both ways. A window reaches half of its length to each side."""

import logging

from tokend.kernels.graph import WHOLE_SPAN, Rows
from tokend.kernels.ops import Ops
from tokend.models.encoders.adapter import EncoderAdapter
from tokend.models.families.gemma3 import Gemma3

log = logging.getLogger(__name__)


class GemmaEmbedding(EncoderAdapter, Gemma3):
    def head(self, ops: Ops, x: Rows) -> Rows:
        if "dense_2" not in self.tensors:
            log.warning("this file lacks EmbeddingGemma's dense layers, so its vectors may differ from the original's")
        return super().head(ops, x)

    def attend(self, ops: Ops, x: Rows, index: int) -> Rows:
        if self.causal:
            raise self.metadata.unsupported("attention.causal", "this architecture sees both ways")
        w, heads, window = self.tensors.layer(index), self.heads(index), self.windows[index]
        q, k, v = ops.linear(x, *heads.qkv(w))
        q, k = self.norm(ops, q, w, "attn_q_norm", heads.size), self.norm(ops, k, w, "attn_k_norm", heads.size)
        cache, reach = heads.cache(ops, window and window // 2 + 1), window // 2 if window else WHOLE_SPAN
        return ops.attention(q, k, v, cache, rope=self.rope(index), lookahead=reach)


ADAPTER = GemmaEmbedding
