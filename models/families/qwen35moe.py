"""Qwen3.5 with routed experts, and one shared expert behind a gate of its own."""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.qwen35 import Qwen35


class Qwen35Moe(Qwen35):
    def feed_forward(self, ops: Ops, x: Rows, index: int, *, residual: Rows) -> Rows:
        w = self.tensors.layer(index)
        scores, gate = ops.linear(x, self.router(w), w.linear("ffn_gate_inp_shexp", 1))
        down = w.linear("ffn_down_shexp", self.width)
        inner = self.metadata.count("expert_shared_feed_forward_length", down.weight.columns)
        (shared,) = ops.linear(self.gated(ops, x, w, inner, "_shexp"), down)
        shared = ops.multiply(shared, ops.activate(gate, Activation.SIGMOID))
        return ops.add(residual, ops.add(self.experts(ops, x, scores, index), shared))


ADAPTER = Qwen35Moe
