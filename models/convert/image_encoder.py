"""The image encoder of SmolVLM and Idefics3: what its settings and tensors become in an mmproj file."""

import re
from pathlib import Path

from msgspec import Struct, field

from tokend.kernels.errors import Unsupported
from tokend.models.convert.checkpoint import list_tensors, read_config, read_json
from tokend.models.convert.config import Layers, Positive, Size, unsupported
from tokend.models.convert.tensors import PlannedTensor

TENSOR_PREFIXES = ("model.vision_model.", "model.connector.")

_MODEL_TYPES = ("idefics3", "smolvlm")
_LANCZOS = 1
_LAYER = re.compile(r"model\.vision_model\.encoder\.layers\.(\d{1,9})\.(.+)")
_NAMES = {
    "model.vision_model.embeddings.patch_embedding": "v.patch_embd",
    "model.vision_model.embeddings.position_embedding": "v.position_embd",
    "model.vision_model.post_layernorm": "v.post_ln",
    "model.connector.modality_projection.proj": "mm.model.fc",
}
_LAYER_NAMES = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
}


# The fields are those of the folder's JSON files, with the defaults that transformers gives them.
class _Vision(Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class _Config(Struct):
    hidden_size: Size  # the language model's
    vision_config: _Vision = field(default_factory=_Vision)
    scale_factor: Size = 2


class _Edge(Struct):
    longest_edge: Size


class _Preprocessor(Struct):
    size: _Edge = field(default_factory=lambda: _Edge(4 * 364))
    max_image_size: _Edge = field(default_factory=lambda: _Edge(364))
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: int = _LANCZOS
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    do_image_splitting: bool = True


class _Processor(Struct):
    image_processor: _Preprocessor | None = None


class _Identity(Struct):
    model_type: str


def has_image_encoder(folder: Path) -> bool:
    """One that can be converted."""
    return read_config(folder, _Identity, outer=True).model_type in _MODEL_TYPES


def encoder_metadata(folder: Path) -> dict[str, object]:
    config, pictures = read_config(folder, _Config), _read_preprocessor(folder)
    vision = config.vision_config
    if vision.hidden_act != "gelu_pytorch_tanh":
        raise unsupported(f"an image encoder with the activation {vision.hidden_act!r}", "gelu_pytorch_tanh")
    steps = pictures.do_resize, pictures.do_rescale, pictures.do_normalize, pictures.do_image_splitting
    if not all(steps) or (pictures.resample, pictures.max_image_size.longest_edge) != (_LANCZOS, vision.image_size):
        raise Unsupported(
            f"{folder} prepares pictures in a way that an mmproj file cannot state. tokend converts only a processor "
            f"that resizes them with Lanczos, splits them into tiles of {vision.image_size} and normalizes them."
        )
    settings = {
        "projection_dim": config.hidden_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "projector.scale_factor": config.scale_factor,
        "preproc_image_size": pictures.size.longest_edge,
        "image_mean": list(pictures.image_mean),
        "image_std": list(pictures.image_std),
    }
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in settings.items()},
    }


def encoder_tensors(folder: Path) -> dict[str, PlannedTensor]:
    """By their GGUF names."""
    tensors = {}
    for stored_name, stored in list_tensors(folder, ()).items():
        if stored_name.startswith(TENSOR_PREFIXES):
            stem, _, suffix = stored_name.rpartition(".")
            if (name := _gguf_stem(stem)) is None:
                raise Unsupported(f"{stored.path} holds {stored_name}, which has no place in idefics3.")
            tensors[f"{name}.{suffix}"] = PlannedTensor(stored.shape, stored.mapped)
    return tensors


def _gguf_stem(stem: str) -> str | None:
    layer = _LAYER.fullmatch(stem)
    return f"v.blk.{layer[1]}.{_LAYER_NAMES[layer[2]]}" if layer and layer[2] in _LAYER_NAMES else _NAMES.get(stem)


def _read_preprocessor(folder: Path) -> _Preprocessor:
    """transformers 5 keeps these settings within the processor's, where earlier versions gave them a file."""
    processor = read_json(folder / "processor_config.json", _Processor, optional=True)
    return processor.image_processor or read_json(folder / "preprocessor_config.json", _Preprocessor)
