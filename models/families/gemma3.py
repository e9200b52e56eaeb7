"""Gemma 3's text model: norms on both sides of each block, windows with a rope of their own, and capped logits.

The converter has already added 1 to every norm's weight. An image's rows see each other in every layer.
"""

import math
from typing import ClassVar

from tokend.kernels.graph import WHOLE_SPAN, Activation, Rope, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import Heads, read_head_size, read_heads, read_windows
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope, read_window_rope
from tokend.models.families.blocks.tensors import Tensors

# The 27B model scales its queries by the width per head. No key says so: like llama.cpp, tell it by its depth.
_LAYERS_OF_27B = 62


class Gemma3(Adapter):
    activation = Activation.GELU
    window_period: ClassVar[int | None] = 6

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.windows = read_windows(metadata, self.window_period)
        own_size = "attention.key_length_swa" in metadata
        self.window_head_size = read_head_size(metadata, "_swa") if own_size else self.head_size
        self._ropes = read_rope(metadata, tensors, self.head_size), read_window_rope(metadata, self.window_head_size)

    def embed(self, ops: Ops) -> Rows:
        return ops.given(self.width, otherwise=ops.scale(super().embed(ops), math.sqrt(self.width)))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.tensors.layer(index)
        mixed = self.attend(ops, self.norm(ops, x, w, "attn_norm"), index)
        (attended,) = ops.linear(mixed, w.linear("attn_output", self.width))
        x = ops.add(x, self.norm(ops, attended, w, "post_attention_norm"))
        return ops.add(x, self.norm(ops, self.feed_forward(ops, x, index), w, "post_ffw_norm"))

    def attend(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        q, k, v = ops.linear(x, *heads.qkv(w))
        q, k = self.norm(ops, q, w, "attn_q_norm", heads.size), self.norm(ops, k, w, "attn_k_norm", heads.size)
        scale = 1 / math.sqrt(self.width / heads.query if self.metadata.layers == _LAYERS_OF_27B else heads.size)
        cache = heads.cache(ops, self.windows[index])
        return ops.attention(q, k, v, cache, rope=self.rope(index), scale=scale, lookahead=WHOLE_SPAN)

    def feed_forward(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.tensors.layer(index)
        inner = self.gated(ops, self.norm(ops, x, w, "ffn_norm"), w, self.inner_width(index))
        return ops.linear(inner, w.linear("ffn_down", self.width))[0]

    def head(self, ops: Ops, x: Rows) -> Rows:
        return self.capped_head(ops, x)

    def heads(self, index: int) -> Heads:
        return read_heads(self.metadata, index, self.window_head_size if self.windows[index] else self.head_size)

    def rope(self, index: int) -> Rope:
        return self._ropes[self.windows[index] is not None]


ADAPTER = Gemma3
