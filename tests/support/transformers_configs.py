"""Each tiny model in transformers' own terms, written out so that a misread key cannot cancel itself."""

from tiny_models import LONGROPE, WINDOW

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
_QWEN3VL = {"rope_parameters": _rope(5e6, mrope_section=[6, 5, 5], mrope_interleaved=True)}
_LONGROPE = {"rope_type": "longrope", "short_factor": list(LONGROPE[0]), "long_factor": list(LONGROPE[1])}

# By variant: the model type, and what its configuration has besides the blueprint's sizes.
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
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # transformers chooses LongRoPE's factors by the input's length, so for the long ones its threshold is lowered.
    "phi3": (
        "phi3",
        {
            "rope_parameters": _rope(**_LONGROPE, partial_rotary_factor=0.75, attention_factor=1.5**0.5),
            "original_max_position_embeddings": 4,
        },
    ),
    "phi3-4k": ("phi3", {"sliding_window": WINDOW}),
    "smollm3": ("smollm3", {"rope_parameters": _rope(), "no_rope_layers": [0, 1]}),
    "qwen3vl": ("qwen3_vl_text", _QWEN3VL),
    "qwen3vlmoe": ("qwen3_vl_moe_text", _QWEN3VL | _TWO_EXPERTS | {"num_experts": 4}),
    "muse-glimmer": (
        "muse_glimmer_text",
        {
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"],
            "final_logit_softcapping": 3.0,
            "output_multiplier": 0.7,
            "qk_scale_factor": 1.5,
        },
    ),
}
