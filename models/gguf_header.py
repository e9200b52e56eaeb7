"""The header of one GGUF file. Nothing in it is trusted: every count is bounded by the bytes that are left."""

import struct
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec import Struct

from tokend.kernels.errors import BadModel

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
# Counts that merely fit in a large file could still fill memory. These are far beyond any real model's.
_MAX_ENTRIES = 1 << 20
_MAX_ITEMS = 1 << 24
_MAX_STRING_BYTES = 1 << 27

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_LENGTH_BYTES = 8
_SCAN_BYTES = 1 << 16
_SHORTEST_USEFUL_RUN = 64


class Bytes(Protocol):
    """A file's content, mapped or remote."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class TensorEntry(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]  # in numpy's order
    type_id: int
    offset: int  # from the start of the tensor data


class Header(Struct, frozen=True):
    metadata: dict[str, object]
    tensors: list[TensorEntry]
    size: int  # without the padding that follows it


def damaged(path: Path, problem: str) -> BadModel:
    return BadModel(f"{path} is damaged or cut short: {problem}. Download or convert it again.")


def read_header(path: Path, data: Bytes) -> Header:
    if data[:4] != _MAGIC:
        raise BadModel(f"{path} is not a GGUF file: {_what_it_is(data[:64])}.")
    reader = _Reader(path, data, len(_MAGIC))
    version = reader.integer("I", "the version")
    if version not in _VERSIONS:
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise BadModel(f"{path} is a big-endian GGUF file. Use the little-endian build of this model.")
        raise BadModel(f"{path} has GGUF version {version}; tokend reads versions 2 and 3. Use another download.")
    tensor_count = reader.count("tensors", item_bytes=24, limit=_MAX_ENTRIES)
    key_count = reader.count("metadata keys", item_bytes=13, limit=_MAX_ENTRIES)
    metadata: dict[str, object] = {}
    for _ in range(key_count):
        key = reader.string("a metadata key")
        if key in metadata:
            raise damaged(path, f"the metadata key {key[:80]!r} appears twice")
        metadata[key] = reader.value(repr(key[:80]))
    tensors = [reader.tensor() for _ in range(tensor_count)]
    return Header(metadata, tensors, reader.at)


def _what_it_is(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` to fetch the model itself"
    if start[8:10] == b'{"':
        return "it looks like safetensors. Give the folder that holds it and its config.json instead"
    return "it does not start with 'GGUF'. Give a .gguf file, a Hugging Face folder, or owner/repo"


class _Reader:
    def __init__(self, path: Path, data: Bytes, at: int) -> None:
        self.path = path
        self.data = data
        self.at = at

    def take(self, size: int, what: str) -> bytes:
        if size > len(self.data) - self.at:
            raise damaged(self.path, f"it ends inside {what}")
        self.at += size
        return self.data[self.at - size : self.at]

    def integer(self, code: str, what: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(code), what), "little")

    def count(self, what: str, item_bytes: int, limit: int) -> int:
        count = self.integer("Q", f"the count of {what}")
        if count > min(limit, (len(self.data) - self.at) // item_bytes):
            raise damaged(self.path, f"it cannot hold the {count} {what} that it declares")
        return count

    def string(self, what: str) -> str:
        size = self.count(f"bytes in {what}", item_bytes=1, limit=_MAX_STRING_BYTES)
        # Some vocabularies hold tokens that are not whole characters, and their bytes must survive.
        return self.take(size, what).decode(errors="surrogateescape")

    def value(self, what: str) -> object:
        kind = self.integer("I", what)
        if kind == _STRING:
            return self.string(what)
        if kind != _ARRAY:
            return self.numbers(kind, 1, what)[0]
        kind = self.integer("I", what)
        count = self.count(f"items in {what}", _LENGTH_BYTES if kind == _STRING else 1, _MAX_ITEMS)
        return self.strings(count, what) if kind == _STRING else self.numbers(kind, count, what)

    def numbers(self, kind: int, count: int, what: str) -> list[object]:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"{what} has the unknown value type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout), what)))

    def strings(self, count: int, what: str) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            run = self.short_strings(count - len(strings))
            strings += run
            if len(run) < _SHORTEST_USEFUL_RUN:
                strings += [self.string(what) for _ in range(min(count - len(strings), _SHORTEST_USEFUL_RUN))]
        return strings

    def short_strings(self, most: int) -> list[str]:
        """As many of the next strings as can be decoded in bulk, which is several times quicker than one by one.

        A length from 1 to 255 is one byte and seven zeros. Every such pattern is taken for a length, and the guesses
        are kept for as long as each string ends where the next one starts.
        """
        window = bytearray(self.data[self.at : self.at + _SCAN_BYTES])
        if len(window) < _LENGTH_BYTES:
            return []
        lengths = np.ndarray(len(window) - _LENGTH_BYTES + 1, "<i8", window, strides=1)
        starts = np.flatnonzero((lengths > 0) & (lengths < 256))[:most]
        ends = starts + _LENGTH_BYTES + lengths[starts]
        chained = starts == np.append(0, ends)[:-1]
        # The last of the chain is left out: its end is unconfirmed, and it may hold a false length.
        count = int(np.append(chained, False).argmin()) - 1
        if count < 1:
            return []
        end = int(ends[count - 1])
        np.frombuffer(window, np.uint8)[starts[:count]] = 1  # every length becomes the same separator
        self.at += end
        return window[_LENGTH_BYTES:end].decode(errors="surrogateescape").split("\1" + "\0" * 7)

    def tensor(self) -> TensorEntry:
        name = self.string("a tensor's name")
        what = f"the entry of tensor {name[:80]!r}"
        dimensions = self.integer("I", what)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise damaged(self.path, f"{what} has {dimensions} dimensions")
        shape = tuple(reversed([self.integer("Q", what) for _ in range(dimensions)]))
        return TensorEntry(name, shape, self.integer("I", what), self.integer("Q", what))
