"""Pictures as messages hold them, and an engine on a model that sees, with an oracle that knows images' ids."""

import base64
import functools
import io
from itertools import groupby

import numpy as np
from engine_rig import Cold, Rig
from PIL import Image
from seeing import Seer

from tokend.daemon.protocol.commands import Tokenize
from tokend.daemon.protocol.limits import FIRST_IMAGE_ID
from tokend.kernels.backend import Lane
from tokend.kernels.state import PAGE_TOKENS, PageTables
from tokend.models.gguf_file import open_gguf
from tokend.models.vision.finding import find_projector
from tokend.models.vision.layout import Tile
from tokend.models.vision.pictures import open_picture

# Many causal tiles; a span within a window; three axes with recurrent layers; three axes with rows for later layers.
KINDS_OF_SIGHT = ["idefics3", "gemma3", "qwen35", "qwen3vl"]


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pixels(seed, size=(60, 40)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8))


@functools.cache
def png(seed, size=(60, 40)):
    return saved(pixels(seed, size))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": str(url), **fields}}


def turn(*parts, role="user"):
    """Bytes are a picture's file, a string is a text, and anything else is a part already."""

    def shaped(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return image_part(data_url(part)) if isinstance(part, bytes) else part

    return {"role": role, "content": list(map(shaped, parts))}


def image_ids(tokens):
    return [token for token in tokens if token >= FIRST_IMAGE_ID]


class ColdSight(Cold):
    """Runs contexts with the ids of the pictures that it was shown. Their rows and positions are its own work."""

    def __init__(self, path):
        super().__init__(path)
        self.seer = Seer(path, find_projector(open_gguf(path)))
        self._rows = {}  # by id: the tile, all its rows, and which of them

    def show(self, data, ids):
        if ids[0] not in self._rows:
            picture = open_picture(data)
            tiles = [part for part in self.seer.projector.layout(*picture.image.size) if isinstance(part, Tile)]
            encoded = zip(tiles, self.seer.encode(picture), strict=True)
            places = [(tile, rows, row) for tile, rows in encoded for row in range(tile.rows)]
            self._rows |= dict(zip(ids, places, strict=True))

    def _run(self, tokens, rows):
        projector, pages = self.seer.projector, list(range(len(tokens) // PAGE_TOKENS + 12))
        plain, positions, embeddings, hidden = [], [], [], []

        def run(start, length):
            """All that is known from `start` on, of which the rows up to `length` count."""
            given = [(at - start, values) for at, values in embeddings if at >= start]
            spans = [(at, at + len(values)) for at, values in given if projector.two_way]
            saves = [(len(plain) - 1, 0)] if self._recurrent else []
            fields = {"embeddings": given, "positions": np.array(positions[start:], np.int32), "spans": spans}
            lane = Lane(plain[start:], start, PageTables(pages, pages), range(length - start), 0, None, saves, **fields)
            hidden.extend(self._backend.start([lane]).run().hidden.copy())
            del plain[length:], positions[length:]

        for _, group in groupby(tokens, key=lambda token: token in self._rows and id(self._rows[token][1])):
            given, after, start = list(group), np.max(positions, initial=-1) + 1, len(plain)
            if given[0] not in self._rows:
                plain += given
                positions += [[after + offset] * 3 for offset in range(len(given))]
                continue
            tile, values, _ = self._rows[given[0]]
            count = tile.rows if projector.two_way else len(given)  # rows that a rewind left have seen all the others
            offsets = list(np.ndindex(1, *tile.grid)) if tile.grid else [[row] * 3 for row in range(count)]
            plain += [projector.placeholder] * count
            positions += [after + np.array(offset) for offset in offsets[:count]]
            embeddings.append((start, values[:count]))
            if count > len(given):
                run(0, start + len(given))
        if len(hidden) < len(tokens):
            run(len(hidden), len(tokens))
        return self._backend.head(np.stack(hidden[-rows:]))


cold_sight = functools.cache(ColdSight)


class SeeingRig(Rig):
    def __init__(self, path, **options):
        super().__init__(path, threads=1, **options)
        self.cold = cold_sight(path)

    def tokenize(self, *messages):
        """Also shows their pictures to the oracle."""
        for part in (part for each in messages if isinstance(each["content"], list) for part in each["content"]):
            if "image_url" in part:
                ids = image_ids(self.call(Tokenize(messages=[turn(part)]), "tokenizing").tokens)
                self.cold.show(base64.b64decode(part["image_url"]["url"].partition(",")[2]), ids)
        return self.call(Tokenize(messages=list(messages)), "tokenizing").tokens

    @property
    def encoded_rows(self):
        """Patches, as they go into the encoder."""
        return self.engine.stats().counters.encoded_rows
