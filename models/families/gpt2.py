"""GPT-2: LayerNorm, learned positions, and a feed-forward network with no gate."""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.tensors import Tensors


class Gpt2(Adapter):
    activation = Activation.GELU
    eps_key = "attention.layer_norm_epsilon"

    def embed(self, ops: Ops) -> Rows:
        positions = self.tensors.weight("position_embd", self.context, self.width)
        return ops.add(super().embed(ops), ops.embed(positions, by_position=True))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        w.require("attn_qkv.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias")
        q, k, v = ops.linear(self.norm(ops, x, w, "attn_norm"), *heads.qkv(w))
        x = ops.linear_add(ops.attention(q, k, v, heads.cache(ops)), w.linear("attn_output"), residual=x)

        (inner,) = ops.linear(self.norm(ops, x, w, "ffn_norm"), w.linear("ffn_up", self.inner_width(index)))
        return ops.linear_add(ops.activate(inner, self.activation), w.linear("ffn_down"), residual=x)

    def norm(self, ops: Ops, x: Rows, w: Tensors, name: str, size: int | None = None) -> Rows:
        return ops.layer_norm(x, w.floats(name, x.width), w.floats(f"{name}.bias", x.width), self.eps)


ADAPTER = Gpt2
