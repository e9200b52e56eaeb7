"""The header of one GGUF file. Nothing in it is trusted: every count is bounded by the bytes that are left."""

import struct
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel
from tokend.models.string_table import INDEX_BITS, LENGTH_BYTES, StringTable

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
# Counts that merely fit in a large file could still fill memory. These are far beyond any real model's.
_MAX_ENTRIES = 1 << 20
_MAX_ITEMS = 1 << INDEX_BITS
_MAX_STRING_BYTES = 1 << 27

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_TABLES = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")  # any other array of strings becomes a list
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
        value = reader.value(repr(key[:80]))
        metadata[key] = value.strings() if isinstance(value, StringTable) and key not in _TABLES else value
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
        count = self.count(f"items in {what}", LENGTH_BYTES if kind == _STRING else 1, _MAX_ITEMS)
        return self.strings(count, what) if kind == _STRING else self.numbers(kind, count, what)

    def numbers(self, kind: int, count: int, what: str) -> list[object]:
        if kind not in _NUMBERS:
            raise damaged(self.path, f"{what} has the unknown value type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout), what)))

    def strings(self, count: int, what: str) -> StringTable:
        first, runs, found = self.at, [], 0
        while found < count:
            runs.append(self.pass_short_strings(count - found))
            found += len(runs[-1])
            if len(runs[-1]) < _SHORTEST_USEFUL_RUN:
                runs.append(np.empty(min(count - found, _SHORTEST_USEFUL_RUN), np.int64))
                found += len(runs[-1])
                for index in range(len(runs[-1])):
                    runs[-1][index] = self.at
                    self.string(what)
        return StringTable(self.data[first : self.at], np.concatenate([*runs, [self.at]]) - first)

    def pass_short_strings(self, most: int) -> NDArray[np.int64]:
        """The offsets of as many of the next strings as can be found in bulk, which is far quicker than one by one.

        A length from 1 to 255 is one byte and seven zeros. Every such pattern is taken for a length, and the guesses
        are kept for as long as each string ends where the next one starts.
        """
        window = np.frombuffer(self.data[self.at : self.at + _SCAN_BYTES], np.uint8)
        zeros = window == 0
        zeros = zeros[:-1] & zeros[1:]  # two in a row from here,
        zeros = zeros[:-2] & zeros[2:]  # four,
        zeros = zeros[:-3] & zeros[3:]  # and seven
        starts = np.flatnonzero(zeros[1:] & (window[:-7] > 0))[:most]
        ends = starts + LENGTH_BYTES + window[starts]
        chained = starts == np.append(0, ends)[:-1]
        # The last of the chain is left out: its end is unconfirmed.
        count = max(0, int(np.append(chained, False).argmin()) - 1)
        offsets = starts[:count] + self.at
        self.at += int(ends[count - 1]) if count else 0
        return offsets

    def tensor(self) -> TensorEntry:
        name = self.string("a tensor's name")
        what = f"the entry of tensor {name[:80]!r}"
        dimensions = self.integer("I", what)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise damaged(self.path, f"{what} has {dimensions} dimensions")
        *sizes, type_id, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12, what))
        return TensorEntry(name, tuple(reversed(sizes)), type_id, offset)
