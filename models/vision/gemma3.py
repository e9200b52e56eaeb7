"""Gemma 3: SigLIP on the whole picture, squeezed into a square."""

from functools import partial

from PIL.Image import Image, Resampling

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.graph import Linear, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.adapter import FixedSizeAdapter, as_weight
from tokend.models.vision.layout import Layout, Tile


class Gemma3(FixedSizeAdapter):
    marker = "<start_of_image>"
    default_merge = 4
    two_way = True

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self._ends = self.token(self.marker), self.token("<end_of_image>")
        self.placeholder = vocabulary.ids.get("<image_soft_token>", self.placeholder)  # some files leave it out

    def layout(self, width: int, height: int) -> Layout:
        start, end = self._ends
        return ["\n\n", start, Tile(self.tile_rows), end, "\n\n"]

    def inputs(self, image: Image) -> list[EncoderInput]:
        patches = self.patches(image.resize((self.side, self.side), Resampling.BILINEAR))
        return [EncoderInput(embeddings=patches, pool=partial(self.averaged, across=self.across))]

    def project(self, ops: Ops) -> Rows:
        gain = self.tensors.floats("mm.soft_emb_norm.weight", self.width)
        stored = self.tensors.weight("mm.input_projection.weight", self.width)  # as [inputs, outputs]
        projection = Linear(as_weight(stored.name, stored.floats().T))
        return ops.linear(ops.rms_norm(ops.given(self.width), gain, self.eps), projection)[0]


ADAPTER = Gemma3
