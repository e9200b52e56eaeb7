"""Qwen3-Embedding and Qwen3-Reranker: the language model, read at its last token."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.encoders.adapter import EncoderAdapter
from tokend.models.families.qwen3 import Qwen3


class PooledQwen3(EncoderAdapter, Qwen3):
    usually_causal = True

    def attention(self, ops: Ops, q: Rows, k: Rows, v: Rows, cache: KVCache, index: int) -> Rows:
        return ops.attention(q, k, v, cache, rope=self.rope, lookahead=self.lookahead)


ADAPTER = PooledQwen3
