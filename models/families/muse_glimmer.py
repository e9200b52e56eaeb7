"""Muse Glimmer's text model: norms on both sides of each block, gated attention, and rope in window layers alone.

The converter has already added 1 to the layers' norms, and put the queries' scale into `attn_q_norm`.
"""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import read_windows
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope
from tokend.models.families.blocks.tensors import Tensors

_POST_NORM_EPS = 1e-8  # no key holds it


class MuseGlimmer(Adapter):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        metadata.count("attention.sliding_window")  # required in this family
        self.windows = read_windows(metadata, period=4)
        base = metadata.number("rope.freq_base_swa", above=1) if "rope.freq_base_swa" in metadata else None
        self.rope = read_rope(metadata, tensors, self.head_size, interleaved=True, base=base)

    def embed(self, ops: Ops) -> Rows:
        return ops.rms_norm(super().embed(ops), None, self.eps)

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads, window = self.tensors.layer(index), self.heads(index), self.windows[index]
        normed = self.norm(ops, x, w, "attn_norm")
        q, k, v, gate = ops.linear(normed, *heads.qkv(w), w.linear("attn_gate", heads.query * heads.size))
        q, k = self.norm(ops, q, w, "attn_q_norm", heads.size), self.norm(ops, k, w, "attn_k_norm", heads.size)
        mixed = ops.attention(q, k, v, heads.cache(ops, window), rope=self.rope if window else None)
        mixed = ops.multiply(mixed, ops.activate(gate, Activation.SIGMOID))
        x = ops.add(x, self._project_and_norm(ops, mixed, w, "attn_output", "post_attention_norm"))

        inner = self.gated(ops, self.norm(ops, x, w, "ffn_norm"), w, self.inner_width(index))
        return ops.add(x, self._project_and_norm(ops, inner, w, "ffn_down", "post_ffw_norm"))

    def head(self, ops: Ops, x: Rows) -> Rows:
        return self.capped_head(ops, x, 1 / self.metadata.number("logit_scale", above=0))

    def _project_and_norm(self, ops: Ops, x: Rows, w: Tensors, matrix: str, norm: str) -> Rows:
        (projected,) = ops.linear(x, w.linear(matrix, self.width))
        return ops.rms_norm(projected, w.floats(norm, self.width), _POST_NORM_EPS)


ADAPTER = MuseGlimmer
