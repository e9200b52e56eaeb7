"""Qwen3-VL's text model: Qwen3, with more of an image's features added after each of its first layers."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import with_image_axes
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.qwen3 import Qwen3


class Qwen3Vl(Qwen3):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.rope = with_image_axes(self.rope, metadata)
        self._deepstack_layers = metadata.count("n_deepstack_layers", 0, least=0)

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        x = super().layer(ops, x, index)
        if index < self._deepstack_layers:
            return ops.add(x, ops.given(self.width, start=(index + 1) * self.width))
        return x


ADAPTER = Qwen3Vl
