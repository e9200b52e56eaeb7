import json
import os

import gguf
import numpy as np
import pytest
import torch
from checkpoints import write_checkpoint
from forward import forward, relative_errors
from safetensors.torch import load_file, save_file

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, Unsupported
from tokend.models.convert.converter import QUANTS, convert
from tokend.models.gguf_file import open_gguf
from tokend.models.heads.load import load_head
from tokend.models.load import load_model
from tokend.models.sampling_advice import sampling_advice
from tokend.models.text.tokenizer import Tokenizer

TOKENS = np.random.default_rng(0).integers(0, 1000, 48).tolist()
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "long_factor": [1.0, 2.0, 5.0, 9.0],
    "short_factor": [1.0, 1.1, 1.2, 1.3],
}
MULTIPLIERS = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.3, "logits_scaling": 4}
GRANITE_4 = MULTIPLIERS | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
MINISTRAL = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
NEMOTRON = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}
CASES = {
    "llama, sharded": {"shard_size": "100KB"},
    "llama, biased and tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 32},
    "llama, bfloat16": {"dtype": torch.bfloat16},
    "llama 3": {"rope_parameters": LLAMA3},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "yarn": {"rope_parameters": YARN},
    "yarn, tuned": {
        "rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False, "mscale": 3.0, "mscale_all_dim": 1.0}
    },
    "mistral": {"model_type": "mistral", "sliding_window": 16},
    "qwen2": {"model_type": "qwen2", "dtype": torch.float16},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gpt2": {"model_type": "gpt2"},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "granitemoe": {"model_type": "granitemoe", **MULTIPLIERS},
    "granite 4": GRANITE_4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "granite 4, hybrid": GRANITE_4 | {"dtype": torch.bfloat16},
    "granite 4, experts": GRANITE_4 | {"num_local_experts": 4},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "phi3": {"model_type": "phi3", "sliding_window": 16},
    "phi3, longrope": {"model_type": "phi3", "original_max_position_embeddings": 32, "rope_parameters": LONGROPE},
    "ministral": MINISTRAL,
    "ministral, with images": MINISTRAL | {"wrapper": {"model_type": "mistral3", "vision_config": PIXTRAL}},
    "qwen3vl": {
        "model_type": "qwen3_vl_text",
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]},
        "wrapper": {"model_type": "qwen3_vl", "vision_config": QWEN_VISION},
    },
    "lfm2": {"model_type": "lfm2", "full_attn_idxs": [1], "block_multiple_of": 48},
    "lfm2moe": {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "num_experts": 12,
        "moe_intermediate_size": 32,
    },
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    "nemotron_h_moe": NEMOTRON | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5},
}


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "model")
    return tmp_path / "model"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def converted(folder, quant="F32"):
    convert(folder, folder.with_name(f"{quant}.gguf"), quant)
    return open_gguf(folder.with_name(f"{quant}.gguf"))


def assert_refused(folder, error, named, quant="F16"):
    with pytest.raises(error, match=named):
        converted(folder, quant)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_gives_the_logits_of_transformers(tmp_path, case):
    model = write_checkpoint(tmp_path / "model", **CASES[case])
    with torch.no_grad():
        expected = type(model).from_pretrained(tmp_path / "model", dtype=torch.float32)(torch.tensor([TOKENS])).logits
    logits = forward(converted(tmp_path / "model").path, TOKENS, "reference")
    assert relative_errors(logits, expected[0].numpy()).max() < 0.01


def test_older_configs_name_the_rope_differently(tmp_path):
    write_checkpoint(tmp_path / "model", rope_parameters=YARN)
    newer = converted(tmp_path / "model").metadata
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    edit_json(tmp_path / "model/config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    assert converted(tmp_path / "model").metadata == newer


def test_vllms_attn_factor_multiplies_yarns_magnitude(folder):
    edit_json(folder / "config.json", rope_parameters=YARN | {"attn_factor": 0.875})
    metadata = converted(folder).metadata
    assert metadata["llama.rope.scaling.attn_factor"] == 0.875 and "llama.rope.scaling.yarn_attn_factor" not in metadata


@pytest.mark.parametrize(
    ("case", "older"),
    [
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M-*-", "time_step_limit": [0, np.inf]}),
        ("granite 4, hybrid", {"layer_types": ["mamba", "attention"], "time_step_limit": None}),
        ("lfm2", {"layer_types": None, "block_ff_dim": 96, "intermediate_size": 8}),
    ],
)
def test_older_configs_of_hybrids_name_their_layers_differently(tmp_path, case, older):
    write_checkpoint(tmp_path / "model", **CASES[case])
    newer = converted(tmp_path / "model").metadata
    edit_json(tmp_path / "model/config.json", **older)
    assert converted(tmp_path / "model").metadata == newer


def test_a_hybrids_small_tensors_are_not_quantized(tmp_path):
    write_checkpoint(tmp_path / "model", **CASES["granite 4, experts"])
    tensors = converted(tmp_path / "model", "Q4_0").tensors
    small = ("ssm_a", "ssm_d", "ssm_conv1d.weight", "ssm_norm.weight", "ffn_gate_inp.weight")
    assert {tensors[f"blk.0.{name}"].type_name for name in small} == {"F32"}
    assert {tensors[f"blk.0.{name}.weight"].type_name for name in ("ssm_in", "ffn_up_exps")} == {"Q4_0"}


def test_nemotrons_prediction_head_comes_along(tmp_path):
    write_checkpoint(folder := tmp_path / "model", **CASES["nemotron_h_moe"], num_nextn_predict_layers=1)
    assert "nemotron_h_moe.nextn_predict_layers" not in converted(folder, "F16").metadata  # transformers saves no head
    stored = load_file(folder / "model.safetensors")
    for index, like in enumerate(["backbone.layers.2.", "backbone.layers.3."]):
        stored |= {f"mtp.layers.{index}.{name.removeprefix(like)}": -x for name, x in stored.items() if like in name}
    joint = {"0.enorm": [64], "0.hnorm": [64], "0.eh_proj": [64, 128], "1.final_layernorm": [64]}
    stored |= {f"mtp.layers.{name}.weight": torch.randn(shape) for name, shape in joint.items()}
    save_file({name: values.clone() for name, values in stored.items()}, folder / "model.safetensors")

    file = converted(folder)
    assert load_head(file, load_model(file)).graph.vocab == 1024
    assert np.array_equal(file.floats("blk.4.nextn.hnorm.weight"), stored["mtp.layers.0.hnorm.weight"])
    for name, like in {"attn_norm": "2.attn_norm", "attn_q": "2.attn_q", "post_attention_norm": "3.attn_norm"}.items():
        assert np.array_equal(file.floats(f"blk.4.{name}.weight"), -file.floats(f"blk.{like}.weight"))
    assert np.array_equal(file.floats("blk.4.ffn_up_exps.weight"), -file.floats("blk.3.ffn_up_exps.weight"))


def test_a_missing_expert_is_named(tmp_path):
    write_checkpoint(tmp_path / "model", **CASES["lfm2moe"])
    weights = tmp_path / "model/model.safetensors"
    save_file({name: values.clone() for name, values in load_file(weights).items() if ".3.w2" not in name}, weights)
    assert_refused(tmp_path / "model", BadModel, "experts of blk.1.ffn_down_exps")


def test_advice_on_decoding_comes_along(folder):
    advice = {"temperature": 1, "top_k": 64, "top_p": 0.95, "min_p": 0.05}
    edit_json(folder / "generation_config.json", **advice, repetition_penalty=1.05, suppress_tokens=[3, 9])
    file = converted(folder)
    assert sampling_advice(file, 256) == advice | {"repeat_penalty": 1.05}
    assert Tokenizer(file).vocabulary.suppressed == {3, 9}


def test_each_quant_is_the_gguf_packages_and_spares_sensitive_tensors(folder):
    exact = converted(folder)
    for quant in QUANTS:
        file, kind = converted(folder, quant.lower()), gguf.GGMLQuantizationType[quant]
        expected = gguf.quantize(exact.floats("blk.1.ffn_down.weight"), kind)
        assert file.weight("blk.1.ffn_down.weight").data.tobytes() == expected.tobytes()
        assert file.tensors["output.weight"].type_name == (quant if quant in ("F32", "F16", "BF16") else "Q8_0")
        assert file.tensors["output_norm.weight"].type_name == "F32"


def test_rows_that_are_not_whole_blocks_stay_f16(tmp_path, caplog):
    write_checkpoint(tmp_path / "model", intermediate_size=80)
    assert converted(tmp_path / "model", "Q4_0").tensors["blk.0.ffn_down.weight"].type_name == "F16"
    assert "blk.0.ffn_down.weight stays F16" in caplog.text


def test_the_tokenizer_and_templates_come_along(folder):
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, chat_template=templates)
    file = converted(folder)
    tokenizer = Tokenizer(file)
    assert (tokenizer.size, tokenizer.bos, tokenizer.end_tokens, tokenizer.piece(1023)) == (
        1024,
        1000,
        {1001, 1000, 7},
        b"",
    )
    assert [file.metadata[f"tokenizer.chat_template{name}"] for name in ("", ".tool_use")] == ["a", "b"]


@pytest.mark.parametrize(
    ("file", "changes", "error", "named"),
    [
        ("config", {"model_type": "mamba"}, Unsupported, "mamba"),
        ("config", {"hidden_act": "relu"}, Unsupported, "relu"),
        ("config", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, Unsupported, "dynamic"),
        ("config", {"quantization_config": {"quant_method": "awq"}}, Unsupported, "awq"),
        ("config", {"model_type": "qwen2", "use_sliding_window": True}, Unsupported, "use_sliding_window"),
        ("config", {"model_type": "lfm2", "layer_types": ["conv", "rwkv"]}, Unsupported, "rwkv"),
        ("config", {"model_type": "lfm2", "layer_types": ["conv"]}, BadModel, "types of 1 layers"),
        ("config", {"model_type": "granitemoehybrid", "time_step_limit": [0, 1]}, Unsupported, "time_step_limit"),
        ("config", {"model_type": "ministral3"}, Unsupported, "mscale"),
        ("config", {"text_config": 3}, BadModel, "config.json"),
        ("generation_config", {"top_k": "many"}, BadModel, "generation_config.json.*top_k"),
        ("config", {"num_hidden_layers": 1}, Unsupported, r"layers\.1"),
        ("config", {"num_hidden_layers": 3}, BadModel, r"model: .*blk\.2"),
        ("config", {"hidden_size": "wide"}, BadModel, "config.json.*hidden_size"),
        ("config", {"intermediate_size": 32}, BadModel, "ffn_"),
        ("config", {"vocab_size": 2**30}, BadModel, "embeddings"),
        ("tokenizer", {"model": {"type": "Unigram", "vocab": [["a", 0]]}}, Unsupported, "Unigram"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, Unsupported, "Lowercase"),
        ("tokenizer", {"pre_tokenizer": {"type": "ByteLevel", "use_regex": False}}, Unsupported, "unknown pre-tok"),
        ("tokenizer", {"added_tokens": [{"id": 5000, "content": "x"}]}, BadModel, "does not fit"),
    ],
)
def test_what_cannot_be_converted_is_named_and_leaves_nothing(folder, file, changes, error, named):
    edit_json(folder / f"{file}.json", **changes)
    assert_refused(folder, error, named)


def test_damaged_or_missing_files_are_named(folder):
    weights = folder / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(weights).items()}
    tensors["lm_head.weight"][3, 3] = 1e6
    save_file(tensors, weights)
    assert_refused(folder, BadModel, r"output\.weight.*too large for F16")
    assert_refused(folder, BadRequest, "Q4_K_M.*Q8_0", quant="Q4_K_M")
    with pytest.raises(IOFailure, match="absent"):
        convert(folder, folder / "absent/a.gguf")
    (folder / "tokenizer.json").unlink()
    assert_refused(folder, BadModel, r"tokenizer\.json")
    os.truncate(weights, weights.stat().st_size - 1)
    assert_refused(folder, BadModel, r"model\.safetensors is damaged")
    weights.unlink()
    assert_refused(folder, BadModel, r"model\.safetensors is missing")
