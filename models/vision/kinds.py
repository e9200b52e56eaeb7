"""The kinds of image encoder that tokend runs, and whether one is for a given model. It reads only headers."""

import reprlib

from msgspec import Struct

from tokend.kernels.errors import BadModel, ModelMismatch, Unsupported
from tokend.models.gguf_file import GGUFFile


class Kind(Struct, frozen=True):
    module: str  # of its adapter, in this package
    families: tuple[str, ...]  # the architectures of the language models that it feeds
    output: str  # its last matrix, which is as wide as the language model
    output_axis: int = 0


# By the file's projector type.
KINDS = {
    "idefics3": Kind("idefics3", ("llama",), "mm.model.fc.weight"),
    "gemma3": Kind("gemma3", ("gemma3",), "mm.input_projection.weight", output_axis=-1),
    "gemma4v": Kind("gemma4", ("gemma4",), "mm.input_projection.weight"),
    "gemma4uv": Kind("gemma4_unified", ("gemma4",), "mm.input_projection.weight"),
    "qwen3vl_merger": Kind("qwen3vl", ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "mm.2.weight"),
}
FAMILIES = sorted({family for kind in KINDS.values() for family in kind.families})


def check_projector(mmproj: GGUFFile, model: GGUFFile) -> Kind:
    """Refuses a file that is no image encoder, is of an unknown kind, or is plainly for another model."""
    keys = mmproj.metadata
    if keys.get("general.architecture") != "clip":
        raise BadModel(f"{mmproj.path} is not an mmproj file. Give the one that is published with the model.")
    if not keys.get("clip.has_vision_encoder"):
        raise Unsupported(f"{mmproj.path} holds no image encoder, and tokend runs no other kind.")
    name = keys.get("clip.vision.projector_type") or keys.get("clip.projector_type")
    if not isinstance(name, str) or name not in KINDS:
        raise Unsupported(
            f"{mmproj.path}: the projector type {reprlib.repr(name)} has no adapter; tokend runs {', '.join(KINDS)}."
        )
    kind, family = KINDS[name], model.metadata.get("general.architecture")
    if family not in kind.families:
        raise mismatch(mmproj, model, f"it feeds {' or '.join(kind.families)}, and the model is {reprlib.repr(family)}")
    output, width = mmproj.tensors.get(kind.output), model.metadata.get(f"{family}.embedding_length")
    if output and output.shape[kind.output_axis] != width:
        raise mismatch(
            mmproj, model, f"its rows have {output.shape[kind.output_axis]} columns, and the model's {width}"
        )
    return kind


def mismatch(mmproj: GGUFFile, model: GGUFFile, reason: str) -> ModelMismatch:
    return ModelMismatch(
        f"{mmproj.path} is the image encoder of another model than {model.path}: {reason}. "
        "Give the mmproj file that is published with the model."
    )
