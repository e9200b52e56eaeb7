"""Qwen3.5's text model: gated DeltaNet layers, with gated attention every few layers.

The converter has already added 1 to the norms' weights, and put the value heads in the order that `DeltaNet` takes.
"""

from typing import ClassVar

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import Recurrent
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope, with_image_axes
from tokend.models.families.blocks.tensors import Tensors

_UNIT_LENGTH_EPS = 1e-6  # fixed by the architecture


class Qwen35(Adapter):
    grouped_value_heads: ClassVar[bool] = False  # whether those of one key head lie together

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.rope = with_image_axes(read_rope(metadata, tensors, self.head_size), metadata)
        self._interval = metadata.count("full_attention_interval", 4)

    def embed(self, ops: Ops) -> Rows:
        return ops.given(self.width, otherwise=super().embed(ops))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.tensors.layer(index)
        normed = self.norm(ops, x, w, "attn_norm")
        if self.metadata.flag("attention.recurrent_layers", (index + 1) % self._interval != 0, layer=index):
            x = ops.linear_add(self._delta_net(ops, normed, w), w.linear("ssm_out"), residual=x)
        else:
            x = ops.linear_add(self._attention(ops, normed, index), w.linear("attn_output"), residual=x)
        return self.feed_forward(ops, self.norm(ops, x, w, "post_attention_norm"), index, residual=x)

    def prediction_layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        """It has attention, wherever the interval falls."""
        w = self.tensors.layer(index)
        mixed = self._attention(ops, self.norm(ops, x, w, "attn_norm"), index)
        x = ops.linear_add(mixed, w.linear("attn_output"), residual=x)
        return self.feed_forward(ops, self.norm(ops, x, w, "post_attention_norm"), index, residual=x)

    def feed_forward(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        return self.dense(ops, x, self.tensors.layer(index), self.inner_width(index), residual=residual)

    def delta_net_inputs(self, ops: Ops, x: Rows, w: Tensors, block: Recurrent) -> list[Rows]:
        """q, k and v together; the output's gate; beta; and alpha."""
        heads = block.value_heads
        return ops.linear(
            x,
            *w.linears("attn_qkv_gate", {"attn_qkv": block.channels, "attn_gate": heads * block.value_size}),
            *w.linears("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        )

    def _attention(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads, size = self.tensors.layer(index), self.heads(index), self.head_size
        q_and_gate, k, v = ops.linear(x, *heads.qkv(w, query_parts=2))
        q, gate = (ops.columns(q_and_gate, start, size, groups=heads.query) for start in (0, size))
        q, k = self.norm(ops, q, w, "attn_q_norm", size), self.norm(ops, k, w, "attn_k_norm", size)
        mixed = ops.attention(q, k, v, heads.cache(ops), rope=self.rope)
        return ops.multiply(mixed, ops.activate(gate, Activation.SIGMOID))

    def _delta_net(self, ops: Ops, x: Rows, w: Tensors) -> Rows:
        count = self.metadata.count
        heads, inner = count("ssm.time_step_rank"), count("ssm.inner_size")
        if inner % heads:
            raise self.metadata.invalid("ssm.inner_size", f"a multiple of ssm.time_step_rank, {heads},")
        block = ops.recurrent(
            count("ssm.group_count"), heads, count("ssm.state_size"), inner // heads, count("ssm.conv_kernel")
        )
        qkv, gate, beta, alpha = self.delta_net_inputs(ops, x, w, block)
        mixed = ops.delta_net(
            qkv,
            alpha,
            beta,
            block,
            convolution=w.floats("ssm_conv1d", block.channels, block.taps),
            decay=w.bare("ssm_a", heads),
            alpha_bias=w.floats("ssm_dt.bias", heads),
            eps=_UNIT_LENGTH_EPS,
            grouped=self.grouped_value_heads,
        )
        return ops.multiply(self.norm(ops, mixed, w, "ssm_norm", block.value_size), ops.activate(gate, Activation.SILU))


ADAPTER = Qwen35
