"""A tiny model's logits according to transformers, given its weights with the converter's changes undone."""

import gguf
import numpy as np
import torch
import transformers
from tiny_models import VARIANTS, WINDOW

_LINEAR = {"rope_type": "linear", "factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _rope(base=1e4, **scaling):
    return {"rope_type": "default", "rope_theta": base} | scaling


def _gemma(**global_scaling):
    ropes = {"sliding_attention": _rope(1e3), "full_attention": _rope(1e6, **global_scaling)}
    return {"sliding_window": WINDOW, "final_logit_softcapping": 6.0, "rope_parameters": ropes}


def _gemma4(pairs):
    layers = ["sliding_attention", "full_attention"] * pairs
    sizes = {"head_dim": 32, "global_head_dim": 64, "layer_types": layers, "vocab_size_per_layer_input": 275}
    return _gemma(rope_type="proportional", partial_rotary_factor=0.25) | sizes


_QWEN35 = {
    "rope_parameters": _rope(1e5, partial_rotary_factor=0.25, mrope_section=[2, 1, 1]),
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_TWO_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.6, "attention_multiplier": 0.125, "logits_scaling": 2}

# Each variant in transformers' own terms, written out so that a misread key cannot cancel itself.
CONFIGS = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {
            "rope_parameters": _rope(5e5, **_LLAMA3, original_max_position_embeddings=64),
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "mistral": ("mistral", {"rope_parameters": _rope(**_LINEAR), "sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"rope_parameters": _rope(**_YARN), "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {"rope_parameters": _rope(1e6)}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", _TWO_EXPERTS | {"num_experts": 6, "norm_topk_prob": True}),
    "gpt-oss": (
        "gpt_oss",
        {
            "rope_parameters": _rope(1.5e5, **_YARN, truncate=False),
            "sliding_window": WINDOW,
            "intermediate_size": 64,
            "num_local_experts": 5,
            "num_experts_per_tok": 3,
        },
    ),
    "gemma3": ("gemma3_text", _gemma(**_LINEAR) | {"query_pre_attn_scalar": 32}),
    "gemma4": (
        "gemma4_text",
        _gemma4(2) | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _gemma4(1)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "qwen35": ("qwen3_5_text", _QWEN35),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _QWEN35
        | _TWO_EXPERTS
        | {"num_experts": 4, "shared_expert_intermediate_size": 32, "full_attention_interval": 2},
    ),
    "gpt2": ("gpt2", {"n_inner": 96}),
    "granite": ("granite", _GRANITE),
}

_ODD_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
}


def _read_tensors(path, blueprint):
    """With each fused tensor's parts under their own names too, and the experts' gates and ups stacked."""
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    q, kv = blueprint.heads * blueprint.head_size, blueprint.kv_heads * blueprint.head_size
    for name, array in list(tensors.items()):
        for fused, parts, cuts in [
            (".attn_qkv.", (".attn_q.", ".attn_k.", ".attn_v."), [q, q + kv]),
            (".attn_qkv_gate.", (".attn_qkv.", ".attn_gate."), [-blueprint.extra.get("ssm.inner_size", 0)]),
            (".ssm_beta_alpha.", (".ssm_beta.", ".ssm_alpha."), 2),
        ]:
            if fused in name:
                tensors |= zip([name.replace(fused, part) for part in parts], np.split(array, cuts), strict=True)
        if "ffn_gate_exps" in name:
            both = [array, tensors[name.replace("gate", "up")]]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(both, axis=1)
    return tensors


def _transposed(array, axis, *shape):
    """One axis, seen as a grid of `shape`, with the grid's last two axes but one swapped."""
    grid = np.moveaxis(array, axis, 0)
    return np.moveaxis(grid.reshape(*shape, -1).swapaxes(-3, -2).reshape(grid.shape), 0, axis)


def _undo_conversion(name, array, blueprint):
    family = blueprint.architecture
    if family in ("llama", "granite") and (".attn_q." in name or ".attn_k." in name):
        return _transposed(array, 0, len(array) // blueprint.head_size, blueprint.head_size // 2, 2)
    if family == "gpt2" and name.startswith("blk."):
        return array.T
    if family == "gpt-oss" and "_exps" in name:
        array = _transposed(array, 1, 2, blueprint.expert_inner) if "gate_up" in name else array
        return array.swapaxes(1, 2) if array.ndim == 3 else array
    if family.startswith(("gemma3", "qwen35")) and name.endswith("norm.weight") and "ssm" not in name:
        return array - 1
    if any(part in name for part in (".ssm_", ".attn_qkv.", ".attn_gate.")) and "norm" not in name:
        # transformers keeps the value heads of one key head together.
        keys, values = blueprint.extra["ssm.group_count"], blueprint.extra["ssm.time_step_rank"]
        array = np.log(-array) if name.endswith("ssm_a") else array
        if "ssm_out" in name:
            return _transposed(array, 1, values // keys, keys)
        first = 2 * keys * blueprint.extra["ssm.state_size"] if "qkv" in name or "conv1d" in name else 0
        return np.concatenate([array[:first], _transposed(array[first:], 0, values // keys, keys)])
    return array


def transformers_logits(path, variant, tokens, **changes):
    """A row for each token. `changes` go to the variant's configuration."""
    b, (model_type, settings) = VARIANTS[variant], CONFIGS[variant]
    sizes = {"vocab_size": b.vocab, "hidden_size": b.width, "intermediate_size": b.inner, "head_dim": b.head_size}
    sizes |= {"num_hidden_layers": b.layers, "num_attention_heads": b.heads, "num_key_value_heads": b.kv_heads}
    sizes |= {"max_position_embeddings": b.context, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == b.architecture)
    names, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), _read_tensors(path, b)
    for key, parameter in model.state_dict().items():
        odd = [f"blk.{key.split('.')[2]}.{name}" for end, name in _ODD_NAMES.items() if key.endswith(end)]
        name = odd[0] if odd else names.get_name(key, try_suffixes=(".weight", ".bias"))
        assert name in tensors, f"the file has nothing for {key}"
        parameter.copy_(torch.tensor(_undo_conversion(name, tensors[name], b)).reshape(parameter.shape))
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
