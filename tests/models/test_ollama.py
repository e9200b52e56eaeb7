"""Each file is one of the tiny models, rewritten with the keys and names of ollama's converter."""

import numpy as np
import pytest
from forward import forward
from rewriting import rewrite
from tiny_models import VARIANTS, write_tiny_model

from tokend.kernels.errors import BadModel, Unsupported
from tokend.models import ollama
from tokend.models.fetch import resolve_model
from tokend.models.fingerprint import Fingerprint
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer

TOKENS = list(range(40, 70))
ENCODER = {name: np.ones((2, 8), "f4") for name in ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight")}
DEFAULT_PRE = {"tokenizer.ggml.pre": "default"}
GEMMA_ROPES = {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"}
NO_SCALING = {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}
GPT_OSS = {
    "metadata": DEFAULT_PRE
    | {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "gptoss.rope.scaling.yarn_truncate": None},
    "renamed": {
        "gpt-oss.": "gptoss.",
        "attn_output": "attn_out",
        "attn_sinks.weight": "attn_sinks",
        "post_attention_norm": "ffn_norm",
    },
}
# The tiny model's variant and options, how ollama's file differs, and the pre-tokenizer that must come of it.
CASES = {
    "gemma3 1B": (
        {"variant": "gemma3", "layers": 26, "metadata": {"gemma3.final_logit_softcapping": None}},
        {"renamed": GEMMA_ROPES, "metadata": {"gemma3.final_logit_softcapping": 30.0}},
        None,
    ),
    "gemma3 4B": (
        {
            "variant": "gemma3",
            "layers": 34,
            "metadata": {
                "gemma3.rope.freq_base_swa": 1e4,
                "gemma3.rope.scaling.factor": 8.0,
                "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
            },
        },
        {
            "tensors": ENCODER,
            "metadata": NO_SCALING
            | dict.fromkeys(
                ["gemma3.rope.freq_base", "gemma3.rope.freq_base_swa", "gemma3.attention.layer_norm_rms_epsilon"]
            ),
        },
        None,
    ),
    "gemma4": (
        {"variant": "gemma4-moe"},
        {"tensors": ENCODER, "renamed": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}},
        None,
    ),
    "gpt-oss": ({"variant": "gpt-oss"}, GPT_OSS, "gpt-4o"),
    "qwen35": (
        {"variant": "qwen35"},
        {
            "renamed": {"ssm_dt.bias": "ssm_dt"},
            "tensors": ENCODER | {"mtp.fc.weight": np.ones((2, 8), "f4")},
            "metadata": DEFAULT_PRE
            | {"qwen35.attention.head_count_kv": [0, 0, 0, 2], "qwen35.ssm.v_head_reordered": True},
        },
        "qwen35",
    ),
    "mistral3": (
        {"variant": "mistral3", "metadata": {"mistral3.rope.scaling.yarn_beta_fast": 2.0}},
        {
            "tensors": ENCODER,
            "metadata": DEFAULT_PRE | {"mistral3.rope.scaling.mscale": 1.0, "mistral3.rope.scaling.beta_slow": 0.0},
            "renamed": {
                "yarn_beta_fast": "beta_fast",
                "yarn_log_multiplier": "mscale_all_dim",
                "attention.temperature_scale": "rope.scaling_beta",
            },
        },
        "tekken",
    ),
    "lfm2": (
        {"variant": "lfm2"},
        {"renamed": {"token_embd_norm": "output_norm"}, "metadata": {"lfm2.feed_forward_length": 12288}},
        "lfm2",
    ),
    "glm": (
        {"variant": "deepseek2"},
        {
            "renamed": {"deepseek2.": "glm4moelite.", "_length_mla": "_length"},
            "metadata": {"general.architecture": "glm4moelite", "glm4moelite.attention.head_count_kv": 4},
        },
        "glm4",
    ),
    "nemotron": (
        {"variant": "nemotron-super"},
        {
            "renamed": {"latent_down": "latent_in", "latent_up": "latent_out"},
            "metadata": {"nemotron_h_moe.moe_latent_size": None},
        },
        None,
    ),
    "qwen3vl": ({"variant": "qwen3vl"}, {"tensors": ENCODER, "metadata": DEFAULT_PRE}, "qwen2"),
}


@pytest.fixture
def blob(tmp_path):
    return tmp_path / f"sha256-{'0' * 64}"


@pytest.mark.parametrize("case", CASES)
def test_its_files_give_the_logits_of_the_usual_layout(blob, case):
    options, changes, pre = CASES[case]
    usual = write_tiny_model(blob.with_name("usual.gguf"), kind="F32", **options)
    rewrite(usual, blob, **changes)
    model = load_model(open_gguf(resolve_model(str(blob))))
    assert np.array_equal(forward(blob, TOKENS), forward(usual, TOKENS))
    assert "ollama" in model.variant and Tokenizer(model.file).encode("x") == [ord("x")]
    assert pre in (None, model.file.metadata["tokenizer.ggml.pre"])
    assert Fingerprint(model.file).value() == Fingerprint(open_gguf(blob)).value()


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_files_are_left_alone(tiny_model, variant):
    file = open_gguf(tiny_model(variant))
    assert ollama.translate(file) is file


def test_gemmas_tokenizer_keys(tiny_model, blob, caplog):
    usual = open_gguf(tiny_model("gemma3")).metadata["tokenizer.ggml.tokens"]
    keys = {
        "tokenizer.chat_template": None,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*usual, "<image_soft_token>"],
        "tokenizer.ggml.scores": [0.0] * (len(usual) + 1),
        "tokenizer.ggml.token_type": [1] * (len(usual) + 1),
        "tokenizer.ggml.eos_token_ids": [1, 106],
    }
    rewrite(tiny_model("gemma3"), blob, metadata=keys, renamed=GEMMA_ROPES)
    tokenizer = Tokenizer(load_model(open_gguf(blob)).file)
    assert tokenizer.size == len(usual) and tokenizer.end_tokens >= {1, 106} and tokenizer.encode("x") == [ord("x")]
    assert "cannot chat" in caplog.text
    rewrite(tiny_model("gemma4"), blob, metadata={"tokenizer.ggml.model": "llama"})
    assert load_model(open_gguf(blob)).file.metadata["tokenizer.ggml.model"] == "gemma4"


def test_its_llama_3_names_no_pre_tokenizer(tiny_model, blob):
    keys = {"tokenizer.ggml.pre": None, "tokenizer.ggml.tokens": ["a"] * 128009 + ["<|eot_id|>"]}
    file = open_gguf(rewrite(tiny_model("llama"), blob, metadata=keys))
    assert ollama.translate(file).metadata["tokenizer.ggml.pre"] == "llama-bpe"


@pytest.mark.parametrize(
    ("variant", "changes", "reason"),
    [
        ("gpt-oss", GPT_OSS | {"renamed": {"ffn_up_exps": "ffn_gate_up_exps"}}, "rows alternate"),
        ("qwen35", {"metadata": {"qwen35.ssm.v_head_reordered": False}}, "another order"),
        ("gemma3", {"renamed": GEMMA_ROPES, "tensors": {"dense.0.weight": np.ones(4, "f4")}}, "EmbeddingGemma"),
        ("qwen3vl", {"tensors": ENCODER, "renamed": {"attn_norm": "new_name"}}, "attn_norm"),
    ],
)
def test_what_cannot_run_is_refused_as_ollamas_and_not_as_damaged(tiny_model, blob, variant, changes, reason):
    with pytest.raises((Unsupported, BadModel), match=f"{reason}.*ollama's own layout"):
        load_model(open_gguf(rewrite(tiny_model(variant), blob, **changes)))


def test_its_projector_blob_is_refused_for_what_it_is(tiny_model, blob):
    with pytest.raises(Unsupported, match="is an image or audio encoder"):
        load_model(open_gguf(rewrite(tiny_model("llama"), blob, metadata={"general.architecture": "clip"})))
