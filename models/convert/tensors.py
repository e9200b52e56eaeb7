"""Which GGUF tensors a checkpoint's tensors become: renamed, cut into parts, or stacked."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel, Unsupported
from tokend.models.convert.checkpoint import StoredTensor, list_tensors
from tokend.models.convert.config import Architecture

log = logging.getLogger(__name__)

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

_IMAGE_ENCODER = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_WRAPPER = re.compile(r"(language|text)_model\.")
_LAYER = re.compile(r"(?:\w+\.)*?layers\.(\d{1,9})\.(.+)")
_EXPERT = re.compile(r"(?<=\.experts\.)(\d{1,9})\.")


class PlannedTensor(Struct, frozen=True):
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]  # in its stored type: see `as_floats`


def plan_tensors(folder: Path, architecture: Architecture, elsewhere: tuple[str, ...] = ()) -> dict[str, PlannedTensor]:
    """By their GGUF names. Those whose stored names start with one of `elsewhere` go into another file."""
    family = next(family for family, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.family)
    checkpoint = _language_tensors(folder, architecture)
    has_head = any(architecture.place_head(name) != name for name in checkpoint)
    usual_names = gguf.get_tensor_name_map(family, architecture.layers + has_head)
    tensors = {name: _plan(values.copy) for name, values in architecture.extra_tensors().items()}
    stacks: dict[str, dict[int, StoredTensor]] = {}
    for stored_name, stored in checkpoint.items():
        if stored_name.startswith(elsewhere) or (usual_name := architecture.usual_name(stored_name)) is None:
            continue
        plain_name = _WRAPPER.sub("", _EXPERT.sub("", architecture.place_head(usual_name)))
        names = _gguf_names(plain_name, architecture, usual_names)
        if not names:
            raise Unsupported(f"{stored.path} holds {stored_name}, which has no place in {architecture.family}.")
        if expert := _EXPERT.search(stored_name):
            stacks.setdefault(names[0], {})[int(expert[1])] = stored
        else:
            tensors |= {name: _plan(partial(_read_part, architecture, stored, names, name)) for name in names}
    tensors |= {name: _plan_stack(folder, name, experts) for name, experts in stacks.items()}

    if architecture.tie_word_embeddings and OUTPUT in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(OUTPUT))
    if architecture.tie_word_embeddings is False and OUTPUT not in tensors:
        raise BadModel(f"{folder} has no lm_head.weight, and config.json does not tie it to the embeddings.")
    if EMBEDDING not in tensors or tensors[EMBEDDING].shape[0] != architecture.vocab_size:
        raise BadModel(f"{folder} lacks embeddings for the {architecture.vocab_size} tokens that config.json declares.")
    return tensors


def _language_tensors(folder: Path, architecture: Architecture) -> dict[str, StoredTensor]:
    stored = list_tensors(folder, architecture.ignored_tensors)
    kept = {name: tensor for name, tensor in stored.items() if not _IMAGE_ENCODER.match(name)}
    if len(kept) < len(stored):
        log.warning("converting the language model alone, without its image encoder")
    return kept


def _gguf_names(stored_name: str, architecture: Architecture, usual_names: gguf.TensorNameMap) -> list[str]:
    layer = _LAYER.fullmatch(stored_name)
    if layer and (names := architecture.layer_names(layer[2])):
        return [f"blk.{layer[1]}.{name}" for name in names]
    for prefix in ("", "model.", "transformer."):  # a model saved without its head has no prefix on its names
        if name := usual_names.get_name(prefix + stored_name, (".weight", ".bias")):
            return [name]
    return []


def _plan(read: Callable[[], NDArray[Any]]) -> PlannedTensor:
    return PlannedTensor(read().shape, read)


def _read_part(architecture: Architecture, stored: StoredTensor, names: list[str], name: str) -> NDArray[Any]:
    values = stored.mapped()
    if len(names) > 1:
        if values.ndim < 2 or values.shape[-2] % len(names):
            raise BadModel(f"{stored.path}: a tensor of shape {stored.shape} cannot hold {' and '.join(names)}.")
        values = np.split(values, len(names), axis=-2)[names.index(name)]
    return architecture.rearrange(name, values)


def _plan_stack(folder: Path, name: str, experts: dict[int, StoredTensor]) -> PlannedTensor:
    if max(experts) != len(experts) - 1 or len({(stored.shape, stored.dtype) for stored in experts.values()}) > 1:
        raise BadModel(f"{folder}: the experts of {name} differ in shape or type, or some are missing.")
    shape = (len(experts), *experts[0].shape)
    return PlannedTensor(shape, lambda: np.stack([experts[number].mapped() for number in range(len(experts))]))
