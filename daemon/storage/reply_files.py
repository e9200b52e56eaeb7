"""What the `memory` source of drafts has learnt, kept in the disk cache so that it outlives the process.

Each daemon writes files of its own, and a new daemon reads the latest of them all. No answer depends on what they hold.
"""

import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tokend.daemon.storage.cache_folder import CacheFolder
from tokend.daemon.storage.private_files import open_regular
from tokend.daemon.storage.tensor_file import Array, Damaged, Spec, Stream, TensorFile, encode_header, write_tensors
from tokend.kernels.weights import Floats

FILE_ENTRIES = 1024  # a daemon writes its file again, with the new entries added, until it has so many
MAX_FILES = 256  # of one model
PAUSE_SECONDS = 1.0  # between two writes
_SUFFIX = ".replies"


class ReplyFiles:
    """Trouble with the disk costs only drafts: it is logged once, and never raised."""

    def __init__(self, folder: Path, cap: int, model: str, entry: np.dtype[Any], centre: int, capacity: int) -> None:
        """`model` names the shelf. Besides its entries, each file holds a row of `centre` floats."""
        shelf = hashlib.blake2b(repr((_SUFFIX, model, entry.descr, centre)).encode(), digest_size=8).hexdigest()
        self._folder = CacheFolder(folder.expanduser(), shelf, cap)
        self._entry, self._centre, self._capacity = entry, Spec("F32", (centre,)), capacity
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._unwritten: list[tuple[Array, Floats]] = []
        self._writer: threading.Thread | None = None
        self._name, self._written = "", np.empty(0, entry)  # this daemon's latest file
        self._complained = False

    def load(self) -> tuple[Array, Floats] | None:
        """The latest entries, the oldest first, and the latest centre. Damaged and surplus files are removed."""
        found: list[tuple[Array, Floats]] = []
        with self._forgiving():
            self._folder.prepare()
            count = 0
            for name in self._folder.newest_first(_SUFFIX):
                try:
                    if count >= self._capacity or len(found) >= MAX_FILES:
                        self._folder.remove(name)
                        continue
                    found.append(self._read(name))
                    count += len(found[-1][0])
                except FileNotFoundError:
                    pass
                except Damaged:
                    self._folder.remove(name)
        return (np.concatenate([entries for entries, _ in reversed(found)]), found[0][1]) if found else None

    def add(self, entries: Array, centre: Floats) -> None:
        """Returns at once. If the disk is stuck, no more than a table's worth waits for it."""
        with self._lock:
            if sum(len(waiting) for waiting, _ in self._unwritten) < self._capacity:
                self._unwritten.append((entries, centre))
            if self._writer is None:
                with suppress(RuntimeError):  # if no thread can start, the next entries try again
                    (writer := threading.Thread(target=self._keep_writing, name="replies", daemon=True)).start()
                    self._writer = writer

    def close(self) -> None:
        """Waits until what was added is written."""
        self._closing.set()
        if writer := self._writer:
            writer.join()

    def _keep_writing(self) -> None:
        while True:
            with self._lock:
                batches, self._unwritten = self._unwritten, []
                if not batches:
                    self._writer = None
                    return
            self._write(np.concatenate([entries for entries, _ in batches]), batches[-1][1])
            self._closing.wait(PAUSE_SECONDS)

    def _write(self, entries: Array, centre: Floats) -> None:
        with self._forgiving():
            # A file that was cleared or evicted is not brought back.
            begins = len(self._written) >= FILE_ENTRIES or not (self._name and self._folder.has(self._name))
            if begins:
                self._name, self._written = os.urandom(16).hex() + _SUFFIX, entries[:0]
            entries = np.concatenate([self._written, entries])[-self._capacity :]
            header = encode_header({}, self._tensors(len(entries)))
            if (size := len(header) + centre.nbytes + entries.nbytes) <= self._folder.room:
                with self._folder.adding(self._name, size) as descriptor:
                    write_tensors(descriptor, header, [centre, entries])
                self._written = entries
            if begins:
                for name in self._folder.newest_first(_SUFFIX)[MAX_FILES:]:
                    self._folder.remove(name)

    def _tensors(self, count: int) -> dict[str, Spec]:
        return {"centre": self._centre, "entries": Spec("U8", (count * self._entry.itemsize,))}

    def _read(self, name: str) -> tuple[Array, Floats]:
        descriptor = open_regular(self._folder.path(name))
        if descriptor is None:
            raise Damaged("it is not a regular file")
        try:
            file = TensorFile(descriptor)
            count = (file.size - len(file.header) - self._centre.size) // self._entry.itemsize
            if not 0 < count <= self._capacity or file.tensors() != (tensors := self._tensors(count)):
                raise Damaged("it is not a file of replies")
            stream = Stream(file)
            centre, entries = (stream.read(spec) for spec in tensors.values())
            stream.finish()
        finally:
            os.close(descriptor)
        return entries.view(self._entry), centre

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                logging.getLogger(__name__).warning(
                    "the disk cache cannot be written or read, so later daemons will not draft from these replies: %s",
                    error,
                )
