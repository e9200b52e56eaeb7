"""Moves model state between a backend's pages and a file's tensors, in a layout that no backend owns."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from tokend.daemon.storage.tensor_file import CHUNK_BYTES, Array, Spec, Stream
from tokend.kernels.backend import Backend, StateStore
from tokend.kernels.state import PAGE_TOKENS, KVCache, PageTables, Pool, Recurrent
from tokend.kernels.weights import Floats
from tokend.models.fingerprint import Fingerprint
from tokend.models.load import Model


class Origin:
    """What state depends on besides its tokens: the model, and the arithmetic that ran it."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self.model = model
        self.fingerprint = Fingerprint(model.file, model.loras)
        self.arithmetic = f"{backend.arithmetic} {model.variant}" if model.variant else backend.arithmetic
        self.store = backend.state
        self.hidden_row = Spec("F32", (model.graph.hidden.width,))

    def window_start(self, position: int) -> int:
        """The first position whose window KV the token at `position` sees. Without windows, it sees none."""
        return max(0, position + 1 - (self.store.layout.window or 1))


class StateLocation(Struct, frozen=True):
    """Where the state after `position` tokens lies."""

    position: int
    pages: PageTables
    slot: int | None = None  # for a model with recurrent layers
    hidden: Floats | None = None  # the last token's row
    window_start: int = 0  # window pages hold nothing before this position


class Extent(Struct, frozen=True):
    """The part of a context's state that one file holds."""

    full: range = range(0)  # positions in the caches without a window
    window: range = range(0)  # and in those with one
    recurrent: bool = False

    def tensors(self, store: StateStore) -> dict[str, Spec]:
        tensors = {}
        for block in self._blocks(store):
            tensors[f"recurrent.{block.index}.history"] = Spec("F32", block.history_shape)
            tensors[f"recurrent.{block.index}.matrices"] = Spec("F32", block.matrix_shape)
        for cache, positions in self._caches(store):
            tensors[f"kv.{cache.index}"] = _kv_spec(cache, len(positions))
        return tensors

    def export(self, store: StateStore, pages: PageTables, slot: int | None) -> Iterator[Array]:
        """The data of `tensors`, a piece at a time."""
        for block in self._blocks(store):
            assert slot is not None
            yield from store.read_recurrent(block, slot)
        for cache, start, stop in self._pieces(store):
            keys, values = store.read_kv(cache, pages, start, stop)
            yield np.concatenate([keys, values], axis=2 if cache.unequal_value_size else 1)

    def fill(self, store: StateStore, pages: PageTables, slot: int | None, stream: Stream) -> None:
        for block in self._blocks(store):
            assert slot is not None
            history = stream.read(Spec("F32", block.history_shape))
            store.write_recurrent(block, slot, history, stream.read(Spec("F32", block.matrix_shape)))
        for cache, start, stop in self._pieces(store):
            kv = stream.read(_kv_spec(cache, stop - start))
            keys, values = np.split(kv, [cache.head_size], axis=2) if cache.unequal_value_size else kv.swapaxes(0, 1)
            store.write_kv(cache, pages, start, keys, values)

    def _blocks(self, store: StateStore) -> tuple[Recurrent, ...]:
        return store.layout.blocks if self.recurrent else ()

    def _caches(self, store: StateStore) -> Iterator[tuple[KVCache, range]]:
        for cache in store.layout.caches:
            if positions := self.full if cache.pool is Pool.FULL else self.window:
                yield cache, positions

    def _pieces(self, store: StateStore) -> Iterator[tuple[KVCache, int, int]]:
        for cache, positions in self._caches(store):
            step = max(1, CHUNK_BYTES // cache.page_bytes) * PAGE_TOKENS
            for start in positions[::step]:
                yield cache, start, min(start + step, positions.stop)


def _kv_spec(cache: KVCache, positions: int) -> Spec:
    """Where keys and values differ in size, each head's value follows its key. A latent cache stores no values."""
    if cache.unequal_value_size:
        return Spec("F16", (positions, cache.heads, cache.head_size + cache.stored_value_size))
    return Spec("F16", (positions, 2, cache.heads, cache.head_size))
