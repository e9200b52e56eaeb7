"""Gemma 4: a transformer with Gemma's own layers, on a picture that keeps its proportions."""

import math
from functools import cached_property, partial

import numpy as np
from PIL.Image import Image, Resampling

from tokend.kernels.backend import Positions
from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import BadModel, BadRequest
from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.weights import Floats
from tokend.models.families.blocks.attention import Heads
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.text.vocabulary import Vocabulary
from tokend.models.vision.adapter import MAX_PATCHES, VisionAdapter, as_weight, grid_positions
from tokend.models.vision.layout import Layout, Tile

_TOKENS = 280  # a picture is scaled, up or down, to at most so many
_ROPE_BASE = 100.0
# E2B and E4B read an image from first row to last. No key says so: like llama.cpp, tell them by their widths.
_CAUSAL_WIDTHS = (1536, 2560)
_PADDING = 0  # the token whose per-layer embeddings an image's rows get


class Gemma4Pictures(VisionAdapter):
    """What its two kinds of encoder share: a picture's size and layout, the tables of positions, and the projection."""

    marker = "<|image|>"
    default_merge = 3

    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        if _TOKENS * self.merge * self.merge > MAX_PATCHES:
            raise metadata.invalid(self.merge_key, f"one that gives a picture at most {MAX_PATCHES} patches")
        self.placeholder = _PADDING
        self.two_way = tensors.weight("mm.input_projection.weight").rows not in _CAUSAL_WIDTHS
        self._ends = self.token("<|image>"), self.token("<image|>")
        self._tables = tensors.weight("v.position_embd.weight", columns=self.width)  # by column, and by row
        if self._tables.experts != 2:
            raise BadModel(f"{self._tables.name} is not a pair of tables")

    def layout(self, width: int, height: int) -> Layout:
        (across, down), (start, end) = self._grid(width, height), self._ends
        return [start, Tile(across * down), end]

    def project(self, ops: Ops) -> Rows:
        normed = ops.rms_norm(ops.given(self.width), None, self.eps)
        return _clipped(ops, normed, self.tensors.under("mm."), "input_projection")[0]

    def placed_patches(self, image: Image) -> tuple[Floats, Positions, int]:
        """The patches of the resized picture, the column and row of each, and how many lie across it."""
        across, down = (count * self.merge for count in self._grid(*image.size))
        patches = self.patches(image.resize((across * self.patch, down * self.patch), Resampling.BICUBIC))
        return patches, grid_positions(down, across)[:, [1, 0, 2]].copy(), across

    def embed_positions(self, ops: Ops) -> Rows:
        reached = slice(_TOKENS * self.merge)  # real tables have many more rows than any picture needs
        tables = (as_weight(self._tables.name, self._tables.floats(axis, reached)) for axis in range(2))
        return ops.add(*(ops.embed(table, by_position=True, axis=axis) for axis, table in enumerate(tables)))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Tokens across and down."""
        side = self.patch * self.merge
        factor = math.sqrt(_TOKENS * side * side / (width * height))
        across, down = math.floor(factor * width / side), math.floor(factor * height / side)
        if not (across and down):
            across, down = min(max(width // height, 1), _TOKENS), min(max(height // width, 1), _TOKENS)
        if max(across, down) * self.merge > self._tables.rows:
            raise BadRequest(f"The image is {width} by {height}, which is too thin for this model. Crop or pad it.")
        return across, down


class Gemma4(Gemma4Pictures):
    def __init__(self, metadata: Metadata, tensors: Tensors, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, tensors, vocabulary)
        self.rope = self.grid_rope(_ROPE_BASE)
        self.pixel_scale, self.pixel_shift = 2 * self.pixel_scale, 2 * self.pixel_shift - 1
        standardized = "v.std_bias" in tensors
        self._standard = [tensors.floats(f"v.std_{part}", self.width) for part in ("bias", "scale") if standardized]

    @cached_property
    def heads(self) -> Heads:
        w = self.block(0)
        size = w.weight("attn_q_norm").columns
        heads = Heads(self.metadata.count("attention.head_count"), w.weight("attn_k").rows // size, size)
        w.weight("attn_q", heads.query * size)
        return heads

    def inputs(self, image: Image) -> list[EncoderInput]:
        patches, positions, across = self.placed_patches(image)
        return [EncoderInput(embeddings=patches, positions=positions, pool=partial(self._pool, across=across))]

    def embed(self, ops: Ops) -> Rows:
        return self.embed_patches(ops, self.patch_kernel(), self.embed_positions(ops))

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, size = self.block(index), self.heads.size
        q, k, v = _clipped(ops, self.norm(ops, x, w, "ln1"), w, "attn_q", "attn_k", "attn_v")
        q = self._paired(ops, ops.rms_norm(q, w.floats("attn_q_norm", size), self.eps, size=size))
        k = self._paired(ops, ops.rms_norm(k, w.floats("attn_k_norm", size), self.eps, size=size))
        mixed = self.attention(ops, q, k, ops.rms_norm(v, None, self.eps, size=size), scale=1.0)
        x = ops.add(x, self.norm(ops, _clipped(ops, mixed, w, "attn_out")[0], w, "attn_post_norm"))
        gate, up = _clipped(ops, self.norm(ops, x, w, "ln2"), w, "ffn_gate", "ffn_up")
        (down,) = _clipped(ops, ops.multiply(ops.activate(gate, Activation.GELU), up), w, "ffn_down")
        x = ops.add(x, self.norm(ops, down, w, "ffn_post_norm"))
        return ops.scale(x, w.floats("out_scale", 1).item()) if "out_scale" in w else x

    def finish(self, ops: Ops, x: Rows) -> Rows:
        return x

    def norm(self, ops: Ops, x: Rows, w: Tensors, name: str) -> Rows:
        return ops.rms_norm(x, w.floats(name, x.width), self.eps)

    def _paired(self, ops: Ops, x: Rows) -> Rows:
        """Gemma turns each half of a head by itself. With the middle quarters swapped, `Rope` turns the same pairs."""
        heads, quarter = x.width // self.heads.size, self.heads.size // 4
        firsts, seconds = (ops.columns(x, start, quarter, groups=2 * heads) for start in (0, quarter))
        return ops.concat(firsts, seconds, groups=heads)

    def _pool(self, rows: Floats, across: int) -> Floats:
        pooled = self.averaged(rows, across) * np.float32(math.sqrt(self.width))
        return (pooled - self._standard[0]) * self._standard[1] if self._standard else pooled


def _clipped(ops: Ops, x: Rows, w: Tensors, *names: str) -> list[Rows]:
    """Projections of x. E2B and E4B hold what goes into each, and what comes out, within bounds."""

    def bounded(rows: Rows, stem: str) -> Rows:
        if f"{stem}_min" not in w:
            return rows
        return ops.clamp(rows, w.floats(f"{stem}_min", 1).item(), w.floats(f"{stem}_max", 1).item())

    return [bounded(ops.linear(bounded(x, f"{name}.input"), w.linear(name))[0], f"{name}.output") for name in names]


ADAPTER = Gemma4
