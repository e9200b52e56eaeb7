"""Prefixes kept on disk, so that they outlive the process.

Each entry is a file, named by a digest of the model, the arithmetic and all the tokens up to its end:

    DIGEST.full     one page of the caches without a window
    DIGEST.window   one page of the caches with one
    DIGEST.end      what else it takes to go on from an exact position: the unfinished page, the recurrent
                    state and the hidden row

A `DIGEST.rows` is named by an image instead, and holds the embeddings of one of its tiles.
"""

import hashlib
import logging
import os
import threading
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from types import MappingProxyType

from msgspec import Struct

from tokend.daemon.storage.cache_folder import CacheFolder
from tokend.daemon.storage.private_files import open_regular
from tokend.daemon.storage.state import Extent, Origin, StateLocation
from tokend.daemon.storage.tensor_file import Damaged, Spec, Stream, TensorFile, encode_header, write_tensors
from tokend.kernels.errors import IOFailure
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import Floats

DEFAULT_CAP = 8 << 30
_VERSION = 1
_FINGERPRINT_WAIT_S = 1.0

# Of a context's images, by the position of each one's first row. A page may hold too few ids to identify one.
ImageDigests = Mapping[int, bytes]
_NO_IMAGES: ImageDigests = MappingProxyType({})


class _Entry(Struct, frozen=True):
    name: str
    extent: Extent

    @property
    def is_end(self) -> bool:
        return self.extent.recurrent


class _Entries:
    """Names the entries of one list of tokens."""

    def __init__(self, seed: bytes, tokens: Sequence[int], images: ImageDigests) -> None:
        self._tokens, self._images = tokens, images
        self._digests = [seed]  # after each whole page, as far as they have been needed

    def page(self, pool: Pool, index: int) -> _Entry:
        positions = range(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)
        extent = Extent(full=positions) if pool is Pool.FULL else Extent(window=positions)
        return _Entry(f"{self._digest(positions.stop).hex()}.{pool.name.lower()}", extent)

    def end(self, position: int) -> _Entry:
        unfinished = range(position - position % PAGE_TOKENS, position)
        return _Entry(f"{self._digest(position).hex()}.end", Extent(unfinished, unfinished, recurrent=True))

    def _digest(self, position: int) -> bytes:
        pages, rest = divmod(position, PAGE_TOKENS)
        while len(self._digests) <= pages:
            self._digests.append(self._extend(len(self._digests) - 1, PAGE_TOKENS))
        return self._extend(pages, rest) if rest else self._digests[pages]

    def _extend(self, pages: int, count: int) -> bytes:
        start, stop = pages * PAGE_TOKENS, pages * PAGE_TOKENS + count
        images = b"".join(digest for position, digest in self._images.items() if start <= position < stop)
        data = self._digests[pages] + array("i", self._tokens[start:stop]).tobytes() + images
        return hashlib.blake2b(data, digest_size=16).digest()


class Hit(Struct, frozen=True):
    length: int
    window_start: int  # `load` fills the window pages from here, the start of a page
    entries: Sequence[_Entry]


class DiskCache:
    """Trouble with the disk costs only time: it is logged once, and never raised."""

    def __init__(self, origin: Origin, folder: Path, cap: int = DEFAULT_CAP) -> None:
        self._origin = origin
        self._layout = origin.store.layout
        self._has_full = self._layout.unit_bytes(Pool.FULL) > 0
        # The shelf is named without the fingerprint, so that a first run need not wait for it in order to miss.
        self._kind = repr((_VERSION, PAGE_TOKENS, origin.arithmetic, self._layout, origin.hidden_row)).encode()
        self._folder = CacheFolder(folder.expanduser(), hashlib.blake2b(self._kind, digest_size=8).hexdigest(), cap)
        self._sizes: dict[tuple[int, int, bool], int] = {}
        self._hashing: tuple[threading.Thread, float] | None = None  # and until when `find` waits for it
        self._starting = threading.Lock()
        self._complained = False
        with self._forgiving():
            self._folder.prepare()

    def find(self, tokens: Sequence[int], held: int = 0, images: ImageDigests = _NO_IMAGES) -> Hit | None:
        """The longest stored prefix, if it is longer than the `held` tokens that memory can give.

        A hit on all of `tokens` comes with the hidden row.
        """
        if len(tokens) < PAGE_TOKENS or held >= len(tokens) or not (self._folder.in_use() and self._identified()):
            return None
        with self._forgiving():
            entries = self._entries(tokens, images)
            pages = held // PAGE_TOKENS if self._has_full else len(tokens) // PAGE_TOKENS
            while pages < len(tokens) // PAGE_TOKENS and self._has(entries.page(Pool.FULL, pages)):
                pages += 1
            longest = min(len(tokens), (pages + 1) * PAGE_TOKENS - 1)
            for length in range(longest, max(held, PAGE_TOKENS - 1), -1):
                if hit := self._hit(entries, length, whole=length == len(tokens)):
                    return hit
        return None

    def load(self, hit: Hit, pages: PageTables, slot: int | None, start: int = 0) -> StateLocation | None:
        """Fills fresh units; full pages only from `start`, where one begins.

        Returns None if an entry was damaged or gone. Every such entry is removed, so `find` may be asked again.
        """
        hidden, intact = None, True
        for entry in hit.entries:
            if entry.extent.full and entry.extent.full.stop <= start:
                continue
            try:
                hidden = self._read(entry, pages, slot)
            except (OSError, Damaged):
                self._folder.remove(entry.name)
                intact = False
        self._folder.touch([entry.name for entry in hit.entries])
        return StateLocation(hit.length, pages, slot, hidden, hit.window_start) if intact else None

    def store(
        self, tokens: Sequence[int], checkpoints: Sequence[StateLocation], images: ImageDigests = _NO_IMAGES
    ) -> None:
        """Writes what the checkpoints, all of them within `tokens`, hold and the disk does not yet."""
        with self._forgiving():
            wanted = self._storable(tokens, checkpoints, images)
            names = [entry.name for entry, _ in wanted]
            self._folder.touch(names)  # or making room for the new entries might evict the ones that they extend
            room = self._folder.room
            for entry, checkpoint in wanted:
                room -= self._size(entry)
                if room < 0:
                    break
                if not self._has(entry):
                    self._write(entry, checkpoint)
            self._folder.touch(names)

    def load_rows(self, key: bytes, shape: tuple[int, int]) -> Floats | None:
        name, spec = self._rows_name(key), Spec("F32", shape)
        if not self._folder.in_use():
            return None
        try:
            with self._reading(name, {"rows": spec}) as stream:
                rows: Floats = stream.read(spec)
        except (OSError, Damaged):
            self._folder.remove(name)
            return None
        self._folder.touch([name])
        return rows

    def store_rows(self, key: bytes, rows: Floats) -> None:
        name = self._rows_name(key)
        header = encode_header({"entry": name}, {"rows": Spec("F32", rows.shape)})
        if (size := len(header) + rows.nbytes) <= self._folder.room and not self._folder.has(name):
            with self._forgiving(), self._folder.adding(name, size) as descriptor:
                write_tensors(descriptor, header, [rows])

    def _rows_name(self, key: bytes) -> str:
        return f"{hashlib.blake2b(self._kind + key, digest_size=16).hexdigest()}.rows"

    def _identified(self) -> bool:
        """A large model that was never seen takes longer to hash than a prompt should wait."""
        with self._starting, suppress(RuntimeError):  # if no thread can start, the next prompt tries again
            if self._hashing is None:
                thread = threading.Thread(target=self._forgiving()(self._origin.fingerprint.value), daemon=True)
                thread.start()
                self._hashing = thread, time.monotonic() + _FINGERPRINT_WAIT_S
        if self._hashing is None:
            return False
        thread, until = self._hashing
        thread.join(max(0.0, until - time.monotonic()))
        return not thread.is_alive()

    def _hit(self, entries: _Entries, length: int, *, whole: bool) -> Hit | None:
        end = [entries.end(length)]
        if not self._has(end[0]):
            if whole or length % PAGE_TOKENS or self._layout.blocks:
                return None
            end = []
        first, pages = self._origin.window_start(length) // PAGE_TOKENS, length // PAGE_TOKENS
        window = [entries.page(Pool.WINDOW, page) for page in range(first, pages)]
        if not all(map(self._has, window)):
            return None
        return Hit(length, first * PAGE_TOKENS, self._full_pages(entries, length) + window + end)

    def _storable(
        self, tokens: Sequence[int], checkpoints: Sequence[StateLocation], images: ImageDigests
    ) -> list[tuple[_Entry, StateLocation]]:
        """Each entry with a checkpoint that holds its data, the most useful first."""
        checkpoints = sorted((c for c in checkpoints if c.position >= PAGE_TOKENS), key=lambda c: -c.position)
        if not checkpoints:
            return []
        entries = self._entries(tokens, images)
        wanted = dict.fromkeys(self._full_pages(entries, checkpoints[0].position), checkpoints[0])
        for checkpoint in checkpoints:
            pages = checkpoint.position // PAGE_TOKENS
            first = pages
            if self._layout.window:
                first = max(-(-checkpoint.window_start // PAGE_TOKENS), checkpoint.pages.window_skip)
            can_go_on = checkpoint.hidden is not None and (checkpoint.slot is not None or not self._layout.blocks)
            if can_go_on and first <= pages:
                wanted.setdefault(entries.end(checkpoint.position), checkpoint)
            for page in reversed(range(first, pages)):
                wanted.setdefault(entries.page(Pool.WINDOW, page), checkpoint)
        return list(wanted.items())

    def _full_pages(self, entries: _Entries, length: int) -> list[_Entry]:
        return [entries.page(Pool.FULL, page) for page in range(length // PAGE_TOKENS) if self._has_full]

    def _entries(self, tokens: Sequence[int], images: ImageDigests) -> _Entries:
        return _Entries(self._kind + self._origin.fingerprint.value().encode(), tokens, images)

    def _has(self, entry: _Entry) -> bool:
        return self._folder.has(entry.name)

    def _tensors(self, entry: _Entry) -> dict[str, Spec]:
        hidden = {"hidden": self._origin.hidden_row} if entry.is_end else {}
        return hidden | entry.extent.tensors(self._origin.store)

    def _header(self, entry: _Entry) -> bytes:
        return encode_header({"entry": entry.name}, self._tensors(entry))

    def _size(self, entry: _Entry) -> int:
        shape = len(entry.extent.full), len(entry.extent.window), entry.is_end
        if shape not in self._sizes:
            self._sizes[shape] = len(self._header(entry)) + sum(spec.size for spec in self._tensors(entry).values())
        return self._sizes[shape]

    def _write(self, entry: _Entry, checkpoint: StateLocation) -> None:
        hidden = [checkpoint.hidden] if entry.is_end and checkpoint.hidden is not None else []
        state = entry.extent.export(self._origin.store, checkpoint.pages, checkpoint.slot)
        with self._folder.adding(entry.name, self._size(entry)) as descriptor:
            write_tensors(descriptor, self._header(entry), chain(hidden, state))

    def _read(self, entry: _Entry, pages: PageTables, slot: int | None) -> Floats | None:
        with self._reading(entry.name, self._tensors(entry)) as stream:
            hidden = stream.read(self._origin.hidden_row) if entry.is_end else None
            entry.extent.fill(self._origin.store, pages, slot, stream)
        return hidden

    @contextmanager
    def _reading(self, name: str, tensors: Mapping[str, Spec]) -> Iterator[Stream]:
        """What the block has read can be trusted once it has ended well."""
        descriptor = open_regular(self._folder.path(name))
        if descriptor is None:
            raise Damaged("it is not a regular file")
        try:
            file = TensorFile(descriptor)
            if file.metadata.get("entry") != name or file.tensors() != tensors:
                raise Damaged("it is not the entry that its name says")
            stream = Stream(file)
            yield stream
            stream.finish()
        finally:
            os.close(descriptor)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, IOFailure) as error:
            if not self._complained:
                self._complained = True
                logging.getLogger(__name__).warning(
                    "the disk cache cannot be written or read, so prompts will be computed again: %s", error
                )
