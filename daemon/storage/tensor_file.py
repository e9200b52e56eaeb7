"""Safetensors files with a checksum, written and read as streams so that memory stays bounded.

The safetensors library can do neither: it writes a file from memory, and reads one through a mapping.
"""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tokend.models.cancellation import check_cancelled

CHUNK_BYTES = 1 << 18  # stays in the CPU's cache while it is read, hashed and copied
MAX_HEADER_BYTES = 1 << 22

Array = NDArray[Any]
Kind = Literal["I32", "F32", "F16", "U8"]
_Size = Annotated[int, Meta(ge=0)]
_DTYPES: dict[Kind, np.dtype[Any]] = {
    "I32": np.dtype("<i4"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "U8": np.dtype("u1"),
}

# The checksum opens the header, so that its digits have a fixed place. It covers every other byte of the file.
_LENGTH_BYTES = 8
_DIGITS_AT = _LENGTH_BYTES + len(b'{"__metadata__":{"checksum":"')
_DIGITS = 32


class Damaged(Exception):
    """The message says what is wrong, as a clause about the file."""


class Spec(Struct, frozen=True):
    dtype: Kind
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize


class _HeaderEntry(Struct, forbid_unknown_fields=True):
    dtype: Kind
    shape: Annotated[tuple[_Size, ...], Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


def encode_header(metadata: Mapping[str, str], tensors: Mapping[str, Spec]) -> bytes:
    """All that comes before the data, with zeros for the checksum."""
    fields: dict[str, object] = {"__metadata__": {"checksum": "0" * _DIGITS, **metadata}}
    end = 0
    for name, spec in tensors.items():
        fields[name] = _HeaderEntry(spec.dtype, spec.shape, (end, end + spec.size))
        end += spec.size
    text = msgspec.json.encode(fields)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write_tensors(descriptor: int, header: bytes, chunks: Iterable[Array]) -> int:
    """`chunks` are the data of the header's tensors, in order. Returns the file's size."""
    checksum = _start_checksum(header)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(header)
        for chunk in chunks:
            check_cancelled()
            data = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
            checksum.update(data)
            file.write(data)
        size = file.tell()
        file.seek(_DIGITS_AT)
        file.write(checksum.hexdigest().encode())
    return size


def _start_checksum(header: bytes) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(header[:_DIGITS_AT] + header[_DIGITS_AT + _DIGITS :])


class TensorFile:
    """A file's header. `metadata` can be looked at first, to learn whether the rest is in a known format."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        prefix = os.pread(descriptor, _LENGTH_BYTES, 0)
        length = int.from_bytes(prefix, "little")
        if length > MAX_HEADER_BYTES:
            raise Damaged("it does not start with a safetensors header")
        self.header = prefix + os.pread(descriptor, length, _LENGTH_BYTES)
        if len(self.header) < _LENGTH_BYTES + length:
            raise Damaged("it is cut short" if self.size else "it is empty")
        try:
            self._fields = msgspec.json.decode(self.header[_LENGTH_BYTES:], type=dict[str, msgspec.Raw])
            self.metadata = msgspec.json.decode(self._fields.pop("__metadata__", b"{}"), type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Damaged(f"its header cannot be read ({error!s:.200})") from None

    def tensors(self) -> dict[str, Spec]:
        """In the order of their data, which must fill the file exactly."""
        tensors, end = {}, 0
        for name, field in self._fields.items():
            try:
                entry = msgspec.json.decode(field, type=_HeaderEntry)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise Damaged(f"its tensor {name[:60]!r} cannot be read ({error!s:.200})") from None
            spec = tensors[name] = Spec(entry.dtype, entry.shape)
            if entry.data_offsets != (end, end + spec.size):
                raise Damaged(f"its tensor {name[:60]!r} is not where its shape and the tensors before it put it")
            end += spec.size
        expected = len(self.header) + end
        if self.size != expected:
            raise Damaged(f"it has {self.size} bytes, where its header describes {expected}")
        return tensors


class Stream:
    """One pass over a file's data. Nothing that it gave can be trusted until `finish` has returned."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._offset = len(file.header)
        self._checksum = _start_checksum(file.header)

    def read(self, spec: Spec) -> Array:
        data = np.empty(spec.size, np.uint8)
        self._read_into(data.data)
        return data.view(_DTYPES[spec.dtype]).reshape(spec.shape)

    def skip(self, size: int) -> None:
        buffer = np.empty(min(size, CHUNK_BYTES), np.uint8).data
        for done in range(0, size, CHUNK_BYTES):
            self._read_into(buffer[: size - done])

    def finish(self) -> None:
        self.skip(self._file.size - self._offset)
        if self._checksum.hexdigest().encode() != self._file.header[_DIGITS_AT : _DIGITS_AT + _DIGITS]:
            raise Damaged("its checksum does not match its contents")

    def _read_into(self, buffer: memoryview) -> None:
        check_cancelled()
        rest = buffer
        while rest:
            count = os.preadv(self._file.descriptor, [rest], self._offset)
            if not count:
                raise Damaged("it is cut short")
            self._offset += count
            rest = rest[count:]
        self._checksum.update(buffer)
