"""Reading a Hugging Face folder: its JSON files, and its tensors one at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.weights import Floats

T = TypeVar("T")

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16


class StoredTensor(msgspec.Struct, frozen=True):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def mapped(self) -> NDArray[Any]:
        """In its stored type: see `as_floats`. Its memory is given back when the array goes."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def as_floats(values: NDArray[Any]) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32, order="C") << 16).view(np.float32)
    return values.astype(np.float32, order="C")


def read_json(path: Path, kind: type[T], optional: bool = False) -> T:
    """A missing file that is `optional` reads as an empty object."""
    with _explaining_failures(path):
        return msgspec.json.decode(b"{}" if optional and not path.exists() else path.read_bytes(), type=kind)


def read_config(folder: Path, kind: type[T], outer: bool = False) -> T:
    """config.json. Where it wraps a language model with an image encoder, that model's fields win unless `outer`."""
    path = folder / "config.json"
    with _explaining_failures(path):
        config = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])  # json, as some hold an `Infinity`
        if not outer and (text := msgspec.convert(config.get("text_config"), dict[str, Any] | None)):
            # The two levels often disagree on whether the embeddings are tied, so the tensors decide.
            config |= text | {"tie_word_embeddings": None}
        return msgspec.convert(config, kind)


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}. A model's folder needs it.") from error
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise BadModel(f"{path} is not valid: {error}. Download it again.") from error


def list_tensors(folder: Path, ignored: tuple[str, ...]) -> dict[str, StoredTensor]:
    """All but those whose names end in one of `ignored`."""
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index, _Index).weight_map.values()) if index.exists() else {"model.safetensors"}
    tensors = {}
    for name in sorted(names):
        path = folder / Path(name).name
        entries, data_start = _read_header(path)
        for key, entry in entries.items():
            if key.endswith(ignored):
                continue
            if entry.dtype not in _DTYPES:
                raise Unsupported(f"{path}: {key} has the type {entry.dtype}. Use weights in {', '.join(_DTYPES)}.")
            if not entry.shape or 0 in entry.shape:
                raise BadModel(f"{path}: {key} has the shape {entry.shape}, which no weight can have.")
            tensors[key] = StoredTensor(path, _DTYPES[entry.dtype], entry.shape, data_start + entry.data_offsets[0])
    return tensors


def _read_header(path: Path) -> tuple[dict[str, _Entry], int]:
    if not path.is_file():
        raise BadModel(f"{path} is missing. tokend reads weights only from safetensors files.")
    try:
        # The library checks the layout, but cannot hand bfloat16 to numpy.
        with safe_open(path, "numpy") as checked, open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            entries = msgspec.json.decode(file.read(size), type=dict[str, msgspec.Raw])
            return {key: msgspec.json.decode(entries[key], type=_Entry) for key in checked.keys()}, 8 + size  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise BadModel(f"{path} is damaged or cut short: {error}. Download it again.") from error
