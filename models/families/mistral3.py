"""Ministral 3, Devstral 2 and Mistral Medium 3.5: Llama with queries that grow with the position."""

from msgspec.structs import replace

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.attention import scale_queries
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import yarn_mscale
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.llama import Llama


class Mistral3(Llama):
    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        # The key is `mscale_all_dim`: 1 cancels YaRN's magnitude, and 0 leaves it.
        mscale = metadata.number("rope.scaling.yarn_log_multiplier", 0.0)
        self.rope = replace(self.rope, magnitude=self.rope.magnitude / yarn_mscale(metadata, mscale))

    def before_rope(self, ops: Ops, q: Rows, k: Rows, w: Tensors) -> tuple[Rows, Rows]:
        return scale_queries(ops, q, self.metadata), k


ADAPTER = Mistral3
