"""Scores passages against a query. Only a passage that no search has met before is embedded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokend.daemon.protocol.commands import Embed
from tokend.daemon.shell.reconnecting import ReconnectingClient
from tokend.daemon.shell.search.vector_cache import VectorCache
from tokend.kernels.errors import BadRequest, ContextOverflow

# Its vector's bits stand for all that a passage's vector depends on: the weights, any LoRA, and the arithmetic.
_PROBE = "Which model, on what device, made these vectors? Édition 42."


class Scorer:
    def __init__(self, client: ReconnectingClient, cache: VectorCache, query: str) -> None:
        self._client, self._cache = client, cache
        model = client.ready.model
        self._prompt = model.prompts.get("document", "")
        inputs: list[str | list[int]] = [model.prompts.get("query", "") + query, self._prompt + _PROBE]
        done = client.call(Embed(inputs=inputs, truncate=True, priority="interactive"))
        if 0 in (done.truncated or ()):
            raise ContextOverflow(f"the query is longer than the {model.context} tokens that {model.name} reads")
        self._query, probe = np.array(done.embeddings, np.float32)
        self._identity = xxh3_128_digest(probe.tobytes() + str(model.context).encode())

    def scores(self, texts: Sequence[str]) -> list[float]:
        """Cosines."""
        keys = [xxh3_128_digest(self._identity + text.encode()) for text in texts]
        vectors = self._cache.get(keys)
        if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in vectors}:
            made = dict(zip(new, map(bytes, self._embed(list(new.values()))), strict=True))
            self._cache.put(made)
            vectors |= made
        matrix = np.frombuffer(b"".join(vectors[key] for key in keys), np.float32).reshape(len(keys), -1)
        return list(map(float, (matrix * self._query).sum(axis=1)))  # not BLAS, whose sums depend on a row's place

    def _embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A text that is too long for the model gets the mean direction of its halves, so that all of it counts."""
        command = Embed(inputs=[self._prompt + text for text in texts], truncate=True, priority="background")
        done = self._client.call(command)
        vectors = np.array(done.embeddings, np.float32)
        for index in done.truncated or ():
            if not (middle := len(text := texts[index]) // 2):
                raise BadRequest("the model's context is too short to hold any text; raise --ctx")
            both = self._embed([text[:middle], text[middle:]]).sum(axis=0)
            vectors[index] = both / np.sqrt((both * both).sum())
        return vectors
