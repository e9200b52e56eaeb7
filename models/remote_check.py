"""Refusing a model that cannot run before it is downloaded, by loading it from its headers alone."""

import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel, IOFailure, ModelMismatch, Unsupported
from tokend.kernels.weights import Floats
from tokend.models.companions import is_head
from tokend.models.gguf_file import GGUFFile, Part, read_layout
from tokend.models.gguf_header import read_header
from tokend.models.hub import Repository
from tokend.models.load import load_model_or_encoder
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.kinds import check_projector

MAX_HEADER_BYTES = 128 << 20  # the largest vocabularies take about an eighth of this


def check_remote(repository: Repository, name: str) -> None:
    """`name` is the model's only file in the repository, or the first of its parts."""
    _check(repository, name, lambda file: Tokenizer(load_model_or_encoder(file).file))


def check_remote_projector(repository: Repository, name: str, model: GGUFFile) -> None:
    _check(repository, name, lambda file: check_projector(file, model))


def is_remote_head(repository: Repository, name: str) -> bool:
    return is_head(_headers(repository, name))


def _headers(repository: Repository, name: str) -> GGUFFile:
    return _HeadersOnly(*read_layout(Path(repository.id, name), partial(_read_part, repository)))


def _check(repository: Repository, name: str, load: Callable[[GGUFFile], object]) -> None:
    try:
        load(_headers(repository, name))
    except (BadModel, ModelMismatch, Unsupported) as error:
        raise type(error)(f"{error.message} Only its header was read; nothing was downloaded.") from None


class _HeadersOnly(GGUFFile):
    def floats(self, name: str) -> Floats:
        """Adapters check some small tensors' values, and ones pass where zeros would not."""
        return np.ones_like(super().floats(name))


def _read_part(repository: Repository, path: Path) -> Part:
    name = str(path.relative_to(repository.id))
    if name not in repository.files:
        raise BadModel(f"{path}, a part of the model, is not in the repository. Choose another quantization.")
    with repository.stream_start(name, MAX_HEADER_BYTES) as (size, chunks):
        return Part(path, read_header(path, _Start(path, size, chunks)), size, _zeros, descriptor=-1)


def _zeros(_offset: int, count: int) -> NDArray[np.uint8]:
    """Pages that cannot be written take no memory, however many they are."""
    return np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)


class _Start:
    """A remote file's bytes, received only as far as they are read."""

    def __init__(self, path: Path, size: int, chunks: Iterator[bytes]) -> None:
        self._path = path
        self._size = size
        self._chunks = chunks
        self._received = bytearray()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        end = min(span.stop, self._size)
        if end > MAX_HEADER_BYTES:
            raise BadModel(f"{self._path} has a header of over {MAX_HEADER_BYTES >> 20} MiB. Choose another file.")
        while len(self._received) < end:
            if (chunk := next(self._chunks, None)) is None:
                raise IOFailure(f"Cannot download {self._path}: the reply ended early. Check the network, then retry.")
            self._received += chunk
        return bytes(self._received[span])
