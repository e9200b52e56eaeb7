"""Finds the file that holds a model's head, and loads it. A model without one imports nothing more."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokend.models.companions import ASSISTANT, heads_beside, is_head
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.load import Model, adapter_class

if TYPE_CHECKING:
    from tokend.models.heads.head import Head


def find_head(model: Model) -> GGUFFile | None:
    """The model's own file if it has a head, or else a head's file beside it. Nothing is downloaded."""
    if model.family != "gemma4" and adapter_class(model.family).prediction_layer is Adapter.prediction_layer:
        return None
    block = f"blk.{len(model.graph.layers)}."
    if any(name.startswith(block) for name in model.file.tensors):
        return model.file
    return next(filter(is_head, map(open_gguf, heads_beside(str(model.file.path)))), None)


def load_head(file: GGUFFile, model: Model) -> Head:
    """`file` is the model's own, or one for which `is_head` holds."""
    from tokend.models.heads.gemma4_assistant import load_assistant
    from tokend.models.heads.nextn import load_nextn

    return (load_assistant if file.metadata.get("general.architecture") == ASSISTANT else load_nextn)(file, model)
