"""What every image encoder's adapter starts from: a vision transformer over square patches of pixels."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from PIL.Image import Image

from tokend.kernels import elementary
from tokend.kernels.backend import Positions
from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import BadModel, ModelMismatch
from tokend.kernels.graph import WHOLE_SPAN, Activation, Linear, Rope, Rows
from tokend.kernels.ops import MAX_HEAD_SIZE, Ops
from tokend.kernels.weights import Floats, Weight, WeightType
from tokend.models.families.blocks.attention import Heads
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.layout import Layout

MAX_PATCHES = 16384  # in one input of the encoder


class VisionAdapter(ABC):
    """The body, `embed` and each `layer`, makes a row for each patch. An input's `pool` merges squares of those rows on
    the host, and the head, `project`, takes them to the language model's width. The layers here are SigLIP's.
    """

    marker: ClassVar[str]  # the token that a chat template writes for an image
    default_merge: ClassVar[int]
    merge_key: ClassVar[str] = "projector.scale_factor"
    has_blocks: ClassVar[bool] = True  # if not, its file counts none, and `layer` is called once
    two_way = False  # whether a tile's rows see each other in the language model
    rope: Rope | None = None

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self.vocabulary = vocabulary
        self.placeholder = self.token(self.marker)
        self.width = metadata.count("embedding_length")
        self.eps = metadata.number("attention.layer_norm_epsilon")
        self.patch = metadata.count("patch_size", most=64)
        self.merge = metadata.count(self.merge_key, self.default_merge, most=16)  # patches along a token's side
        mean, deviation = (np.array(metadata.numbers(key, 3)) for key in ("image_mean", "image_std"))
        if not deviation.all():
            raise metadata.invalid("image_std", "a list with no zero")
        self.pixel_scale, self.pixel_shift = 1 / (255 * deviation), -mean / deviation

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """What replaces the marker, for a picture of this size."""

    @abstractmethod
    def inputs(self, image: Image) -> list[EncoderInput]:
        """One for each tile of its layout."""

    @abstractmethod
    def embed(self, ops: Ops) -> Rows: ...

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w = self.block(index)
        q, k, v = ops.linear(self.norm(ops, x, w, "ln1"), *self.heads.qkv(w))
        x = ops.linear_add(self.attention(ops, q, k, v), w.linear("attn_out"), residual=x)
        up, down = w.linear("ffn_up"), w.linear("ffn_down")
        if up.weight.columns != self.width:  # llama.cpp's converter once gave each the other's name
            up, down = down, up
        (inner,) = ops.linear(self.norm(ops, x, w, "ln2"), up)
        return ops.linear_add(ops.activate(inner, Activation.GELU), down, residual=x)

    def finish(self, ops: Ops, x: Rows) -> Rows:
        """What the body does after its last layer."""
        return self.norm(ops, x, self.tensors, "v.post_ln")

    @abstractmethod
    def project(self, ops: Ops) -> Rows: ...

    @cached_property
    def heads(self) -> Heads:
        count = self.metadata.count("attention.head_count")
        if self.width % count or self.width // count > MAX_HEAD_SIZE:
            raise self.metadata.invalid("attention.head_count", f"a count of heads for {self.width} columns")
        return Heads(count, count, self.width // count)

    def token(self, spelling: str) -> int:
        if spelling not in self.vocabulary.ids:
            raise ModelMismatch(f"it needs the token {spelling}, which {self.vocabulary.path} lacks")
        return self.vocabulary.ids[spelling]

    def block(self, index: int) -> Tensors:
        return self.tensors.under(f"v.blk.{index}.")

    def norm(self, ops: Ops, x: Rows, w: Tensors, name: str) -> Rows:
        return ops.layer_norm(x, w.floats(f"{name}.weight", x.width), w.floats(f"{name}.bias", x.width), self.eps)

    def attention(self, ops: Ops, q: Rows, k: Rows, v: Rows, scale: float | None = None) -> Rows:
        cache = ops.scratch_cache(self.heads.kv, self.heads.size)
        return ops.attention(q, k, v, cache, rope=self.rope, scale=scale, lookahead=WHOLE_SPAN)

    def grid_rope(self, base: float) -> Rope:
        """Half of each head's pairs turn with a position's first axis, and half with its second."""
        if self.heads.size % 4:
            raise BadModel(f"heads of size {self.heads.size} cannot be turned along two axes")
        pairs = self.heads.size // 4
        frequencies = elementary.power(base, -np.arange(pairs, dtype=np.float64) / pairs).astype(np.float32)
        return Rope(np.tile(frequencies, 2), interleaved=False, axes=np.repeat(np.arange(2, dtype=np.int32), pairs))

    def patch_kernel(self, name: str = "v.patch_embd.weight") -> Floats:
        """A convolution's kernel, as the matrix that does the same to the rows of `patches`."""
        kernel = self.tensors.floats(name, self.width, 3, self.patch, self.patch)
        return kernel.transpose(0, 2, 3, 1).reshape(self.width, -1)

    def embed_patches(self, ops: Ops, kernel: Floats, positions: Rows) -> Rows:
        bias = self.tensors.floats("v.patch_embd.bias", self.width) if "v.patch_embd.bias" in self.tensors else None
        linear = Linear(as_weight("v.patch_embd.weight", kernel), bias)
        return ops.linear_add(ops.given(kernel.shape[1]), linear, residual=positions)

    def patches(self, image: Image) -> Floats:
        """A row of normalized pixels for each whole patch, in reading order."""
        size, pixels = self.patch, np.asarray(image)
        down, across = image.height // size, image.width // size
        grid = pixels[: down * size, : across * size].reshape(down, size, across, size * 3)
        rows = grid.swapaxes(1, 2).reshape(down * across, -1).astype(np.float32)
        rows *= np.tile(self.pixel_scale, size * size).astype(np.float32)
        rows += np.tile(self.pixel_shift, size * size).astype(np.float32)
        return rows

    def squares(self, rows: Floats, across: int) -> Floats:
        """Rows for a grid of patches that is `across` wide, as [tokens, the patches of each, columns]."""
        grid = rows.reshape(-1, self.merge, across // self.merge, self.merge, rows.shape[1])
        return grid.swapaxes(1, 2).reshape(-1, self.merge * self.merge, rows.shape[1])

    def averaged(self, rows: Floats, across: int) -> Floats:
        """The mean of each token's patches."""
        total = elementary.total(self.squares(rows, across).swapaxes(0, 1))
        return (total / (self.merge * self.merge)).astype(np.float32)


class FixedSizeAdapter(VisionAdapter):
    """Every input is a square of `side` pixels, and each of its patches has a learned position."""

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self.side = metadata.count("image_size", least=self.patch)
        self.across = self.side // self.patch
        if self.across % self.merge or self.across * self.across > MAX_PATCHES:
            squares = f"whole squares of {self.merge} by {self.merge} patches"
            raise metadata.invalid("image_size", f"a size of {squares}, and at most {MAX_PATCHES} patches,")
        self.tile_rows = self.across * self.across // (self.merge * self.merge)

    def embed(self, ops: Ops) -> Rows:
        table = self.tensors.weight("v.position_embd.weight", self.across * self.across, self.width)
        return self.embed_patches(ops, self.patch_kernel(), ops.embed(table, by_position=True))


def as_weight(name: str, matrix: Floats) -> Weight:
    return Weight(name, WeightType.F32, np.ascontiguousarray(matrix, np.float32).view(np.uint8))


def grid_positions(down: int, across: int) -> Positions:
    """(row, column, 0) for each patch, in reading order."""
    return np.indices((down, across, 1), np.int32).reshape(3, -1).T.copy()
