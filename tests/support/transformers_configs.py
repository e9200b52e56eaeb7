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
_QWEN3NEXT = _QWEN35 | _TWO_EXPERTS | {"rope_parameters": _rope(1e5, partial_rotary_factor=0.25), "num_experts": 4}
_QWEN3NEXT |= {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
_LFM2 = {"block_auto_adjust_ff_dim": False, "rope_parameters": _rope(1e6)}
_GRANITE_HYBRID = _GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 32}
_NEMOTRON_MOE = _NEMOTRON | _TWO_EXPERTS | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
_NEMOTRON_MOE |= {"n_routed_experts": 6, "moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5}
_DEEPSEEK = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24, "head_dim": 16}
_DEEPSEEK |= {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_MISTRAL_ROPE = _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.2)
_MISTRAL_ROPE |= {"original_max_position_embeddings": 16}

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
    "mistral3": ("ministral3", {"rope_parameters": _MISTRAL_ROPE}),
    "qwen3next": ("qwen3_next", _QWEN3NEXT),
    "qwen3next-first": ("qwen3_next", _QWEN3NEXT),
    "lfm2": ("lfm2", _LFM2 | {"layer_types": ["conv", "full_attention", "conv"]}),
    "lfm2moe": (
        "lfm2_moe",
        _LFM2 | _TWO_EXPERTS | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1, "num_experts": 6},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 96,
        },
    ),
    "granitehybrid-moe": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | {
            "layer_types": ["full_attention", "linear_attention"],
            "num_local_experts": 4,
            "shared_intermediate_size": 32,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    ),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron-super": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "deepseek2": (
        "deepseek_v3",
        _DEEPSEEK
        | {"rope_parameters": _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0), "q_lora_rank": 32}
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    ),
    "mistral-large": (
        "mistral4",
        _DEEPSEEK
        | {"rope_parameters": _MISTRAL_ROPE | {"partial_rotary_factor": 1 / 3}, "head_dim": 48, "q_lora_rank": 32}
        | {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5},
    ),
    "deepseek2-lite": (
        "deepseek_v2",
        _DEEPSEEK
        | {"rope_parameters": _rope(**_YARN, mscale=0.707, mscale_all_dim=0.707), "q_lora_rank": None}
        | {"n_routed_experts": 8, "n_shared_experts": 2},
    ),
}
