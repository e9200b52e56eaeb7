"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Qwen2's maths, with the gate in `ffn_up`. `read_rope` sees to LongRoPE."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.qwen2 import Qwen2

# The first files of Phi-3-mini-4k and Phi-3-medium-4k do not state their window. By (layers, context length):
_UNSTATED_WINDOWS = {(32, 4096): 2047, (40, 4096): 2047}


class Phi3(Qwen2):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        if "attention.sliding_window" not in metadata:
            self.windows = [_UNSTATED_WINDOWS.get((metadata.layers, self.context))] * metadata.layers
        # The long models say that they have no window by stating one that their whole context fits in.
        self.windows = [window if window and window < self.context else None for window in self.windows]

    def gated(self, ops: Ops, x: Rows, w: Tensors, inner: int, suffix: str = "") -> Rows:
        gate, up = w.split("ffn_up", inner, inner)
        return ops.gated(x, gate, up, self.activation)


ADAPTER = Phi3
