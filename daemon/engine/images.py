"""Images among a context's tokens.

An image's rows have ids of their own, beyond any vocabulary and made from its digest. So whatever finds state by its
tokens needs to know nothing of images. The model is given a placeholder for each such id, with the row's embedding.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokend.daemon.engine.memory.tree import Tokens
from tokend.daemon.protocol.limits import FIRST_IMAGE_ID
from tokend.kernels.backend import Lane, Positions
from tokend.kernels.lanes import row_positions
from tokend.kernels.weights import Floats

if TYPE_CHECKING:
    from tokend.models.vision.layout import Tile

_by_start, _by_stop = attrgetter("start"), attrgetter("stop")


class Image(Struct, frozen=True, eq=False, weakref=True):
    data: bytes  # its file, from which its state can be made again
    digest: bytes  # of its pixels, their preprocessing and the encoder
    ids: Tokens  # of all its tiles' rows. No other image in this process has the same first one
    tiles: Sequence["Tile"]
    layout: Sequence[str | int]  # the text and ids that stand for it in a prompt
    placeholder: int
    two_way: bool  # whether a tile's rows see each other


class PlacedTile(Struct, frozen=True, eq=False):
    image: Image
    index: int  # among the image's tiles
    start: int
    stop: int  # short of `end` if a rewind has cut it
    end: int
    shift: int  # of the rope positions before it, from the tokens' indexes

    @property
    def shift_after(self) -> int:
        """A grid takes up as many positions as its longer side."""
        if (grid := self.image.tiles[self.index].grid) is None:
            return self.shift
        rows, width = self.stop - self.start, grid[1]
        return self.shift + max(-(-rows // width), min(rows, width)) - rows


class PromptImages:
    """Where a context's images lie. It never changes, and holds for any context that adds only text."""

    def __init__(self, tokens: Tokens, images: Sequence[Image] = (), order: Sequence[int] = ()) -> None:
        """`order` has the indexes of `images` as they come in `tokens`, which may end in the middle of the last."""
        self.images, self.order = images, order
        self.tiles: list[PlacedTile] = []
        positions, done = image_positions(tokens) if images else (), 0
        for image in (images[index] for index in order):
            for index, tile in enumerate(image.tiles):
                if kept := min(tile.rows, len(positions) - done):
                    start, shift = int(positions[done]), self.tiles[-1].shift_after if self.tiles else 0
                    self.tiles.append(PlacedTile(image, index, start, start + kept, start + tile.rows, shift))
                    done += kept
        spans = [tile for tile in self.tiles if tile.image.two_way]
        self.longest_span = max((tile.end - tile.start for tile in spans), default=1)
        self.reach = spans[-1].end if spans else 0  # as far as lanes must run, even if the context is shorter
        self._has_grid = any(tile.image.tiles[tile.index].grid for tile in self.tiles)

    def cut(self, tokens: Tokens) -> "PromptImages":
        """For a beginning of the context."""
        if not self.tiles or self.tiles[-1].stop <= len(tokens):
            return self
        kept = [tile.image for tile in self.tiles if tile.index == 0 and tile.start < len(tokens)]
        return PromptImages(tokens, kept, range(len(kept)))

    def plain(self, tokens: Tokens) -> Tokens:
        """With ids of the vocabulary alone."""
        if not self.tiles:
            return tokens
        ids = np.frombuffer(tokens, np.int32)
        return array("i", np.where(ids < FIRST_IMAGE_ID, ids, self.tiles[0].image.placeholder).tobytes())

    def digests(self) -> dict[int, bytes]:
        """Of each image, by the position of its first row."""
        return {tile.start: tile.image.digest for tile in self.tiles if tile.index == 0}

    def ends(self) -> list[int]:
        """The position after each image's last row."""
        return [tile.stop for tile in self.tiles if tile.index == len(tile.image.tiles) - 1]

    def from_position(self, position: int) -> Sequence[PlacedTile]:
        """The tile that holds this position, if one does, and all later ones."""
        return self.tiles[bisect_right(self.tiles, position, key=_by_stop) :]

    def tile_at(self, position: int) -> PlacedTile | None:
        index = bisect_right(self.tiles, position, key=_by_stop)
        return self.tiles[index] if index < len(self.tiles) and self.tiles[index].start <= position else None

    def widen(self, lane: Lane, embeddings: Mapping[PlacedTile, Floats]) -> Lane:
        """Gives a lane its images' rows, and its rope positions. One in a two-way tile holds nothing else.

        Such a tile's rows have seen all of it, so its lane goes on to its `end`, even where the context does not.
        """
        if not self.tiles:
            return lane
        start, stop = lane.start, lane.start + len(lane.tokens)
        first = bisect_right(self.tiles, start, key=_by_stop)
        tiles = self.tiles[first : bisect_left(self.tiles, stop, key=_by_start)]
        runs = {t: (max(start, t.start), t.end if t.image.two_way else min(stop, t.stop)) for t in tiles}
        if tiles and tiles[0].image.two_way:
            lane = replace(lane, tokens=[FIRST_IMAGE_ID] * (tiles[0].end - start))
        if self._has_grid:
            lane = replace(lane, positions=_positions(lane, self.tiles[first - 1].shift_after if first else 0, runs))
        if not tiles:
            return lane
        return replace(
            lane,
            tokens=self.plain(array("i", lane.tokens)),
            embeddings=[(a - start, embeddings[t][a - t.start : b - t.start]) for t, (a, b) in runs.items()],
            spans=[(a - start, b - start) for tile, (a, b) in runs.items() if tile.image.two_way],
        )


NO_IMAGES = PromptImages(array("i"))


def image_positions(tokens: Tokens) -> "np.typing.NDArray[np.intp]":
    return np.flatnonzero(np.frombuffer(tokens, np.int32) >= FIRST_IMAGE_ID)


def _positions(lane: Lane, shift: int, runs: Mapping[PlacedTile, tuple[int, int]]) -> Positions:
    positions = row_positions(lane) + np.int32(shift)
    for tile, (start, stop) in runs.items():
        if grid := tile.image.tiles[tile.index].grid:
            rows = positions[start - lane.start : stop - lane.start]
            rows[:] = tile.start + tile.shift
            rows[:, 1:] += np.stack(np.divmod(np.arange(start, stop, dtype=np.int32) - tile.start, grid[1]), axis=1)
            positions[stop - lane.start :] += tile.shift_after - tile.shift
    return positions
