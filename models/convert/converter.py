"""Writing a Hugging Face model as GGUF, one tensor at a time."""

import logging
import math
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, ModelMismatch, Unsupported
from tokend.models.convert import image_encoder
from tokend.models.convert.architectures import read_architecture
from tokend.models.convert.checkpoint import as_floats
from tokend.models.convert.config import Architecture
from tokend.models.convert.generation_config import add_generation_config
from tokend.models.convert.tensors import EMBEDDING, OUTPUT, PlannedTensor, plan_tensors
from tokend.models.convert.text_encoder import plan_text_encoder
from tokend.models.convert.tokenizer_files import tokenizer_metadata
from tokend.models.encoders.inputs import InputBuilder
from tokend.models.file_names import describes_checkpoint, is_checkpoint_file, projector_of
from tokend.models.gguf_file import open_gguf
from tokend.models.hub import Repository
from tokend.models.load import Model, load_model_or_encoder
from tokend.models.progress import progress
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.projector import load_projector

log = logging.getLogger(__name__)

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
# Small or sensitive tensors of more than one dimension, which llama.cpp keeps whole too.
_ALWAYS_F32 = re.compile(
    r"(position|patch)_embd\.|^token_types\.|^cls\.output\."
    r"|\.ffn_gate_inp\.|\.ssm_(a$|d$|conv1d\.|norm\.)|\.shortconv\.conv\."
)
_CHUNK_WEIGHTS = 1 << 20


def convert(source: str | Path | Repository, target: Path, quant: str = "Q8_0") -> None:
    """Convert a folder or an `owner/repo`. `target` appears whole or not at all, after any image encoder's file."""
    quant = quant.upper()
    if quant not in QUANTS:
        raise BadRequest(f"tokend cannot convert to {quant}. Choose one of {', '.join(QUANTS)}, or use a ready GGUF.")
    if isinstance(source, Repository) or not os.path.isdir(os.path.expanduser(source)):
        repository = source if isinstance(source, Repository) else Repository(str(source))
        descriptions = ["config.json", *filter(describes_checkpoint, repository.files)]
        read_architecture(repository.download(descriptions))  # refuse before fetching the weights
        folder = repository.download([file for file in repository.files if is_checkpoint_file(file)])
        source, name = repository.id, repository.name
    else:
        folder = Path(source).expanduser()
        name = folder.resolve().name
    try:
        with tempfile.TemporaryDirectory(".partial", target.name, target.parent) as scratch:
            partial = Path(scratch, target.name)
            _write(folder, partial, quant, name)
            _check(partial, source)
            for path in filter(Path.exists, [projector_of(partial), partial]):
                with open(path, "rb") as written:
                    os.fsync(written.fileno())
                path.replace(target.with_name(path.name))
    except OSError as error:
        raise IOFailure(f"Cannot write {target}: {error.strerror or error}. Check the folder and its space.") from error


def _write(folder: Path, path: Path, quant: str, name: str) -> None:
    architecture, modules = read_architecture(folder)
    if modules is None:
        _write_language_model(folder, architecture, path, quant, name)
    else:
        tensors, metadata = plan_text_encoder(folder, architecture, modules)
        _finish(_start(path, architecture.family, quant, name, metadata), tensors, quant, name)


def _write_language_model(folder: Path, architecture: Architecture, path: Path, quant: str, name: str) -> None:
    sees = image_encoder.has_image_encoder(folder)
    tensors = plan_tensors(folder, architecture, image_encoder.TENSOR_PREFIXES if sees else ())
    settings = {"block_count": architecture.layers, **architecture.settings()}
    if any(".nextn." in tensor for tensor in tensors):  # config.json may count a head that a fine-tune has lost
        settings |= architecture.head_settings()
    metadata: dict[str, object] = {f"{architecture.family}.{key}": value for key, value in settings.items()}
    metadata |= tokenizer_metadata(folder, architecture.vocab_size)
    writer = _start(path, architecture.family, quant, name, metadata)
    add_generation_config(writer, folder)
    if sees:
        # An image encoder is small, and loses much with fewer than 8 bits.
        own_quant = quant if gguf.GGML_QUANT_SIZES[Quant[quant]][0] == 1 else "Q8_0"
        encoder = _start(projector_of(path), "clip", own_quant, name, image_encoder.encoder_metadata(folder))
        _finish(encoder, image_encoder.encoder_tensors(folder), own_quant, f"{name}'s image encoder")
    _finish(writer, tensors, quant, name)


def _start(path: Path, family: str, quant: str, name: str, metadata: Mapping[str, object]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(name)
    writer.add_file_type(QUANTS[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if value is not None:
            _add_metadata(writer, key, value)
    return writer


def _finish(writer: gguf.GGUFWriter, tensors: Mapping[str, PlannedTensor], quant: str, name: str) -> None:
    shapes = {tensor: planned.shape for tensor, planned in tensors.items()}
    kinds = {tensor: _choose_type(tensor, shape, Quant[quant]) for tensor, shape in shapes.items()}
    for tensor, kind in kinds.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shapes[tensor], kind)
        writer.add_tensor_info(tensor, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    try:
        with progress(f"converting {name}", sum(info.nbytes for info in writer.tensors[0].values())) as bar:
            if not bar.on_terminal:
                log.info(f"converting {name} to {quant}")
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor, kind in kinds.items():
                writer.write_tensor_data(data := _quantize(tensor, tensors[tensor].read(), kind))
                bar.advance(data.nbytes)
    finally:
        writer.close()


def _check(path: Path, source: str | Path) -> None:
    """Loading it finds any tensor that is missing, left over, or not of the shape that config.json gives."""
    try:
        model = load_model_or_encoder(open_gguf(path))
        if not isinstance(model, Model):
            InputBuilder(model, Tokenizer(model.file))
        elif projector_of(path).exists():
            load_projector(open_gguf(projector_of(path)), model, Tokenizer(model.file))
    except (BadModel, ModelMismatch, Unsupported) as error:
        message = error.message.replace(str(projector_of(path)), f"{source}'s image encoder")
        raise type(error)(message.replace(str(path), str(source))) from None


def _add_metadata(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    if type(value) is int:
        if value >= 2**32:
            raise BadModel(f"config.json makes {key} {value}, which no model can have. Download it again.")
        writer.add_uint32(key, value)
    elif isinstance(value, list | bytes):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _choose_type(name: str, shape: tuple[int, ...], wanted: Quant) -> Quant:
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    if len(shape) == 1 or _ALWAYS_F32.search(name):
        return Quant.F32
    if shape[-1] % block:
        log.warning(f"{name} stays F16, as its rows of {shape[-1]} are not blocks of {block}")
        return Quant.F16
    # Few bits cost most quality in the tensors that face the vocabulary.
    return Quant.Q8_0 if block > 1 and name in (EMBEDDING, OUTPUT) else wanted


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
