"""Nemotron 3: Nemotron-H with ungated experts, routed and shared. In Super, the routed ones have a narrower input."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.routing import read_routing
from tokend.models.families.nemotron_h import NemotronH


class NemotronHMoe(NemotronH):
    def prediction_layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        """The head's block holds two layers: one of attention, and one of experts."""
        w = self.tensors.layer(index)
        x = self.attend(ops, self.norm(ops, x, w, "attn_norm"), index, residual=x)
        return self.feed_forward(ops, self.norm(ops, x, w, "post_attention_norm"), index, residual=x)

    def feed_forward(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w, count = self.tensors.layer(index), self.metadata.count
        w.require("exp_probs_b.bias")
        scores, shared = ops.linear(
            x, self.router(w), w.linear("ffn_up_shexp", count("expert_shared_feed_forward_length"))
        )
        if latent := count("moe_latent_size", 0, least=0):
            (x,) = ops.linear(x, w.linear("ffn_latent_down", latent))
        residual = ops.linear_add(ops.activate(shared, self.activation), w.linear("ffn_down_shexp"), residual=residual)

        up = w.linear("ffn_up_exps", count("expert_feed_forward_length", layer=index))
        down, used = w.linear("ffn_down_exps", x.width), count("expert_used_count", layer=index, most=scores.width)
        routed = ops.experts(x, scores, used, None, up, down, self.activation, routing=read_routing(self.metadata, w))
        return (
            ops.linear_add(routed, w.linear("ffn_latent_up"), residual=residual)
            if latent
            else ops.add(residual, routed)
        )


ADAPTER = NemotronHMoe
