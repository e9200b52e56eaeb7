"""SmolLM3: Llama with no rope in every fourth layer."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.llama import Llama


class SmolLm3(Llama):
    def attention(self, ops: Ops, q: Rows, k: Rows, v: Rows, cache: KVCache, index: int) -> Rows:
        has_rope = self.metadata.flag("attention.rope_pattern", (index + 1) % 4 != 0, layer=index)
        return ops.attention(q, k, v, cache, rope=self.rope if has_rope else None)


ADAPTER = SmolLm3
