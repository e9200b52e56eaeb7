"""Nomic's BERT: a rope in place of learned positions, and a gated feed-forward network."""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.encoders.bert import Bert
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import read_rope
from tokend.models.families.blocks.tensors import Tensors


class NomicBert(Bert):
    activation = Activation.SILU

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.rope = read_rope(metadata, tensors, self.head_size)

    def feed_forward(self, ops: Ops, x: Rows, w: Tensors, inner: int) -> Rows:
        return self.dense(ops, x, w, inner, residual=x)


ADAPTER = NomicBert
