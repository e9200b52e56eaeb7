"""Qwen3-VL and Qwen3.5: a picture at about its own size, with a token for each square of 32 pixels.

Qwen3-VL also projects some middle layers' rows ("deepstack"). Those follow a token's embedding in the same row, and
the language model adds one after each of its first layers.
"""

import math
from functools import partial, reduce

import numpy as np
from PIL.Image import Image, Resampling

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import BadModel, BadRequest
from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.weights import Floats
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.adapter import MAX_PATCHES, VisionAdapter, grid_positions
from tokend.models.vision.layout import Layout, Tile

_MIN_TOKENS = 64  # as Qwen publishes it
# Qwen allows 16,384, but the encoder's work grows with the square of this. A 1920 by 1080 screenshot still fits.
MAX_TOKENS = 2048
_MAX_RATIO = 200  # of the sides, as in transformers
_ROPE_BASE = 10000.0


class Qwen3Vl(VisionAdapter):
    marker = "<|image_pad|>"
    default_merge = 2
    merge_key = "spatial_merge_size"

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self.rope = self.grid_rope(_ROPE_BASE)
        self._side = self.patch * self.merge  # of a token, in pixels
        area, most = self._side * self._side, min(MAX_TOKENS, MAX_PATCHES // (self.merge * self.merge))
        self._max_pixels = min(metadata.count("image_max_pixels", most * area), most * area)
        self._min_pixels = min(metadata.count("image_min_pixels", _MIN_TOKENS * area), self._max_pixels)
        table = tensors.weight("v.position_embd.weight", columns=self.width)
        side = math.isqrt(table.rows)
        if side * side != table.rows or table.experts:
            raise BadModel(f"the {table.rows} rows of {table.name} do not make a square")
        self._learned_positions = table.floats().reshape(side, side, self.width)
        self._deepstack: dict[int, Rows] = {}  # by layer

    def layout(self, width: int, height: int) -> Layout:
        across, down = self._grid(width, height)
        return [Tile(down * across, (down, across))]

    def inputs(self, image: Image) -> list[EncoderInput]:
        across, down = (count * self.merge for count in self._grid(*image.size))
        patches = self.patches(image.resize((across * self.patch, down * self.patch), Resampling.BICUBIC))
        learned = _stretched(_stretched(self._learned_positions, across, axis=1), down, axis=0)
        rows = np.concatenate([patches, learned.reshape(len(patches), -1)], axis=1)
        pool = partial(self._merged, across=across)
        return [EncoderInput(embeddings=rows, positions=grid_positions(down, across), pool=pool)]

    def embed(self, ops: Ops) -> Rows:
        # The kernel has a half for each of two frames of a video, and a picture is both frames.
        kernel = self.patch_kernel() + self.patch_kernel("v.patch_embd.weight.1")
        return self.embed_patches(ops, kernel, ops.given(self.width, start=kernel.shape[1]))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        x = super().layer(ops, x, index)
        if self.metadata.flag("is_deepstack_layers", False, layer=index):
            self._deepstack[index] = x
        return x

    def finish(self, ops: Ops, x: Rows) -> Rows:
        return reduce(ops.concat, self._deepstack.values(), super().finish(ops, x))

    def project(self, ops: Ops) -> Rows:
        width = self.width * self.merge * self.merge
        parts = [_two_layers(ops, ops.given(width), self.tensors.under("mm."), "0", "2")]
        for number, index in enumerate(self._deepstack, 1):
            w = self.tensors.under(f"v.deepstack.{index}.")
            normed = self.norm(ops, ops.given(width, start=number * width), w, "norm")
            parts.append(_two_layers(ops, normed, w, "fc1", "fc2"))
        return reduce(ops.concat, parts)

    def _merged(self, rows: Floats, across: int) -> Floats:
        """A row for each token: its patches' last rows side by side, then their rows of each deepstack layer."""
        squares = self.squares(rows, across)
        return squares.reshape(*squares.shape[:2], -1, self.width).swapaxes(1, 2).reshape(len(squares), -1)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Tokens across and down."""
        if max(width, height) > _MAX_RATIO * min(width, height):
            raise BadRequest(
                f"The image is {width} by {height}, and this model takes none that is over {_MAX_RATIO} times "
                "as long as it is wide. Crop or pad it."
            )
        side = self._side
        across, down = round(width / side), round(height / side)
        if across * down * side * side > self._max_pixels:
            divisor = math.sqrt(width * height / self._max_pixels)
            return max(1, math.floor(width / divisor / side)), max(1, math.floor(height / divisor / side))
        if across * down * side * side < self._min_pixels:
            factor = math.sqrt(self._min_pixels / (width * height))
            return math.ceil(width * factor / side), math.ceil(height * factor / side)
        return across, down


def _two_layers(ops: Ops, x: Rows, w: Tensors, first: str, second: str) -> Rows:
    (inner,) = ops.linear(x, w.linear(first))
    return ops.linear(ops.activate(inner, Activation.GELU_ERF), w.linear(second))[0]


def _stretched(table: Floats, length: int, axis: int) -> Floats:
    """By linear interpolation, with the first and last entries kept."""
    last = table.shape[axis] - 1
    below, remainder = np.divmod(np.arange(length) * last, max(length - 1, 1))
    share = (remainder / max(length - 1, 1)).astype(np.float32).reshape(-1, *[1] * (table.ndim - axis - 1))
    above = np.minimum(below + 1, last)
    return np.asarray(table.take(below, axis) * (1 - share) + table.take(above, axis) * share, np.float32)


ADAPTER = Qwen3Vl
