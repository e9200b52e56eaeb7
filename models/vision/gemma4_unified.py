"""Gemma 4's unified models, such as the 12B. No transformer comes before the language model: one matrix takes each
square of pixels to a token's row.
"""

from PIL.Image import Image

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.gemma4 import Gemma4Pictures

_EPS = 1e-5  # of its layer norms; the file's is for the projection's norm


class Gemma4Unified(Gemma4Pictures):
    has_blocks = False

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self.patch, self.merge = self.patch * self.merge, 1

    def inputs(self, image: Image) -> list[EncoderInput]:
        patches, positions, _ = self.placed_patches(image)
        by_colour = (
            patches.reshape(len(patches), -1, 3).swapaxes(1, 2).reshape(patches.shape)
        )  # as the file's matrix is
        return [EncoderInput(embeddings=by_colour, positions=positions)]

    def embed(self, ops: Ops) -> Rows:
        return self._patch_norm(ops, ops.given(3 * self.patch * self.patch), 1)

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        (x,) = ops.linear(x, self.tensors.under("v.").linear("patch_embd", self.width))
        return ops.add(self._patch_norm(ops, x, 2), self.embed_positions(ops))

    def finish(self, ops: Ops, x: Rows) -> Rows:
        return self._patch_norm(ops, x, 3)

    def _patch_norm(self, ops: Ops, x: Rows, number: int) -> Rows:
        gain, bias = (self.tensors.floats(f"v.patch_norm.{number}.{part}", x.width) for part in ("weight", "bias"))
        return ops.layer_norm(x, gain, bias, _EPS)


ADAPTER = Gemma4Unified
