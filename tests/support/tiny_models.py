"""Tiny GGUF models of every family, made from a seed in milliseconds.

Tokens 0 to 255 are the bytes; then come a few merges, and the ChatML and fill-in-the-middle tokens in `CONTROL`.
"""

import zlib

import gguf
import numpy as np
from blueprints import CONTROL, VOCAB, Blueprint, is_quantized, start_file
from msgspec.structs import replace

from tokend.kernels.weights import Weight

__all__ = ["CONTROL", "FAMILIES", "LONGROPE", "VARIANTS", "VOCAB", "WINDOW", "write_tiny_model"]

WINDOW = 20
_QKV = ("attn_q", "attn_k", "attn_v")
_WINDOWED = {"attention.sliding_window": WINDOW}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 512}
_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
_GEMMA = _WINDOWED | {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e3, "final_logit_softcapping": 6.0}
_GEMMA4 = _GEMMA | {
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "rope.dimension_count": 64,
    "rope.dimension_count_swa": 32,
}
_QUARTER_TURNED = (1.0,) * 8 + (1e30,) * 24
_QWEN35 = {
    "rope.freq_base": 1e5,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 64,
}
_GRANITE = {"embedding_scale": 12.0, "residual_scale": 0.6, "attention.scale": 0.125, "logit_scale": 2.0}
_QWEN3VL = {"rope.freq_base": 5e6, "rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 2}
_UNSTATED_HEAD_SIZE = {"attention.key_length": None, "attention.value_length": None}
LONGROPE = (1.0, 1.1, 1.2, 1.4, 1.7, 2.0), (1.1, 1.5, 3.0, 8.0, 20.0, 40.0)
_QWEN3NEXT = _QWEN35 | {"rope.dimension_sections": None, "full_attention_interval": 2}
_LFM2 = {"shortconv.l_cache": 3, "rope.freq_base": 1e6} | _UNSTATED_HEAD_SIZE
_MAMBA2 = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 8, "ssm.inner_size": 128}
_GRANITE_HYBRID = _GRANITE | _MAMBA2 | {"ssm.group_count": 1, "rope.scaling.finetuned": False}
_NEMOTRON = _MAMBA2 | {"ssm.group_count": 2, "rope.dimension_count": 16, "rope.scaling.finetuned": False}
_NEMOTRON |= {"attention.head_count_kv": [0, 0, 2, 0], "feed_forward_length": [0, 96, 0, 96]}
_NEMOTRON_MOE = _NEMOTRON | {"expert_weights_norm": True, "expert_weights_scale": 2.5, "expert_group_count": 1}
_DEEPSEEK = _YARN | {"attention.kv_lora_rank": 64, "rope.dimension_count": 16, "leading_dense_block_count": 1}
_DEEPSEEK3 = _DEEPSEEK | {
    "attention.q_lora_rank": 32,
    "attention.key_length": 80,
    "attention.value_length": 64,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 24,
    "rope.scaling.yarn_log_multiplier": 0.1,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_group_count": 4,
    "expert_group_used_count": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
_SHARED_EXPERT = {"expert_shared_feed_forward_length": 32}


def llama3_factors(head_size, base, factor, trained):
    """Llama 3.1 slows long waves by `factor`, keeps short ones, and blends those that turn 1 to 4 times in training."""
    turns = trained * base ** -(np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    return tuple(1 / (kept + (1 - kept) / factor))


# A committed snapshot file is bound to the bytes of "llama" at seed 0.
_FAMILIES = {
    "llama": Blueprint("llama"),
    "qwen2": Blueprint("qwen2", head_size=16, tied=True, biased=_QKV, extra={"rope.freq_base": 1e6}),
    "qwen3": Blueprint("qwen3", layers=3),
    "qwen3moe": Blueprint("qwen3moe", experts=6, experts_used=2),
    "gpt-oss": Blueprint(
        "gpt-oss",
        experts=5,
        experts_used=3,
        biased=("attn_", "ffn_"),
        extra=_WINDOWED | _YARN | {"rope.freq_base": 1.5e5, "rope.scaling.yarn_truncate": False},
    ),
    "gemma3": Blueprint("gemma3", layers=6, tied=True, extra=_GEMMA | _LINEAR),
    "gemma4": Blueprint(
        "gemma4",
        layers=4,
        head_size=64,
        tied=True,
        rope_factors=_QUARTER_TURNED,
        extra=_GEMMA4
        | {
            "attention.sliding_window_pattern": [True, False, True, False],
            "attention.shared_kv_layers": 2,
            "feed_forward_length": [96, 96, 192, 192],
            "embedding_length_per_layer_input": 32,
        },
    ),
    "gemma4-moe": Blueprint(
        "gemma4",
        head_size=64,
        experts=4,
        experts_used=2,
        tied=True,
        fused=True,
        rope_factors=_QUARTER_TURNED,
        extra=_GEMMA4
        | {
            "attention.sliding_window_pattern": [True, False],
            "attention.shared_kv_layers": 0,
            "attention.head_count_kv": [2, 1],
            "embedding_length_per_layer_input": 0,
        },
    ),
    "qwen35": Blueprint("qwen35", layers=4, fused=True, extra=_QWEN35 | {"full_attention_interval": 4}),
    "qwen35moe": Blueprint(
        "qwen35moe",
        experts=4,
        experts_used=2,
        extra=_QWEN35 | _SHARED_EXPERT | {"full_attention_interval": 2},
    ),
    "gpt2": Blueprint("gpt2", kv_heads=4, head_size=16, tied=True, fused=True, biased=("attn_", "ffn_", "output_norm")),
    "granite": Blueprint("granite", head_size=16, tied=True, extra=_GRANITE | {"attention.head_count_kv": [2, 2]}),
    "phi3": Blueprint(
        "phi3",
        head_size=16,
        fused=True,
        longrope=LONGROPE,
        extra=_UNSTATED_HEAD_SIZE
        | {
            "rope.dimension_count": 12,
            "rope.scaling.original_context_length": 256,
            "rope.scaling.attn_factor": 1.5**0.5,
            "attention.sliding_window": 262144,
        },
    ),
    "smollm3": Blueprint("smollm3", tied=True, extra={"attention.rope_pattern": [False, True]}),
    "qwen3vl": Blueprint("qwen3vl", extra=_QWEN3VL),
    "muse-glimmer": Blueprint(
        "muse-glimmer",
        extra=_WINDOWED
        | {"attention.sliding_window_pattern": [True, False], "final_logit_softcapping": 3.0, "logit_scale": 0.7},
    ),
    "mistral3": Blueprint(
        "mistral3",
        extra=_YARN
        | {
            "rope.scaling.original_context_length": 16,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.2,
        },
    ),
    "qwen3next": Blueprint("qwen3next", experts=4, experts_used=2, extra=_QWEN3NEXT | _SHARED_EXPERT),
    "lfm2": Blueprint("lfm2", layers=3, head_size=16, tied=True, extra=_LFM2 | {"attention.head_count_kv": [0, 2, 0]}),
    "lfm2moe": Blueprint(
        "lfm2moe",
        head_size=16,
        experts=6,
        experts_used=2,
        extra=_LFM2 | {"attention.head_count_kv": [2, 0], "leading_dense_block_count": 1, "expert_gating_func": 2},
    ),
    "granitehybrid": Blueprint(
        "granitehybrid", head_size=16, tied=True, extra=_GRANITE_HYBRID | {"attention.head_count_kv": [0, 2]}
    ),
    "granitehybrid-moe": Blueprint(
        "granitehybrid",
        head_size=16,
        experts=4,
        experts_used=2,
        expert_inner=96,
        extra=_GRANITE_HYBRID | _SHARED_EXPERT | {"attention.head_count_kv": [2, 0]},
    ),
    "nemotron_h": Blueprint("nemotron_h", layers=4, extra=_NEMOTRON),
    "nemotron_h_moe": Blueprint(
        "nemotron_h_moe", layers=4, experts=6, experts_used=2, extra=_NEMOTRON_MOE | _SHARED_EXPERT
    ),
    "deepseek2": Blueprint("deepseek2", kv_heads=1, experts=12, experts_used=3, expert_inner=32, extra=_DEEPSEEK3),
}
FAMILIES = list(_FAMILIES)  # every adapter's class, and every kind of layer
VARIANTS = _FAMILIES | {
    "llama3": Blueprint(
        "llama",
        tied=True,
        biased=(*_QKV, "attn_output", "ffn_"),
        rope_factors=llama3_factors(32, 5e5, 8, 64),
        extra={"rope.freq_base": 5e5},
    ),
    "mistral": Blueprint("llama", fused=True, extra=_WINDOWED | _LINEAR),
    "mixtral": Blueprint("llama", experts=4, experts_used=2, expert_inner=96, extra=_YARN),
    "granitemoe": Blueprint("granitemoe", head_size=16, experts=4, experts_used=2, expert_inner=96, extra=_GRANITE),
    "qwen3vlmoe": Blueprint("qwen3vlmoe", experts=4, experts_used=2, extra=_QWEN3VL),
    "phi3-4k": Blueprint("phi3", head_size=16, fused=True, extra=_UNSTATED_HEAD_SIZE | _WINDOWED),
    "qwen3next-first": replace(_FAMILIES["qwen3next"], fused=True),
    "nemotron-super": replace(
        _FAMILIES["nemotron_h_moe"], extra=_NEMOTRON_MOE | _SHARED_EXPERT | {"moe_latent_size": 32}
    ),
    "mistral-large": replace(
        _FAMILIES["deepseek2"],
        extra=_DEEPSEEK3
        | {"expert_gating_func": 1, "expert_group_count": 1, "expert_group_used_count": 1}
        | {"attention.temperature_scale": 0.2, "attention.temperature_length": 16}
        | {"rope.scaling.original_context_length": 16},
    ),
    "deepseek2-lite": Blueprint(
        "deepseek2",
        kv_heads=4,
        head_size=48,
        experts=8,
        experts_used=3,
        expert_inner=32,
        extra=_DEEPSEEK
        | {"attention.value_length": 24, "rope.scaling.yarn_log_multiplier": 0.0707, "expert_shared_count": 2},
    ),
}


def tiny_values(name, shape, seed):
    """Scaled so that attention is sharp, every layer matters, and the logits spread over a few units."""
    # RandomState's streams are frozen, where Generator's may change with numpy's version.
    noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if name.endswith("ssm_a"):
        return -np.exp(noise - 3)
    if name.endswith((".bias", "attn_sinks.weight")):
        return noise * (1 if "sinks" in name else 0.3)
    if name.startswith(("token_embd.", "output.", "position_embd")):
        return noise * 0.5 / shape[-1] ** 0.5
    if (len(shape) == 1 and "gate_inp_shexp" not in name) or name.endswith(("ssm_d", "ssm_norm.weight")):
        return (1 + 0.2 * noise) * (4 if name in ("output_norm.weight", "token_embd_norm.weight") else 1)
    return noise * (1.5 if "attn_q" in name or "attn_k" in name else 1) / shape[-1] ** 0.5


def write_tiny_model(path, variant, *, seed=0, kind="F16", metadata=None, tensors=None, **sizes):
    """`kind` is any weight type that the gguf package can write, and `sizes` are fields of `Blueprint`.

    `metadata` (by whole key) and `tensors` (arrays or `Weight`s by name) replace or add entries; None removes one.
    """
    blueprint = replace(VARIANTS[variant], **sizes)
    arrays = {name: tiny_values(name, shape, seed) for name, shape in blueprint.shapes().items()}
    if blueprint.architecture == "muse-glimmer":  # its checkpoints have no weights for these norms, only a scale
        for name in [name for name in arrays if name.endswith(("q_norm.weight", "k_norm.weight"))]:
            arrays[name] = np.full(blueprint.head_size, 1.5 if "q_norm" in name else 1.0)
    arrays |= {f"{name}.weight": np.array(factors) for name, factors in blueprint.factors().items()}
    writer = start_file(path, blueprint, f"tiny-{variant}", metadata)
    for name, array in (arrays | (tensors or {})).items():
        if isinstance(array, Weight):
            writer.add_tensor(name, array.data, raw_dtype=gguf.GGMLQuantizationType(array.type))
        elif array is not None:
            stored = gguf.GGMLQuantizationType[kind if is_quantized(name, array.shape) else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(array.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
