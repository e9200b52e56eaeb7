"""Every adapter against transformers."""

import numpy as np
import pytest
import torch
import transformers
from forward import forward, relative_errors
from tiny_models import VARIANTS, VOCAB, WINDOW, tiny_values, write_tiny_model
from transformers_configs import CONFIGS
from transformers_oracle import transformers_logits

from tokend.models.load import architectures

TOKENS = np.random.RandomState(0).randint(VOCAB, size=130).tolist()
DEVICES = ["reference", "cpu"]


def assert_close(logits, expected, tolerance=0.004):
    """Keys and values are kept in float16, which may tip a near tie between experts: a few rows are excused."""
    errors = relative_errors(logits, expected)
    assert np.quantile(errors, 0.9) < tolerance, np.round(errors, 4)


def test_every_adapter_has_a_tiny_model():
    assert sorted({blueprint.architecture for blueprint in VARIANTS.values()}) == architectures()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match(tiny_model, variant, device):
    path = tiny_model(variant)
    assert_close(forward(path, TOKENS, device), transformers_logits(path, variant, TOKENS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_depend_on_their_context(tiny_model, variant):
    first, second = (forward(tiny_model(variant), [token, *TOKENS[:8]])[-1] for token in (1, 2))
    assert relative_errors(first, second) > 0.02


@pytest.mark.parametrize("device", DEVICES)
def test_gpt_oss_clamps_its_mxfp4_experts(tmp_path, device):
    shapes = VARIANTS["gpt-oss"].shapes()
    names = [name for name in shapes if name.endswith(("up_exps.weight", "gate_exps.weight"))]
    large = {name: 5 * tiny_values(name, shapes[name], 0) for name in names}
    path = write_tiny_model(tmp_path / "m.gguf", "gpt-oss", kind="MXFP4", tensors=large)
    logits, expected = forward(path, TOKENS, device), transformers_logits(path, "gpt-oss", TOKENS)
    tolerance = 0.004 if device == "reference" else 0.06  # the CPU rounds activations to 8 bits
    assert np.median(relative_errors(logits, expected)) < tolerance
    assert np.median(relative_errors(logits, transformers_logits(path, "gpt-oss", TOKENS, swiglu_limit=99.0))) > 0.1


def yarn(variant="mixtral", **settings):
    return {"rope_parameters": CONFIGS[variant][1]["rope_parameters"] | settings}


def layer_types(pattern):
    return {"layer_types": ["full_attention" if mark == "F" else "sliding_attention" for mark in pattern]}


# A variant, keys to change in its file, and the same change in transformers' terms.
CHANGES = {
    "yarn's betas": (
        "mixtral",
        {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 2.0},
        yarn(beta_fast=8.0, beta_slow=2.0),
    ),
    "yarn's own magnitude": ("mixtral", {"rope.scaling.yarn_attn_factor": 1.0}, yarn(attention_factor=1.0)),
    "a factor that cancels yarn's magnitude, as in DeepSeek-R1-0528-Qwen3": (
        "mixtral",
        {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * float(np.log(8)))},
        yarn(attention_factor=1.0),
    ),
    "a magnitude on top of yarn's": (
        "mixtral",
        {"rope.scaling.attn_factor": 0.5},
        yarn(attention_factor=0.5 + 0.05 * float(np.log(8))),
    ),
    "scaling turned off": ("mixtral", {"rope.scaling.type": "none"}, {"rope_parameters": {"rope_theta": 1e4}}),
    "the old key for linear scaling": (
        "llama",
        {"rope.scale_linear": 2.0},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "a large epsilon": ("gemma4", {"attention.layer_norm_rms_epsilon": 0.1}, {"rms_norm_eps": 0.1}),
    "a window's period": ("gemma3", {"attention.sliding_window_pattern": 3}, layer_types("wwFwwF")),
    "a window's layers": ("gpt-oss", {"attention.sliding_window_pattern": [False, True]}, layer_types("Fw")),
    "no window": ("gemma3", {"attention.sliding_window": None}, layer_types("FFFFFF")),
    "a wider window": ("mistral", {"attention.sliding_window": WINDOW + 1}, {"sliding_window": WINDOW + 1}),
    "no cap": ("gemma3", {"final_logit_softcapping": None}, {"final_logit_softcapping": None}),
    "one expert": ("qwen3moe", {"expert_used_count": 1}, {"num_experts_per_tok": 1}),
    "rope in all but every fourth layer": ("smollm3", {"attention.rope_pattern": None}, {"no_rope_layers": [1, 1]}),
    "yarn's magnitude kept, as in Devstral-2-123B": (
        "mistral3",
        {"rope.scaling.yarn_log_multiplier": 0.0, "attention.temperature_scale": 0.0},
        yarn("mistral3", mscale_all_dim=0.0, llama_4_scaling_beta=0.0),
    ),
    "a hybrid with rope": (
        "granitehybrid",
        {"rope.scaling.finetuned": True},
        {"position_embedding_type": "rope"},
    ),
    "an epsilon under a residual scale": (
        "granitehybrid",
        {"attention.layer_norm_rms_epsilon": 0.3},
        {"rms_norm_eps": 0.3},
    ),
    "shares left as they are": ("nemotron_h_moe", {"expert_weights_norm": False}, {"norm_topk_prob": False}),
    "no groups of experts, as in Kimi K2 and GLM-4.7-Flash": (
        "deepseek2",
        {"expert_group_count": 1, "expert_group_used_count": 1},
        {"n_group": 1, "topk_group": 1},
    ),
    "groups ranked by their best expert, as in DeepSeek-V2": (
        "deepseek2-lite",
        {"expert_group_count": 2, "expert_group_used_count": 1, "expert_weights_scale": 4.0},
        {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1, "routed_scaling_factor": 4.0},
    ),
    "yarn on the turned part of a latent key alone": (
        "deepseek2",
        {"rope.scaling.yarn_log_multiplier": None},
        yarn("deepseek2", mscale_all_dim=0.0),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_key_that_changes_the_maths_is_honoured(tiny_model, tmp_path, change):
    variant, keys, settings = CHANGES[change]
    metadata = {f"{VARIANTS[variant].architecture}.{key}": value for key, value in keys.items()}
    path = write_tiny_model(tmp_path / "m.gguf", variant, metadata=metadata)
    expected = transformers_logits(path, variant, TOKENS, **settings)
    assert_close(forward(path, TOKENS), expected)
    assert np.median(relative_errors(forward(tiny_model(variant), TOKENS), expected)) > 0.01


def test_longrope_takes_its_short_factors_if_the_context_limit_allows(tiny_model):
    path, rope = tiny_model("phi3"), CONFIGS["phi3"][1]["rope_parameters"] | {"attention_factor": None}
    short = transformers_logits(path, "phi3", TOKENS, rope_parameters=rope, original_max_position_embeddings=256)
    assert_close(forward(path, TOKENS, ctx=256), short)
    assert np.array_equal(forward(path, TOKENS, ctx=257), forward(path, TOKENS))
    assert np.median(relative_errors(forward(path, TOKENS), short)) > 0.05


def test_gemma3_27b_scales_queries_by_its_width_per_head(tiny_model):
    path, tokens = tiny_model("gemma3", layers=62), TOKENS[:8]
    expected = transformers_logits(path, "gemma3", tokens, num_hidden_layers=62, query_pre_attn_scalar=64 // 4)
    assert_close(forward(path, tokens), expected, 0.02)


@pytest.mark.parametrize("repo", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_trained_models_match(hub_model, repo):
    path = hub_model(f"{repo}:F16")
    text = "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in his log. " * 2
    tokens = transformers.AutoTokenizer.from_pretrained(repo).encode(text)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for device in DEVICES:
        logprobs = torch.tensor(forward(path, tokens, device)).log_softmax(-1)
        divergence = (expected.exp() * (expected - logprobs)).sum(-1)
        assert divergence.max() < 1e-3, device
