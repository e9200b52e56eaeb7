"""BERT, and RoBERTa, XLM-RoBERTa and DistilBERT, which are stored as it is: a LayerNorm after each residual sum."""

from tokend.kernels.graph import Activation, Rope, Rows
from tokend.kernels.ops import Ops
from tokend.models.encoders.adapter import TYPE_AXIS, EncoderAdapter
from tokend.models.families.blocks.tensors import Tensors


class Bert(EncoderAdapter):
    activation = Activation.GELU_ERF
    eps_key = "attention.layer_norm_epsilon"
    rope: Rope | None = None

    def embed(self, ops: Ops) -> Rows:
        x = super().embed(ops)
        if "token_types" in self.tensors:
            types = self.tensors.weight("token_types", columns=self.width)
            self.token_types = types.rows
            x = ops.add(x, ops.embed(types, by_position=True, axis=TYPE_AXIS))
        if self.rope is None:
            x = ops.add(x, ops.embed(self.tensors.weight("position_embd", self.context, self.width), by_position=True))
        return self.norm(ops, x, self.tensors, "token_embd_norm")

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        q, k, v = ops.linear(x, *heads.qkv(w))
        mixed = ops.attention(q, k, v, heads.cache(ops), rope=self.rope, lookahead=self.lookahead)
        x = self.norm(ops, ops.linear_add(mixed, w.linear("attn_output"), residual=x), w, "attn_output_norm")
        return self.norm(ops, self.feed_forward(ops, x, w, self.inner_width(index)), w, "layer_output_norm")

    def feed_forward(self, ops: Ops, x: Rows, w: Tensors, inner: int) -> Rows:
        (up,) = ops.linear(x, w.linear("ffn_up", inner))
        return ops.linear_add(ops.activate(up, self.activation), w.linear("ffn_down"), residual=x)

    def head(self, ops: Ops, x: Rows) -> Rows:
        return x

    def norm(self, ops: Ops, x: Rows, w: Tensors, name: str, size: int | None = None) -> Rows:
        return ops.layer_norm(x, w.floats(name, x.width), w.floats(f"{name}.bias", x.width), self.eps)


ADAPTER = Bert
