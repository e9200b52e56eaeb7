"""From a picture's file to an `Image` with ids of its own, and from that to the inputs of the image encoder."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tokend.daemon.engine.images import Image, PromptImages, image_positions
from tokend.daemon.engine.memory.tree import PrefixTree, Tokens
from tokend.daemon.ops.image_files import read_image
from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.storage.snapshots import SavedImages
from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import (
    BadRequest,
    BadSnapshot,
    ContextOverflow,
    ModelMismatch,
    OutOfMemory,
    TokendError,
    TooLarge,
)
from tokend.models.cancellation import holding
from tokend.models.fingerprint import Fingerprint
from tokend.models.text.messages import image_url
from tokend.models.vision.layout import Tile
from tokend.models.vision.pictures import open_picture
from tokend.models.vision.projector import Projector

NUM_IDS = 2**31 - limits.FIRST_IMAGE_ID
DECODED_AT_ONCE = 2  # pictures, each of which may take hundreds of megabytes
REMEMBERED_FILES = 4096  # whose digests are known without decoding them
SPARE_FIRST_IDS = 1 << 16  # that stay reserved, though their images may be gone


class ImageStore:
    """Its methods are slow, and any thread may call them, but for `save` and `forget_unused`."""

    def __init__(self, projector: Projector) -> None:
        self.projector = projector
        self.fingerprint = Fingerprint(projector.file).value()
        self._lock = threading.Lock()
        self._decoding = threading.Semaphore(DECODED_AT_ONCE)
        # Both by the hash of a file.
        self._held: WeakValueDictionary[bytes, Image] = WeakValueDictionary()
        self._known: OrderedDict[bytes, tuple[bytes, int, int]] = OrderedDict()  # digest, width and height
        # State may be found by a single row of an image, and one id is too short to tell all images apart.
        self._first_ids: dict[int, bytes] = {}  # with the digest that has each
        self._most_first_ids = SPARE_FIRST_IDS

    def read(self, parts: Mapping[str, JsonObject], earlier: list[Image], limit: int | None) -> list[Image]:
        """The `earlier` images of a conversation, and then those of these parts. `limit` is on their rows."""
        if len(earlier) + len(parts) > limits.IMAGES:
            raise TooLarge(f"the conversation has {len(earlier) + len(parts)} images, and the limit is {limits.IMAGES}")
        urls, images = {where: image_url(part, where) for where, part in parts.items()}, earlier[:]
        for where, url in urls.items():
            with _naming(where):
                images.append(self.open(read_image(url)))
            if limit is not None and (rows := sum(len(image.ids) for image in images)) > limit:
                raise ContextOverflow(
                    f"the images up to `{where}` take {rows} tokens, and a session holds {limit}; send fewer or "
                    "smaller ones, or raise --ctx and --cache-bytes",
                    needed=rows,
                    available=limit,
                )
        return images

    def open(self, data: bytes) -> Image:
        name = hashlib.sha256(data).digest()
        with self._lock:
            known = self._known.get(name)
        known = known or self._identify(data)
        with self._lock:
            self._known[name] = known
            self._known.move_to_end(name)
            if len(self._known) > REMEMBERED_FILES:
                self._known.popitem(last=False)
            image = self._held[name] = self._held.get(name) or self._new_image(data, *known)
        return image

    def save(self, placed: PromptImages) -> SavedImages:
        files, rows = [image.data for image in placed.images], [len(image.ids) for image in placed.images]
        return SavedImages(self.fingerprint, files, rows, placed.order)

    def restore(self, tokens: Tokens, saved: SavedImages, path: Path) -> tuple[Tokens, PromptImages]:
        """The images get their ids anew, since a later release may decode or resize them differently."""
        if saved.encoder != self.fingerprint:
            raise ModelMismatch(
                f"{path} was made with another image encoder (fingerprint {saved.encoder[:12]}) than "
                f"{self.projector.file.path} ({self.fingerprint[:12]}); give that one as --mmproj, or send the "
                "messages again"
            )
        try:
            images = [self.open(file) for file in saved.files]
        except (BadRequest, TooLarge) as error:
            raise BadSnapshot(f"{path} holds an image that cannot be read: {error.message}") from None
        ids = np.concatenate([images[index].ids for index in saved.order])
        renumbered, positions = np.array(tokens, np.int32), image_positions(tokens)
        if [len(image.ids) for image in images] == saved.rows and 0 <= len(ids) - len(positions) < saved.rows[
            saved.order[-1]
        ]:
            renumbered[positions] = ids[: len(positions)]
            placed = PromptImages(tokens := array("i", renumbered.tobytes()), images, saved.order)
            if all(min(tokens[tile.start : tile.stop]) >= limits.FIRST_IMAGE_ID for tile in placed.tiles):
                return tokens, placed
        raise BadSnapshot(f"{path} has tokens that do not match its images; send the messages again")

    def inputs(self, image: Image) -> list[EncoderInput]:
        """One for each tile."""
        with holding(self._decoding):
            return self.projector.inputs(open_picture(image.data))

    def forget_unused(self, tree: PrefixTree) -> None:
        """Frees the first ids that neither an image nor cached state has, once there are many."""
        if len(self._first_ids) <= self._most_first_ids:
            return
        cached = np.frombuffer(b"".join(page.key for page in tree.pages()), np.int32)
        with self._lock:
            reserved = np.fromiter(self._first_ids, np.int32)
            used = {*reserved[np.isin(reserved, cached)].tolist(), *(image.ids[0] for image in self._held.values())}
            self._first_ids = {first: self._first_ids[first] for first in used}
            self._most_first_ids = len(used) + SPARE_FIRST_IDS

    def _identify(self, data: bytes) -> tuple[bytes, int, int]:
        with holding(self._decoding):
            picture = open_picture(data)
        encoding = f"{self.projector.identity} {self.fingerprint}".encode()
        return hashlib.sha256(picture.digest + encoding).digest(), picture.width, picture.height

    def _new_image(self, data: bytes, digest: bytes, width: int, height: int) -> Image:
        held = sum(len(image.data) for image in self._held.values())
        if held + len(data) > limits.HELD_IMAGE_BYTES:
            raise OutOfMemory(
                f"sessions, snapshots and commands already hold {held} bytes of images, and the limit is "
                f"{limits.HELD_IMAGE_BYTES}; drop some",
                needed=len(data),
                available=limits.HELD_IMAGE_BYTES - held,
            )
        parts = self.projector.layout(width, height)
        tiles = [part for part in parts if isinstance(part, Tile)]
        ids = self._ids(digest, sum(tile.rows for tile in tiles))
        layout: list[str | int] = []
        done = 0
        for part in parts:
            if isinstance(part, Tile):
                layout += ids[done : (done := done + part.rows)]
            else:
                layout.append(part)
        return Image(data, digest, array("i", ids), tiles, layout, self.projector.placeholder, self.projector.two_way)

    def _ids(self, digest: bytes, count: int) -> list[int]:
        numbers = np.frombuffer(hashlib.shake_128(digest).digest(4 * count), "<u4") % NUM_IDS
        ids: list[int] = (numbers + limits.FIRST_IMAGE_ID).tolist()
        while self._first_ids.setdefault(ids[0], digest) != digest:
            ids[0] = ids[0] + 1 if ids[0] + 1 < 2**31 else limits.FIRST_IMAGE_ID
        return ids


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except TokendError as error:
        raise type(error)(f"`{field}`: {error.message}", **error.details) from None
