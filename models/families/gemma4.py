"""Gemma 4's text model: Gemma 3 with shared keys and values, an embedding per layer, and experts."""

import math

from tokend.kernels.graph import WHOLE_SPAN, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.gemma3 import Gemma3


class Gemma4(Gemma3):
    window_period = None  # the file must say
    _layer_inputs: Rows

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        metadata.count("attention.sliding_window")  # required in this family
        if None in self.windows:
            tensors.require("rope_freqs")
        shared = metadata.count("attention.shared_kv_layers", 0, least=0, most=metadata.layers - 1)
        self._first_sharing = metadata.layers - shared
        self._latest_caches: dict[int | None, KVCache] = {}  # by window
        self._input_size = metadata.count("embedding_length_per_layer_input", 0, least=0)
        self._routed = metadata.count("expert_count", 0, least=0) > 0

    def embed(self, ops: Ops) -> Rows:
        x, size, w = super().embed(ops), self._input_size, self.tensors
        if size:
            # (norm(project(x) / sqrt(width)) + row * sqrt(size)) / sqrt(2), with the constants moved into the norm.
            (projected,) = ops.linear(x, w.linear("per_layer_model_proj", self.metadata.layers * size))
            table = w.weight("per_layer_token_embd", columns=projected.width)
            gain = w.floats("per_layer_proj_norm", size) * math.sqrt(0.5)
            looked_up = ops.scale(ops.embed(table), math.sqrt(size / 2))
            self._layer_inputs = ops.add(ops.rms_norm(projected, gain, self.eps * self.width, size=size), looked_up)
        return x

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        x, size, w = super().layer(ops, x, index), self._input_size, self.tensors.layer(index)
        if size:
            gate = ops.activate(ops.linear(x, w.linear("inp_gate", size))[0], self.activation)
            gated = ops.multiply(gate, ops.columns(self._layer_inputs, index * size, size))
            x = ops.add(x, self.norm(ops, ops.linear(gated, w.linear("proj", self.width))[0], w, "post_norm"))
        return ops.scale(x, w.floats("layer_output_scale", 1).item()) if "layer_output_scale" in w else x

    def attend(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads, window = self.tensors.layer(index), self.heads(index), self.windows[index]
        k = v = None
        if index < self._first_sharing:
            if "attn_v" in w or "attn_qkv" in w:
                q, k, v = ops.linear(x, *heads.qkv(w))
            else:
                q, k = ops.linear(x, heads.queries(w), w.linear("attn_k", heads.kv * heads.size))
                v = k
            k, v = self.norm(ops, k, w, "attn_k_norm", heads.size), ops.rms_norm(v, None, self.eps, size=heads.size)
            self._latest_caches[window] = heads.cache(ops, window)
        elif window in self._latest_caches:
            (q,) = ops.linear(x, heads.queries(w))
            w.skip("attn_k", "attn_v", "attn_k_norm")  # some checkpoints keep these, though they were never trained
        else:
            raise self.metadata.invalid("attention.shared_kv_layers", "a count that leaves a layer of each kind")
        q = self.norm(ops, q, w, "attn_q_norm", heads.size)
        lookahead = WHOLE_SPAN if window else 0  # an image's rows see each other in window layers alone
        return ops.attention(
            q, k, v, self._latest_caches[window], rope=self.rope(index), scale=1.0, lookahead=lookahead
        )

    def feed_forward(self, ops: Ops, x: Rows, index: int) -> Rows:
        dense, w = super().feed_forward(ops, x, index), self.tensors.layer(index)
        # A dense model's configuration may count experts all the same.
        if not (self._routed and ("ffn_gate_inp" in w or "ffn_down_exps" in w)):
            return dense
        router_gain = w.floats("ffn_gate_inp.scale", self.width) / math.sqrt(self.width)
        (scores,) = ops.linear(ops.rms_norm(x, router_gain, self.eps), self.router(w))
        routed = self.experts(ops, self.norm(ops, x, w, "pre_ffw_norm_2"), scores, index)
        return ops.add(self.norm(ops, dense, w, "post_ffw_norm_1"), self.norm(ops, routed, w, "post_ffw_norm_2"))


ADAPTER = Gemma4
