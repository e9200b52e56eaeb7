"""A GGUF model, in one file or several, mapped read-only. Opening one checks its layout and reads no weights."""

import math
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.mapped_file import MappedFile
from tokend.kernels.weights import Floats, Weight, WeightType, dequantize
from tokend.models.file_names import SPLIT_NAME, part_names
from tokend.models.gguf_header import Header, TensorEntry, damaged, read_header

_DEFAULT_ALIGNMENT = 32
_RUNNABLE = {int(kind): kind for kind in WeightType}


class Tensor(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]  # in numpy's order
    type_name: str  # such as "Q4_K", for types that no backend runs too
    type: WeightType | None  # None if no backend runs it
    part: int  # an index into GGUFFile.parts
    offset: int  # from the start of that file
    nbytes: int  # 0 if the type is so new that its size is unknown


class Part(Struct, frozen=True):
    """One of a model's files."""

    path: Path
    header: Header
    size: int
    view: Callable[[int, int], NDArray[np.uint8]]  # its bytes at an offset, and how many
    descriptor: int


class GGUFFile:
    """Metadata values are int, float, bool, str, or lists of one of those. Tokens and merges are `StringTable`s."""

    def __init__(self, parts: Sequence[Part], metadata: dict[str, object], tensors: dict[str, Tensor]) -> None:
        self.path = parts[0].path
        self.parts = tuple(part.path for part in parts)
        self.descriptors = tuple(part.descriptor for part in parts)  # of the files mapped, even if since replaced
        self.metadata = metadata
        self.tensors = tensors
        self.original: GGUFFile | None = None  # the file as it is stored, if this one came from `read_as`
        self._open_parts = parts
        self._weights: dict[str, Weight] = {}

    def read_as(self, metadata: dict[str, object], tensors: dict[str, Tensor]) -> "GGUFFile":
        """The same bytes under another header."""
        file = type(self)(self._open_parts, metadata, tensors)
        file.original = self
        return file

    def weight(self, name: str) -> Weight:
        """A matrix or a stack of them, without a copy. The same name always gives the same object."""
        if name not in self._weights:
            tensor, kind, data = self._runnable(name)
            if len(tensor.shape) > 3:
                raise BadModel(f"{self.path}: tensor {name} has shape {tensor.shape}, where a matrix is expected.")
            # Some writers drop leading dimensions of 1.
            self._weights[name] = Weight(name, kind, data.reshape(*(tensor.shape[:-1] or (1,)), -1), mapped=True)
        return self._weights[name]

    def floats(self, name: str) -> Floats:
        """A small tensor, such as a norm or a bias, as an array of its own."""
        tensor, kind, data = self._runnable(name)
        values: NDArray[np.generic]
        if kind is WeightType.F32:
            values = data.view("<f4")
        elif kind is WeightType.F16:
            values = data.view("<f2")
        elif kind is WeightType.BF16:
            values = (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = dequantize(kind, data)
        return values.astype(np.float32).reshape(tensor.shape)

    def _runnable(self, name: str) -> tuple[Tensor, WeightType, NDArray[np.uint8]]:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise BadModel(f"{self.path} has no tensor {name}. Download or convert it again.")
        if tensor.type is None:
            raise Unsupported(
                f"{self.path}: tensor {name} has the weight type {tensor.type_name}, which tokend cannot run. "
                f"Use a quantization made of {', '.join(kind.name for kind in WeightType)}."
            )
        return tensor, tensor.type, self._open_parts[tensor.part].view(tensor.offset, tensor.nbytes)


def open_gguf(path: str | Path) -> GGUFFile:
    """Open a model by its only file, or by the first of its parts."""
    return GGUFFile(*read_layout(Path(path), _map_part))


def read_layout(
    path: Path, open_part: Callable[[Path], Part]
) -> tuple[list[Part], dict[str, object], dict[str, Tensor]]:
    """All of a model's parts, its metadata and its tensors, checked against each other."""
    first = open_part(path)
    metadata = first.header.metadata
    parts = [first, *map(open_part, _later_parts(first.path, metadata))]
    for number, part in enumerate(parts[1:], 1):
        if [part.header.metadata.get(key) for key in ("split.no", "split.count")] != [number, len(parts)]:
            raise BadModel(f"{part.path} is not part {number + 1} of {len(parts)} of {path}. Download it again.")

    tensors: dict[str, Tensor] = {}
    for number, part in enumerate(parts):
        for tensor in _locate_tensors(part.path, number, part.header, part.size):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(part.path, f"tensor {tensor.name[:80]!r} appears twice")
    if len(parts) > 1 and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise damaged(first.path, f"its parts hold {len(tensors)} tensors, not the number that it declares")
    return parts, metadata, tensors


def _map_part(path: Path) -> Part:
    try:
        with ExitStack() as on_failure:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not wait for a writer
            on_failure.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BadModel(f"{path} is not a regular file. Give the path of a .gguf file.")
            if status.st_size == 0:
                raise damaged(path, "it is empty")
            data = MappedFile(descriptor, path)
            on_failure.pop_all()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and (name := SPLIT_NAME.fullmatch(path.name)):
            count = int(name["count"])
            raise BadModel(f"{path}, a part of a model, is missing. Put all {count} parts in one folder.") from error
        raise BadModel(f"Cannot read the model file {path}: {error.strerror}. Check the path.") from error

    def view(offset: int, count: int) -> NDArray[np.uint8]:
        return np.frombuffer(data, np.uint8, count, offset)

    return Part(path, read_header(path, data), len(data), view, descriptor)


def _later_parts(path: Path, metadata: dict[str, object]) -> list[Path]:
    count, number = metadata.get("split.count", 1), metadata.get("split.no", 0)
    if not isinstance(count, int) or not isinstance(number, int):
        raise damaged(path, "split.count and split.no must be integers")
    if count <= 1:
        return []
    if number != 0:
        raise BadModel(f"{path} is part {number + 1} of {count}. Give the first part, -00001-of-{count:05}.gguf.")
    name = SPLIT_NAME.fullmatch(path.name)
    if name is None or int(name["count"]) != count:
        raise BadModel(f"{path} is the first of {count} parts, so its name must end in -00001-of-{count:05}.gguf.")
    return [path.with_name(other) for other in part_names(path.name)[1:]]


def _locate_tensors(path: Path, part: int, header: Header, file_size: int) -> list[Tensor]:
    alignment = header.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment & (alignment - 1):
        raise damaged(path, "general.alignment is not a power of two")
    start = header.size + -header.size % alignment
    tensors = [_describe(path, part, entry, start) for entry in header.tensors]
    end = start
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset % alignment:
            raise damaged(path, f"tensor {tensor.name[:80]!r} is not aligned")
        if tensor.offset < end:
            raise damaged(path, f"tensor {tensor.name[:80]!r} overlaps another")
        end = tensor.offset + tensor.nbytes
        if end > file_size:
            raise damaged(path, f"tensor {tensor.name[:80]!r} ends at byte {end}, and the file at {file_size}")
    return tensors


def _describe(path: Path, part: int, entry: TensorEntry, data_start: int) -> Tensor:
    kind = _RUNNABLE.get(entry.type_id)
    if kind is None:
        type_name, block_weights, block_bytes = _foreign_type(entry.type_id)
    else:
        type_name, block_weights, block_bytes = kind.name, kind.block_weights, kind.block_bytes
    if 0 in entry.shape or entry.shape[-1] % block_weights:
        raise damaged(path, f"tensor {entry.name[:80]!r} cannot have shape {entry.shape} as {type_name}")
    nbytes = math.prod(entry.shape) // block_weights * block_bytes
    return Tensor(entry.name, entry.shape, type_name, kind, part, data_start + entry.offset, nbytes)


def _foreign_type(type_id: int) -> tuple[str, int, int]:
    """The name, weights per block and bytes per block of a type that can be described but not run."""
    import gguf

    for kind, (block_weights, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        if kind == type_id:
            return kind.name, block_weights, block_bytes
    return f"number {type_id}", 1, 0
