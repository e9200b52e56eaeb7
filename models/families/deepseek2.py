"""DeepSeek-V2 and V3, GLM-4.7-Flash, Kimi K2 and their kin: latent attention, and routed and shared experts.

The cache holds one vector per token: a key for the rope to turn, then the latent. Each head's query is taken into the
latent space, and its result out of it, so no head's own keys and values are ever made.
"""

import math

from msgspec.structs import replace

from tokend.kernels.graph import Routing, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.attention import scale_queries
from tokend.models.families.blocks.latent import read_latent_heads
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import yarn_mscale
from tokend.models.families.blocks.routing import read_routing
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.llama import Llama

_LATENT_NORM_EPS = 1e-6  # in transformers, whatever the other norms have


class DeepSeek2(Llama):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        self.latent = read_latent_heads(metadata)
        super().__init__(metadata, tensors)
        self.scale = 1 / math.sqrt(self.head_size)
        # The key is a tenth of `mscale_all_dim`, by which YaRN sharpens whole heads in place of their turned parts.
        if mscale := 10 * metadata.number("rope.scaling.yarn_log_multiplier", 0.0):
            self.rope = replace(self.rope, magnitude=self.rope.magnitude / yarn_mscale(metadata))
            sharpening = yarn_mscale(metadata, mscale)
            self.scale *= sharpening * sharpening

    def read_head_size(self) -> int:
        return self.latent.nope + self.latent.rope

    def prediction_layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        return self.layer(ops, x, index)

    def mix(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w, heads, q_width = self.tensors.layer(index), self.latent, self.latent.count * self.head_size
        q_rank = 0 if "attn_q" in w else self.metadata.count("attention.q_lora_rank", 0, least=0)
        first = w.linear("attn_q_a", q_rank) if q_rank else w.linear("attn_q", q_width)
        q, latent, k_rope = ops.linear(x, first, *w.split("attn_kv_a_mqa", heads.rank, heads.rope))
        if q_rank:
            q = ops.rms_norm(q, w.floats("attn_q_a_norm", q_rank), _LATENT_NORM_EPS)
            (q,) = ops.linear(q, w.linear("attn_q_b", q_width))
        k = ops.concat(k_rope, ops.rms_norm(latent, w.floats("attn_kv_a_norm", heads.rank), _LATENT_NORM_EPS))

        to_latent, to_value = heads.expansions(w)
        q = scale_queries(ops, q, self.metadata)
        q_latent = ops.linear_heads(ops.columns(q, 0, heads.nope, groups=heads.count), to_latent)
        q = ops.concat(ops.columns(q, heads.nope, heads.rope, groups=heads.count), q_latent, groups=heads.count)
        cache = ops.kv_cache(1, k.width, self.windows[index], value_size=heads.rank, latent=True)
        mixed = ops.linear_heads(ops.attention(q, k, None, cache, rope=self.rope, scale=self.scale), to_value)
        return ops.linear_add(mixed, w.linear("attn_output"), residual=residual)

    def routing(self, w: Tensors) -> Routing:
        return read_routing(self.metadata, w)

    def shared_width(self, index: int) -> int:
        count = self.metadata.count
        return count("expert_shared_count", least=0) * count("expert_feed_forward_length", layer=index)


ADAPTER = DeepSeek2
