"""Hybrid and latent-attention models at their real widths, with a few layers of each kind."""

from blueprints import Blueprint

_NEMOTRON_LAYERS = "MEM*EM"  # Mamba-2, experts and attention, as its configuration spells them

FAMILY_SHAPES = {
    # LFM2-1.2B
    "lfm2": Blueprint(
        "lfm2",
        layers=8,
        width=2048,
        inner=8192,
        heads=32,
        kv_heads=8,
        head_size=64,
        vocab=65536,
        context=128000,
        tied=True,
        extra={"attention.head_count_kv": [0, 0, 8, 0, 0, 8, 0, 0], "shortconv.l_cache": 3, "rope.freq_base": 1e6},
    ),
    # Nemotron 3 Nano
    "nemotron_h_moe": Blueprint(
        "nemotron_h_moe",
        layers=len(_NEMOTRON_LAYERS),
        width=2688,
        heads=32,
        kv_heads=2,
        head_size=128,
        vocab=131072,
        context=262144,
        experts=128,
        experts_used=6,
        expert_inner=1856,
        extra={
            "attention.head_count_kv": [2 * (kind == "*") for kind in _NEMOTRON_LAYERS],
            "feed_forward_length": [1856 * (kind == "E") for kind in _NEMOTRON_LAYERS],
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": 3712,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 8,
            "ssm.time_step_rank": 64,
            "ssm.inner_size": 4096,
        },
    ),
    # GLM-4.7-Flash
    "deepseek2": Blueprint(
        "deepseek2",
        layers=5,
        width=2048,
        inner=10240,
        heads=20,
        kv_heads=1,
        head_size=576,
        vocab=154880,
        context=202752,
        experts=64,
        experts_used=4,
        expert_inner=1536,
        extra={
            "attention.value_length": 512,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
            "attention.q_lora_rank": 768,
            "attention.kv_lora_rank": 512,
            "rope.dimension_count": 64,
            "rope.freq_base": 1e6,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.8,
        },
    ),
}
