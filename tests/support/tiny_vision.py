"""Tiny models that see images, each with an mmproj file in the layout of llama.cpp's converter, made from a seed."""

import gguf
import numpy as np
from blueprints import VOCAB, _tokenizer
from msgspec import Struct
from msgspec.structs import replace
from tiny_models import tiny_values, write_tiny_model
from vocabularies import finish


class Seeing(Struct, frozen=True):
    projector: str
    variant: str  # of the language model
    tokens: tuple[str, ...]  # control tokens, after the usual ones
    written: str  # by the chat template, for an image
    merge: int = 2
    patch: int = 8
    side: int = 32
    width: int = 48
    heads: int = 2
    inner: int = 72
    layers: int = 2
    deepstack: tuple[int, ...] = ()
    clipped: bool = False  # as in Gemma 4 E2B; the larger ones are standardized instead
    text_width: int = 64


_IDEFICS = ("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>")
_GEMMA3 = ("<start_of_image>", "<end_of_image>", "<image_soft_token>")
_GEMMA4 = ("<|image>", "<image|>", "<|image|>")
_QWEN = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
KINDS = {
    "idefics3": Seeing("idefics3", "llama", _IDEFICS, "<image>", patch=7, side=30),
    "gemma3": Seeing("gemma3", "gemma3", _GEMMA3, _GEMMA3[0], merge=4, patch=4, side=96),
    "gemma4": Seeing("gemma4v", "gemma4-moe", _GEMMA4, _GEMMA4[2], merge=3, patch=4),
    "gemma4-edge": Seeing("gemma4v", "gemma4", _GEMMA4, _GEMMA4[2], merge=3, patch=4, clipped=True, text_width=1536),
    "qwen35": Seeing("qwen3vl_merger", "qwen35", _QWEN, "".join(_QWEN), side=40),
    "qwen3vl": Seeing("qwen3vl_merger", "qwen3vl", _QWEN, "".join(_QWEN), layers=3, deepstack=(0, 1)),
    "qwen3vlmoe": Seeing("qwen3vl_merger", "qwen3vlmoe", _QWEN, "".join(_QWEN), layers=3, deepstack=(1, 2)),
}
GEMMA4_POSITIONS = 840
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_seeing_model(folder, kind, *, keys=None, write=write_tiny_model, **options):
    """The paths of the model and its mmproj, which lie side by side.

    `keys` replace the model's metadata, and `options` go to `write_mmproj`.
    """
    seeing = KINDS[kind]
    vocab = VOCAB + len(seeing.tokens)
    usual = _tokenizer(VOCAB)
    metadata = {
        "tokenizer.ggml.tokens": [*usual["tokenizer.ggml.tokens"], *seeing.tokens],
        "tokenizer.ggml.token_type": usual["tokenizer.ggml.token_type"] + [3] * len(seeing.tokens),
        "tokenizer.chat_template": _TEMPLATE.replace("IMAGE", seeing.written),
        **(keys or {}),
    }
    sizes = {"vocab": vocab, "width": seeing.text_width}
    model = write(folder / f"{kind}.gguf", seeing.variant, metadata=metadata, **sizes)
    return model, write_mmproj(folder / f"{kind}.mmproj.gguf", kind, **options)


def write_mmproj(path, kind, *, seed=0, weights="F16", metadata=None, tensors=None, **sizes):
    """`metadata` (by whole key) and `tensors` replace or add entries; None removes one. `sizes` are `Seeing`'s."""
    seeing = replace(KINDS[kind], **sizes)
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in (_metadata(seeing) | (metadata or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arrays = {name: _values(name, shape, seed) for name, shape in _shapes(seeing).items()}
    for name, array in (arrays | (tensors or {})).items():
        if array is not None:
            is_matrix = array.ndim == 2 and "position_embd" not in name
            whole_blocks = weights != "Q8_0" or array.shape[-1] % 32 == 0
            stored = gguf.GGMLQuantizationType[(weights if whole_blocks else "F16") if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(array.astype(np.float32), stored), raw_dtype=stored)
    finish(writer)
    return path


def _metadata(s):
    gemma4, qwen = s.projector == "gemma4v", s.projector == "qwen3vl_merger"
    vision = {
        "projection_dim": s.text_width,
        "image_size": s.side,
        "patch_size": s.patch,
        "embedding_length": s.width,
        "feed_forward_length": s.inner,
        "block_count": s.layers,
        "attention.head_count": s.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.0] * 3 if gemma4 else [0.4, 0.5, 0.6],
        "image_std": [1.0] * 3 if gemma4 else [0.5, 0.4, 0.3],
        "projector_type": s.projector if gemma4 else None,
        "projector.scale_factor": s.merge if s.projector == "idefics3" else None,
        "preproc_image_size": 3 * s.side if s.projector == "idefics3" else None,
        "spatial_merge_size": s.merge if qwen else None,
        "is_deepstack_layers": [index in s.deepstack for index in range(s.layers)] if qwen else None,
    }
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.projector_type": None if gemma4 else s.projector,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }


def _shapes(s):
    width, merged = s.width, s.width * s.merge**2
    square = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (width, width))
    layer = {"ln1": (width,), "ln2": (width,), "ffn_up": (s.inner, width), "ffn_down": (width, s.inner)}
    whole = {"v.patch_embd": (width, 3, s.patch, s.patch)}
    bare = {"v.position_embd.weight": ((s.side // s.patch) ** 2, width)}
    if s.projector == "gemma4v":
        layer |= square | {"ffn_gate": (s.inner, width), "attn_post_norm": (width,), "ffn_post_norm": (width,)}
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (width // s.heads,))
        whole |= {"mm.input_projection": (s.text_width, width), "v.position_embd": (2, GEMMA4_POSITIONS, width)}
        bare = {} if s.clipped else {"v.std_bias": (width,), "v.std_scale": (width,)}
    elif s.projector == "qwen3vl_merger":
        layer |= {"attn_qkv": (3 * width, width), "attn_out": (width, width)}
        whole |= {"v.post_ln": (width,), "mm.0": (merged, merged), "mm.2": (s.text_width, merged)}
        merger = {"norm": (merged,), "fc1": (merged, merged), "fc2": (s.text_width, merged)}
        whole |= {f"v.deepstack.{index}.{name}": shape for index in s.deepstack for name, shape in merger.items()}
        bare["v.patch_embd.weight.1"] = whole["v.patch_embd"]
    else:
        layer |= square
        whole["v.post_ln"] = (width,)
        gemma3 = {"mm.input_projection.weight": (width, s.text_width), "mm.soft_emb_norm.weight": (width,)}
        bare |= gemma3 if s.projector == "gemma3" else {"mm.model.fc.weight": (s.text_width, merged)}
    whole |= {f"v.blk.{index}.{name}": shape for index in range(s.layers) for name, shape in layer.items()}
    for name, shape in whole.items():
        bare[f"{name}.weight"] = shape
        if s.projector != "gemma4v":
            bare[f"{name}.bias"] = shape[:1]
        if s.clipped and name.startswith("v.blk.") and len(shape) == 2:
            bare |= {f"{name}.{side}_{end}": (1,) for side in ("input", "output") for end in ("min", "max")}
    return bare


def _values(name, shape, seed):
    values = tiny_values(name, shape, seed)
    if name.endswith(("_min", "_max")):
        return values * (1.5 if name.endswith("_max") else -1.5)
    if "position_embd" in name:
        return values * shape[-1] ** 0.5
    if "patch_embd.weight" in name:
        return values / (3 * shape[-1]) ** 0.5
    return values * 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else values
