"""A model's logits for a prompt with pictures, straight from the backends, with no engine in between."""

from itertools import groupby

import numpy as np

from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.encoder import open_encoder
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.layout import Tile
from tokend.models.vision.projector import load_projector


class Seer:
    def __init__(self, model_path, mmproj_path, device="cpu"):
        self.model, self.device = load_model(open_gguf(model_path)), device
        self.tokenizer = Tokenizer(self.model.file)
        self.projector = self.load(open_gguf(mmproj_path))

    def load(self, mmproj):
        return load_projector(mmproj, self.model, self.tokenizer)

    def encode(self, picture):
        """The rows of each tile."""
        encoder = open_encoder(self.projector.body, self.projector.head, self.device, threads=1)
        rows = [encoder.start([one]).run()[0].copy() for one in self.projector.inputs(picture)]
        encoder.close()
        return rows

    def parts(self, text, pictures):
        """Token ids and tiles. `text` has a marker for each picture."""
        marker, sizes, parts = self.tokenizer.vocabulary.ids[self.projector.marker], iter(pictures), []
        for part in self.tokenizer.controls.split(text):
            parts += self.projector.layout(*next(sizes).image.size) if part == marker else [part]
        runs = groupby(parts, key=lambda part: isinstance(part, str))
        return [part for plain, run in runs for part in (self.tokenizer.encode("".join(run)) if plain else run)]

    def logits(self, text, pictures):
        """The prompt's tokens, and the logits after each."""
        tiles = iter([rows for picture in pictures for rows in self.encode(picture)])
        tokens, positions, embeddings, spans = [], [], [], []
        for part in self.parts(text, pictures):
            after = np.max(positions, initial=-1) + 1
            if not isinstance(part, Tile):
                tokens.append(part)
                positions.append([after] * 3)
                continue
            embeddings.append((len(tokens), next(tiles)))
            assert len(embeddings[-1][1]) == part.rows
            spans += [(len(tokens), len(tokens) + part.rows)] * self.projector.two_way
            tokens += [self.projector.placeholder] * part.rows
            offsets = np.ndindex(1, *part.grid) if part.grid else ([row] * 3 for row in range(part.rows))
            positions += [after + np.array(offset) for offset in offsets]
        return tokens, self._run(tokens, np.array(positions, np.int32), embeddings, spans)

    def _run(self, tokens, positions, embeddings, spans):
        backend = open_backend(self.model.graph, self.device, threads=1)
        units = len(tokens) // PAGE_TOKENS + 2
        full, window, _ = sizes = [self.model.graph.state.unit_bytes(pool) for pool in Pool]
        backend.state.reserve(units * sum(sizes))
        pages = PageTables(range(units) if full else (), range(units) if window else ())
        rows = range(len(tokens))
        lane = Lane(tokens, 0, pages, rows, len(rows), embeddings=embeddings, positions=positions, spans=spans)
        logits = backend.start([lane]).run().logits
        result = np.stack([logits.read(row).copy() for row in rows])
        backend.close()
        return result
