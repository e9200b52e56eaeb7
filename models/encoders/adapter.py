"""What an encoder's adapter adds to a family's: caches that keep nothing, and rows that may see ahead."""

from typing import ClassVar

from msgspec.structs import astuple

from tokend.kernels.graph import WHOLE_SPAN, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.attention import Heads

TYPE_AXIS = 1  # of a row's position, which holds its token type: 0 in a query, and 1 in the document paired with it


class _ScratchHeads(Heads, frozen=True):
    def cache(self, ops: Ops, window: int | None = None) -> KVCache:
        return ops.scratch_cache(self.kv, self.size, window)


class EncoderAdapter(Adapter):
    """Its `head` gives the rows that are pooled, where a language model's gives logits."""

    usually_causal: ClassVar[bool] = False
    token_types = 1

    @property
    def causal(self) -> bool:
        return self.metadata.flag("attention.causal", self.usually_causal)

    @property
    def lookahead(self) -> int:
        return 0 if self.causal else WHOLE_SPAN

    def heads(self, index: int) -> Heads:
        return _ScratchHeads(*astuple(super().heads(index)))

    def head(self, ops: Ops, x: Rows) -> Rows:
        self.tensors.skip("output")  # some files keep the head of the language model that they were trained from
        return self.norm(ops, x, self.tensors, "output_norm")
