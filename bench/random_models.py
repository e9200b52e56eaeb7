"""Random-weight GGUF models of real width, which llama.cpp loads too. They need no network.

usage: python bench/random_models.py SHAPE KIND [LAYERS]     (prints the path)

Their tokenizer has only a few merges, padded to the real vocabulary's size: they are for timing tokens, not text.
"""

import math
import os
import sys
from pathlib import Path
from typing import cast

import gguf
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokend.kernels.weights import WeightType
from tokend.models.cache import cache_folder

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
from blueprints import Blueprint, Shape, is_quantized, start_file
from family_shapes import FAMILY_SHAPES as FAMILY_SHAPES
from random_weights import random_weight

_LLAMA3 = Blueprint("llama", heads=32, kv_heads=8, vocab=128256, context=131072, extra={"rope.freq_base": 5e5})
SHAPES = {
    "llama-1B": replace(_LLAMA3, layers=16, width=2048, inner=8192, head_size=64, tied=True),
    "llama-8B": replace(_LLAMA3, layers=32, width=4096, inner=14336, head_size=128),
    # SmolLM2-135M, with a longer context
    "llama-135M": replace(
        _LLAMA3, layers=30, width=576, inner=1536, heads=9, kv_heads=3, head_size=64, vocab=49152, tied=True
    ),
    "tiny": Blueprint(
        "llama", layers=1, width=64, inner=64, heads=1, kv_heads=1, head_size=64, vocab=512, context=4096
    ),
    # gpt-oss-20b
    "gpt-oss": Blueprint(
        "gpt-oss",
        layers=24,
        width=2880,
        inner=2880,
        heads=64,
        kv_heads=8,
        head_size=64,
        vocab=201088,
        context=131072,
        experts=32,
        experts_used=4,
        expert_inner=2880,
        biased=("attn_", "ffn_"),
        extra={
            "attention.sliding_window": 128,
            "rope.freq_base": 1.5e5,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
    # Qwen3.5-4B
    "qwen35": Blueprint(
        "qwen35",
        layers=32,
        width=2560,
        inner=9216,
        heads=16,
        kv_heads=4,
        head_size=256,
        vocab=248320,
        context=262144,
        tied=True,
        extra={
            "full_attention_interval": 4,
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
    **FAMILY_SHAPES,
}
# With its prediction head, which the layers count.
SHAPES["qwen35-mtp"] = replace(SHAPES["qwen35"], layers=33, extra=SHAPES["qwen35"].extra | {"nextn_predict_layers": 1})
KINDS = ["Q4_K_M", *(kind.name for kind in WeightType)]
_SLAB_ROWS = 4096  # made at a time, to bound memory
# What llama.cpp's mixes use for a matrix whose width is not a multiple of 256.
_NARROW_TYPES = {WeightType.Q4_K: WeightType.Q5_0, WeightType.Q5_K: WeightType.Q5_1, WeightType.Q6_K: WeightType.Q8_0}


def random_model(shape: str, kind: str, layers: int | None = None) -> Path:
    """Written once, into the user's cache. With experts, "MXFP4" is the usual mix: Q8_0 for all but the experts."""
    if shape not in SHAPES or kind not in KINDS:
        raise ValueError(f"there is no {shape} in {kind}: the shapes are {list(SHAPES)}, and the kinds {KINDS}")
    blueprint = SHAPES[shape] if layers is None else replace(SHAPES[shape], layers=layers)
    path = cache_folder() / "random-models" / f"{shape}-{blueprint.layers}L-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            _write(partial, blueprint, kind, path.stem)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def _write(path: Path, blueprint: Blueprint, kind: str, name: str) -> None:
    shapes = blueprint.shapes()
    types = {tensor: _weight_type(blueprint, kind, tensor, shape) for tensor, shape in shapes.items()}
    writer = start_file(path, blueprint, name)
    for tensor, shape in shapes.items():
        stored = types[tensor]
        if shape[-1] % stored.block_weights:
            raise ValueError(f"{name}: {stored.name} cannot hold the {shape[-1]} columns of {tensor}")
        size = math.prod(shape) // stored.block_weights * stored.block_bytes
        number = cast("gguf.GGMLQuantizationType", stored)  # which lacks some of the types
        writer.add_tensor_info(tensor, shape, np.dtype(np.float32), size, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for tensor, shape in shapes.items():
        writer.write_tensor_data(_values(rng, tensor, shape, types[tensor]))
    writer.close()


def _weight_type(blueprint: Blueprint, kind: str, name: str, shape: Shape) -> WeightType:
    if not is_quantized(name, shape):
        return WeightType.F32
    if kind == "MXFP4" and blueprint.experts:
        return WeightType.MXFP4 if "_exps" in name else WeightType.Q8_0
    if kind != "Q4_K_M":
        return WeightType[kind]
    mixed = _q4_k_m_type(blueprint, name)
    return _NARROW_TYPES[mixed] if shape[-1] % mixed.block_weights else mixed


def _q4_k_m_type(blueprint: Blueprint, name: str) -> WeightType:
    """llama.cpp's mix spends more bits on the output matrix, and on two matrices in half of the layers."""
    if name == ("token_embd.weight" if blueprint.tied else "output.weight"):
        return WeightType.Q6_K
    if ".attn_v." in name or ".ffn_down" in name:
        index, eighth = int(name.split(".")[1]), blueprint.layers // 8
        if not eighth <= index < 7 * blueprint.layers // 8 or (index - eighth) % 3 == 2:
            return WeightType.Q6_K
    return WeightType.Q5_K if ".attn_qkv." in name else WeightType.Q4_K


def _values(rng: np.random.Generator, name: str, shape: Shape, kind: WeightType) -> NDArray[np.generic]:
    # Biases are zero, or they would send every token to the same experts.
    if name.endswith((".bias", "ssm_a", "ssm_d", "ssm_norm.weight")) or len(shape) == 1:
        return np.full(shape, 0 if name.endswith(".bias") else -0.1 if name.endswith("ssm_a") else 1, np.float32)
    rows = math.prod(shape[:-1])
    slabs = [min(_SLAB_ROWS, rows - start) for start in range(0, rows, _SLAB_ROWS)]
    return np.concatenate([random_weight(rng, kind, count, shape[-1]).data for count in slabs])


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    print(random_model(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
