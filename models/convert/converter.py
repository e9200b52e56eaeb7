"""Writing a Hugging Face model as GGUF, one tensor at a time."""

import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from numpy.typing import NDArray
from tqdm import tqdm  # type: ignore[import-untyped]

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, Unsupported
from tokend.models.convert.architectures import Architecture, read_architecture
from tokend.models.convert.checkpoint import StoredTensor, as_floats, list_tensors
from tokend.models.convert.tokenizer_files import tokenizer_metadata
from tokend.models.gguf_file import open_gguf
from tokend.models.hub import Repository, is_checkpoint_file
from tokend.models.load import load_model

# The types that the gguf package can write and tokend can run, with their general.file_type.
QUANTS = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q5_1": gguf.LlamaFileType.MOSTLY_Q5_1,
    "Q5_0": gguf.LlamaFileType.MOSTLY_Q5_0,
    "Q4_1": gguf.LlamaFileType.MOSTLY_Q4_1,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "MXFP4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
}
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_CHUNK_WEIGHTS = 1 << 20


def convert(source: str | Path, target: Path, quant: str = "Q8_0") -> None:
    """Convert a folder or an `owner/repo`. `target` appears whole or not at all."""
    quant = quant.upper()
    if quant not in QUANTS:
        raise BadRequest(f"tokend cannot convert to {quant}. Choose one of {', '.join(QUANTS)}, or use a ready GGUF.")
    folder = Path(source).expanduser()
    name = folder.resolve().name
    if not os.path.isdir(folder):
        repository = Repository(str(source))
        read_architecture(repository.download(["config.json"]) / "config.json")  # refuse before fetching the weights
        folder = repository.download([file for file in repository.files if is_checkpoint_file(file)])
        name = repository.name
    try:
        with tempfile.TemporaryDirectory(".partial", target.name, target.parent) as scratch:
            partial = Path(scratch, target.name)
            _write(folder, partial, quant, name)
            _check(partial, source)
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    except OSError as error:
        raise IOFailure(f"Cannot write {target}: {error.strerror or error}. Check the folder and its space.") from error


def _write(folder: Path, path: Path, quant: str, name: str) -> None:
    architecture = read_architecture(folder / "config.json")
    tensors = _rename(folder, architecture)
    writer = gguf.GGUFWriter(path, architecture.gguf_name)
    writer.add_name(name)
    writer.add_file_type(QUANTS[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    metadata = {f"{architecture.gguf_name}.{key}": value for key, value in architecture.settings().items()}
    for key, value in (metadata | tokenizer_metadata(folder, architecture.vocab_size)).items():
        if value is not None:
            _add_metadata(writer, key, value)

    extras = architecture.extra_tensors()

    def values(tensor: str) -> NDArray[Any]:
        return extras[tensor] if tensor in extras else architecture.rearrange(tensor, tensors[tensor].mapped())

    shapes = {tensor: values(tensor).shape for tensor in [*extras, *tensors]}
    kinds = {tensor: _choose_type(tensor, shape, Quant[quant]) for tensor, shape in shapes.items()}
    for tensor, kind in kinds.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shapes[tensor], kind)
        writer.add_tensor_info(tensor, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    print(f"tokend: converting {name} to {quant}", file=sys.stderr, flush=True)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in tqdm(kinds.items(), unit="tensor", leave=False, disable=None):
            writer.write_tensor_data(_quantize(tensor, values(tensor), kind))
    finally:
        writer.close()


def _check(path: Path, source: str | Path) -> None:
    """Loading it finds any tensor that is missing, left over, or not of the shape that config.json gives."""
    try:
        load_model(open_gguf(path))
    except (BadModel, Unsupported) as error:
        raise type(error)(error.message.replace(str(path), str(source))) from None


def _rename(folder: Path, architecture: Architecture) -> dict[str, StoredTensor]:
    """The checkpoint's tensors by their GGUF names."""
    family = next(family for family, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.gguf_name)
    names = gguf.get_tensor_name_map(family, int(architecture.settings()["block_count"] or 0))
    tensors = {}
    for stored_name, tensor in list_tensors(folder, architecture.ignored_tensors).items():
        # A model saved without its head has no prefix on its names.
        found = (
            names.get_name(prefix + stored_name, (".weight", ".bias")) for prefix in ("", "model.", "transformer.")
        )
        name = next(filter(None, found), None)
        if name is None:
            raise Unsupported(f"{tensor.path} holds {stored_name}, which has no place in {architecture.gguf_name}.")
        tensors[name] = tensor
    if architecture.tie_word_embeddings and _OUTPUT in tensors:
        tensors.setdefault(_EMBEDDING, tensors.pop(_OUTPUT))
    if not architecture.tie_word_embeddings and _OUTPUT not in tensors:
        raise BadModel(f"{folder} has no lm_head.weight, and config.json does not tie it to the embeddings.")
    if _EMBEDDING not in tensors or tensors[_EMBEDDING].shape[0] != architecture.vocab_size:
        raise BadModel(f"{folder} lacks embeddings for the {architecture.vocab_size} tokens that config.json declares.")
    return tensors


def _add_metadata(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    if type(value) is int:
        writer.add_uint32(key, value)
    elif isinstance(value, list):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _choose_type(name: str, shape: tuple[int, ...], wanted: Quant) -> Quant:
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    if len(shape) == 1 or name == "position_embd.weight":
        return Quant.F32
    if shape[-1] % block:
        print(f"tokend: {name} stays F16, as its rows of {shape[-1]} are not blocks of {block}", file=sys.stderr)
        return Quant.F16
    # Few bits cost most quality in the tensors that face the vocabulary.
    return Quant.Q8_0 if block > 1 and name in (_EMBEDDING, _OUTPUT) else wanted


def _quantize(name: str, values: NDArray[Any], kind: Quant) -> NDArray[np.uint8]:
    rows = values.reshape(-1, values.shape[-1])
    result = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _CHUNK_WEIGHTS // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = as_floats(rows[start : start + step])
        limit = np.finfo(np.float32 if kind in (Quant.F32, Quant.BF16) else np.float16).max
        if not np.abs(chunk).max() <= limit:
            raise BadModel(f"{name} holds values that are not finite, or too large for {kind.name}. Try BF16.")
        result[start : start + step] = gguf.quantize(chunk, kind).view(np.uint8)
    return result
