"""gpt-oss: attention sinks, a window on every other layer, and clamped experts with biases."""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import read_windows
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope
from tokend.models.families.blocks.tensors import Tensors

_BIASES = ("attn_output.bias", "ffn_gate_inp.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias")


class GptOss(Adapter):
    activation = Activation.CLAMPED_SWIGLU

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        tensors.require("output")
        metadata.count("attention.sliding_window")  # required too
        self.windows = read_windows(metadata, period=2)
        self.rope = self.window_rope = read_rope(metadata, tensors, self.head_size)
        if "rope.freq_base_swa" in metadata:
            base = metadata.number("rope.freq_base_swa", above=1)
            self.window_rope = read_rope(metadata, tensors, self.head_size, base=base)

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads, window = self.tensors.layer(index), self.heads(index), self.windows[index]
        w.require(*_BIASES)
        q, k, v = ops.linear(self.norm(ops, x, w, "attn_norm"), *heads.qkv(w))
        rope, sinks = self.window_rope if window else self.rope, w.floats("attn_sinks", heads.query)
        mixed = ops.attention(q, k, v, heads.cache(ops, window), rope=rope, sinks=sinks)
        x = ops.linear_add(mixed, w.linear("attn_output"), residual=x)

        normed = self.norm(ops, x, w, "post_attention_norm")
        (scores,) = ops.linear(normed, self.router(w))
        return ops.add(x, self.experts(ops, normed, scores, index))


ADAPTER = GptOss
