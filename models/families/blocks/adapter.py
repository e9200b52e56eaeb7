"""What every adapter starts from: the usual embedding and head, and the pieces that layers share."""

from abc import ABC, abstractmethod
from typing import ClassVar

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.graph import Activation, Linear, Routing, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.attention import Heads, read_head_size, read_heads
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors


class Adapter(ABC):
    """A family's maths, as calls to `Ops`. `embed`, each `layer` in order and `head` are called once, at load."""

    activation: ClassVar[Activation] = Activation.SILU
    eps_key: str = "attention.layer_norm_rms_epsilon"

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self.context = metadata.count("context_length")
        self.width = metadata.count("embedding_length")
        self.head_size = self.read_head_size()
        self.eps = metadata.number(self.eps_key)

    def read_head_size(self) -> int:
        return read_head_size(self.metadata)

    def embed(self, ops: Ops) -> Rows:
        x = ops.embed(self.tensors.weight("token_embd"))
        if x.width != self.width:
            raise self.metadata.invalid("embedding_length", f"the width of token_embd.weight, {x.width},")
        return x

    @abstractmethod
    def layer(self, ops: Ops, x: Rows, index: int) -> Rows: ...

    def prediction_layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        """In a family whose files may have a prediction head: its layer, from the block after the model's last."""
        raise Unsupported("tokend knows no prediction head of this family")

    def head(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(self.norm(ops, x, self.tensors, "output_norm"), self.output())[0]

    def divided_head(self, ops: Ops, x: Rows, divisor: float) -> Rows:
        """The usual logits over `divisor`. Dividing the norm's weight instead saves a pass over the vocabulary."""
        normed = ops.rms_norm(x, self.tensors.floats("output_norm", self.width) / divisor, self.eps)
        output = self.output()
        return ops.linear(normed, Linear(output.weight, None if output.bias is None else output.bias / divisor))[0]

    def capped_head(self, ops: Ops, x: Rows, divisor: float = 1.0) -> Rows:
        """cap * tanh(logits / divisor / cap), if the file has a cap."""
        if cap := self.metadata.number("final_logit_softcapping", 0.0):
            return ops.scale(ops.activate(self.divided_head(ops, x, divisor * cap), Activation.TANH), cap)
        return self.divided_head(ops, x, divisor)

    def output(self) -> Linear:
        """The embedding table serves a file that has no output matrix."""
        name = "output" if "output" in self.tensors else "token_embd"
        weight = self.tensors.weight(name)
        return Linear(
            weight, self.tensors.floats("output.bias", weight.rows) if "output.bias" in self.tensors else None
        )

    def heads(self, index: int) -> Heads:
        return read_heads(self.metadata, index, self.head_size)

    def norm(self, ops: Ops, x: Rows, w: Tensors, name: str, size: int | None = None) -> Rows:
        """With `size`, head by head."""
        return ops.rms_norm(x, w.floats(name, size or x.width), self.eps, size=size)

    def inner_width(self, index: int) -> int:
        return self.metadata.count("feed_forward_length", layer=index)

    def gated(self, ops: Ops, x: Rows, w: Tensors, inner: int, suffix: str = "") -> Rows:
        """The first half of a gated feed-forward network."""
        gate, up = w.linear(f"ffn_gate{suffix}", inner), w.linear(f"ffn_up{suffix}", inner)
        return ops.gated(x, gate, up, self.activation)

    def dense(self, ops: Ops, x: Rows, w: Tensors, inner: int, suffix: str = "", *, residual: Rows) -> Rows:
        """A whole gated feed-forward network, added to `residual`."""
        return ops.linear_add(self.gated(ops, x, w, inner, suffix), w.linear(f"ffn_down{suffix}"), residual=residual)

    def router(self, w: Tensors) -> Linear:
        return w.linear("ffn_gate_inp", self.metadata.count("expert_count"))

    def experts(self, ops: Ops, x: Rows, scores: Rows, index: int, routing: Routing | None = None) -> Rows:
        w = self.tensors.layer(index)
        down = w.linear("ffn_down_exps", self.width)
        inner = self.metadata.count("expert_feed_forward_length", down.weight.columns, layer=index)
        gate, up = w.linears("ffn_gate_up_exps", {"ffn_gate_exps": inner, "ffn_up_exps": inner})
        used = self.metadata.count("expert_used_count", layer=index, most=scores.width)
        scaled = "ffn_down_exps.scale" in w and down.weight.scale is None  # an NVFP4 weight has taken its own
        scales = w.floats("ffn_down_exps.scale", scores.width) if scaled else None
        if scales is not None and down.bias is not None:
            raise BadModel(f"{down.weight.name} has both a scale and a bias")
        return ops.experts(x, scores, used, gate, up, down, self.activation, scales=scales, routing=routing)
