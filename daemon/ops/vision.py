"""A model's image encoder, which is loaded in stages as images need it, and the rows that it has lately made."""

import threading
from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING

from tokend.daemon.config import Config
from tokend.daemon.engine.engine import Engine
from tokend.daemon.engine.images import Image, PlacedTile, PromptImages
from tokend.daemon.engine.request import Encode, EncoderTurn, Offload, Op
from tokend.daemon.engine.scheduling.sequences import Sequence
from tokend.daemon.protocol import limits
from tokend.kernels.weights import Floats
from tokend.models.cancellation import holding
from tokend.models.gguf_file import open_gguf
from tokend.models.load import Model
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.finding import find_projector, has_projector
from tokend.models.vision.kinds import check_projector

if TYPE_CHECKING:
    from tokend.daemon.ops.image_store import ImageStore
    from tokend.daemon.storage.snapshots import SavedImages
    from tokend.kernels.encoder import Encoder, EncoderInput
    from tokend.models.vision.projector import Projector


class RecentRows:
    """Tiles' embeddings, for when an image comes again after other tokens, or its state is evicted."""

    def __init__(self) -> None:
        self._rows: OrderedDict[bytes, Floats] = OrderedDict()
        self._bytes = 0

    def get(self, key: bytes) -> Floats | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: bytes, rows: Floats) -> None:
        if key not in self._rows:
            self._rows[key] = rows
            self._bytes += rows.nbytes
        while self._bytes > limits.IMAGE_ROW_BYTES:
            self._bytes -= self._rows.popitem(last=False)[1].nbytes


class Vision:
    def __init__(self, config: Config, model: Model, tokenizer: Tokenizer, engine: Engine) -> None:
        """Refuses an --mmproj that is plainly for another model."""
        self._config, self._model, self._tokenizer, self._engine = config, model, tokenizer, engine
        self._file = config.mmproj and open_gguf(config.mmproj)
        if self._file:
            check_projector(self._file, model.file)
        self.available = bool(self._file) or has_projector(model.file)
        self._finding, self._loading = threading.Lock(), threading.Lock()
        self._store: ImageStore | None = None
        self._encoder: Encoder | None = None
        self._recent = RecentRows()

    def store(self) -> "ImageStore":
        """Any thread but the engine's may call it. The first call may download the encoder, or refuse the model."""
        with holding(self._finding):
            if self._store is None:
                file = self._file or open_gguf(find_projector(self._model.file))

                from tokend.daemon.ops.image_store import ImageStore
                from tokend.models.vision.projector import load_projector

                projector, device = load_projector(file, self._model, self._tokenizer), self._engine.backend.device
                # `auto` may move the encoder off the GPU. That changes its rows, so it must be known before any
                # image is named, or the disk cache would mix the two devices' state.
                if self._config.auto_device and device.startswith("cuda"):
                    self._encoder = self._open_encoder(projector)
                    projector.identity += " on the CPU" * (self._encoder.device == "cpu")
                self._store, self.available = ImageStore(projector), True
            return self._store

    def saved(self, images: PromptImages) -> "SavedImages | None":
        """What a snapshot file holds of them."""
        return self._store.save(images) if self._store and images.tiles else None

    def supply(self, sequence: Sequence) -> Op[None]:
        """Gives a sequence the rows of the image that it stands in: from memory, the disk cache or the encoder."""
        assert self._store
        self._store.forget_unused(self._engine.cache.tree)
        tiles, disk = sequence.missing_tiles(), self._engine.disk
        sequence.embeddings = found = {}

        def lacking() -> list[PlacedTile]:
            """Another command may have encoded some at any yield."""
            found.update({tile: rows for tile in tiles if (rows := self._recent.get(_key(tile))) is not None})
            return [tile for tile in tiles if tile not in found]

        for tile in lacking() if disk else ():
            assert disk
            shape = tile.end - tile.start, self._model.graph.embedding_width
            if (rows := (yield Offload(partial(disk.files.load_rows, _key(tile), shape)))) is None:
                break
            self._recent.put(_key(tile), found.setdefault(tile, rows))
        if not lacking():
            return
        sequence.report_encoding(tiles[0], len(found))
        yield EncoderTurn()
        if lacking():
            encoder, inputs = yield Offload(partial(self._prepare, tiles[0].image))
        while wanted := lacking():
            tile = wanted[0]
            [found[tile]] = yield Encode(encoder, [inputs[tile.index]], key=_key(tile))
            self._recent.put(_key(tile), found[tile])
            sequence.report_encoding(tiles[0], len(found))
            if sequence.disk:
                yield Offload(partial(sequence.disk.files.store_rows, _key(tile), found[tile]))

    def _prepare(self, image: Image) -> tuple["Encoder", list["EncoderInput"]]:
        store = self.store()
        with holding(self._loading):
            if self._encoder is None:
                self._encoder = self._open_encoder(store.projector)
        return self._encoder, store.inputs(image)

    def _open_encoder(self, projector: "Projector") -> "Encoder":
        from tokend.kernels.encoder import MAX_ROWS, open_encoder
        from tokend.kernels.placement import open_beside

        device, threads, auto = self._engine.backend.device, self._config.threads, self._config.auto_device
        load = partial(open_encoder, projector.body, projector.head, threads=threads)
        return open_beside("the image encoder", projector.body, load, device, threads, auto=auto, tokens=MAX_ROWS)


def _key(tile: PlacedTile) -> bytes:
    return tile.image.digest + tile.index.to_bytes(4)
