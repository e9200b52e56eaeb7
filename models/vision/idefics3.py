"""SmolVLM and Idefics3: SigLIP on each tile of a grid, and once more on the whole picture."""

import math

from PIL.Image import Image, Resampling

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.weights import Floats
from tokend.models.cancellation import check_cancelled
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.adapter import FixedSizeAdapter
from tokend.models.vision.layout import Layout, Tile

_USUAL_TILES = 4  # along the longer side, in every published model. The first files do not say so
_MAX_TILES = 16
_MAX_SIDE = 4096  # transformers' own limit


class Idefics3(FixedSizeAdapter):
    marker = "<image>"
    default_merge = 2

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self._longest = metadata.count("preproc_image_size", _USUAL_TILES * self.side, most=_MAX_TILES * self.side)
        self._fence = self.token("<fake_token_around_image>")

    def layout(self, width: int, height: int) -> Layout:
        across, down = self._grid(*self._scaled(width, height))
        layout: Layout = []
        for row in range(1, down + 1) if across * down > 1 else ():
            for column in range(1, across + 1):
                layout += self._labelled(f"<row_{row}_col_{column}>")
            layout.append("\n" if row < down else "\n\n")
        return [*layout, *self._labelled("<global-img>"), self._fence]

    def inputs(self, image: Image) -> list[EncoderInput]:
        side, size = self.side, self._scaled(*image.size)
        across, down = self._grid(*size)
        image = image.resize(size, Resampling.LANCZOS).resize((across * side, down * side), Resampling.LANCZOS)
        corners = [(x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners] if len(corners) > 1 else []
        return [self._input(tile) for tile in (*tiles, image.resize((side, side), Resampling.LANCZOS))]

    def project(self, ops: Ops) -> Rows:
        shuffled = ops.given(self.width * self.merge * self.merge)
        return ops.linear(shuffled, self.tensors.under("mm.model.").linear("fc"))[0]

    def _labelled(self, label: str) -> Layout:
        """Some models have a token for each label, and others spell them out."""
        return [self._fence, self.vocabulary.ids.get(label, label), Tile(self.tile_rows)]

    def _input(self, tile: Image) -> EncoderInput:
        check_cancelled()
        return EncoderInput(embeddings=self.patches(tile), pool=self._pixel_shuffle)

    def _pixel_shuffle(self, rows: Floats) -> Floats:
        return self.squares(rows, self.across).reshape(self.tile_rows, -1)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Every picture, however small, is first scaled to one length, with an even number of pixels the other way."""
        width, height = (max(1, size) for size in _with_longer_side(width, height, self._longest, even=True))
        if max(width, height) > _MAX_SIDE:
            width, height = _with_longer_side(width, height, _MAX_SIDE)
        return max(1, width), max(1, height)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Tiles across and down. The picture is stretched to fill them."""
        width, height = _with_longer_side(width, height, math.ceil(max(width, height) / self.side) * self.side)
        return max(1, math.ceil(width / self.side)), max(1, math.ceil(height / self.side))


def _with_longer_side(width: int, height: int, length: int, even: bool = False) -> tuple[int, int]:
    """By way of the ratio as a float, because transformers' rounding decides the number of tiles."""
    ratio = width / height
    shorter = int(length / ratio if width >= height else length * ratio)
    shorter += even and shorter % 2
    return (length, shorter) if width >= height else (shorter, length)


ADAPTER = Idefics3
