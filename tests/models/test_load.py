"""What `load_model` accepts, and that whatever it refuses is refused by name."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from blueprints import is_quantized
from forward import forward, relative_errors
from msgspec.structs import replace
from random_weights import random_weight
from tiny_models import FAMILIES, VARIANTS, VOCAB, WINDOW, write_tiny_model

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.graph import Attention
from tokend.kernels.weights import WeightType
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.load import load_model

TOKENS = list(range(40, 80))


def load(path):
    return load_model(open_gguf(path))


def edited(path, *, metadata=(), tensors=()):
    """An open file with some entries changed, or removed by None: far quicker than writing each case."""
    file = open_gguf(path)
    for entries, changes in [(file.metadata, dict(metadata)), (file.tensors, dict(tensors))]:
        for key, value in changes.items():
            entries[key] = value
            if value is None:
                del entries[key]
    return file


def refusal(file: GGUFFile, error=BadModel):
    with pytest.raises(error) as raised:
        load_model(file)
    assert raised.value.message.count(str(file.path)) == 1
    return raised.value.message


def test_a_model_describes_itself(tiny_model):
    model = load(tiny_model("gemma3"))
    assert (model.name, model.family, model.context, model.graph.vocab) == ("tiny-gemma3", "gemma3", 4096, VOCAB)
    assert [cache.window for cache in model.graph.state.caches] == [WINDOW] * 5 + [None]
    assert load_model(edited(tiny_model("qwen2"), metadata={"general.name": None})).name == "qwen2"


def test_a_model_names_what_chose_its_maths_besides_its_bytes(tiny_model):
    phi3 = open_gguf(tiny_model("phi3"))
    long, short = "rope_factors_long", "rope_factors_short"
    assert [load_model(phi3, ctx).variant for ctx in (None, 257, 256, 1)] == [long, long, short, short]
    assert {load_model(open_gguf(tiny_model(name)), 100).variant for name in VARIANTS if name != "phi3"} == {""}
    for factor, changed in (0.9, True), (1.0, False), (1.3, False):
        file = edited(tiny_model("mixtral"), metadata={"llama.rope.scaling.yarn_attn_factor": factor})
        assert bool(load_model(file).variant) == changed


@pytest.mark.parametrize(
    ("layers", "context", "stated", "window"),
    [(32, 4096, None, 2047), (32, 4096, 0, None), (40, 16384, None, None), (32, 131072, 262144, None)],
    ids=["the first Phi-3-mini-4k", "none stated", "Phi-4", "Phi-3.5-mini"],
)
def test_the_window_of_each_phi(tiny_model, layers, context, stated, window):
    file = open_gguf(tiny_model("phi3-4k", layers=layers, context=context))
    del file.metadata["phi3.attention.sliding_window"]
    file.metadata |= {} if stated is None else {"phi3.attention.sliding_window": stated}
    assert {cache.window for cache in load_model(file).graph.state.caches} == {window}


def test_a_tied_output_is_the_very_embedding_table(tiny_model):
    graph = load(tiny_model("qwen2")).graph
    assert graph.head[-1].linear.weight is graph.embed[0].table


def test_sharing_layers_read_the_last_cache_of_their_kind(tiny_model):
    graph = load(tiny_model("gemma4")).graph
    attentions = [node for node in graph.nodes() if isinstance(node, Attention)]
    assert [(node.cache.index, node.k is None) for node in attentions] == [(0, False), (1, False), (0, True), (1, True)]


def test_loading_imports_nothing_heavy(tiny_model):
    program = (
        "import sys; from tokend.models.gguf_file import open_gguf; from tokend.models.load import load_model\n"
        "for path in sys.argv[1:]: load_model(open_gguf(path))\n"
        "assert not {'torch', 'gguf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", program, *map(tiny_model, FAMILIES)], check=True)


@pytest.mark.parametrize("architecture", ["mamba", "blocks", "gpt_oss", "nemotron-h", "../load", "__init__", ""])
def test_an_unknown_architecture_is_named(tiny_model, architecture):
    message = refusal(edited(tiny_model(), metadata={"general.architecture": architecture}), Unsupported)
    assert repr(architecture) in message and "qwen35moe" in message


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("llama", "llama.rope.scaling.type", "longrope"),
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.max_alibi_bias", 8.0),
        ("llama", "llama.attention.value_length", 16),
        ("llama", "llama.final_logit_softcapping", 30.0),
        ("llama", "prism.hadamard.version", 1),
        ("mixtral", "llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3moe", "qwen3moe.expert_weights_norm", False),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("qwen35", "qwen35.attention.sliding_window", 64),
        ("deepseek2", "deepseek2.expert_gating_func", 4),
        ("lfm2", "lfm2.attention.causal", False),
        ("nemotron_h", "nemotron_h.expert_count", 8),
        ("llama", "llama.rope.scaling_beta", 0.1),
        ("smollm3", "smollm3.attention.temperature_scale", 0.1),
    ],
)
def test_maths_that_would_be_ignored_is_refused(tiny_model, variant, key, value):
    assert key in refusal(edited(tiny_model(variant), metadata={key: value}), Unsupported)


def test_bambas_partial_rope_is_refused(tiny_model):
    keys = {"granitehybrid.rope.scaling.finetuned": True, "granitehybrid.rope.dimension_count": 8}
    assert "rope.dimension_count" in refusal(edited(tiny_model("granitehybrid"), metadata=keys), Unsupported)


def test_keys_that_change_nothing_are_accepted(tiny_model):
    keys = {"attention.causal": True, "expert_group_count": 0, "rope.scaling.finetuned": True, "a_new_note": "hello"}
    assert load_model(edited(tiny_model(), metadata={f"llama.{key}": value for key, value in keys.items()})).graph


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("phi3", {"rope.scaling.type": "longrope", "attention.sliding_window": 0}),
        ("granite", {"expert_count": 0, "expert_shared_feed_forward_length": 96, "ssm.state_size": 64}),
        ("granite", {"rope.scaling.finetuned": True, "deepstack_mapping": [-1, 1]}),
        ("granitehybrid", {"expert_used_count": 0, "expert_shared_feed_forward_length": 96, "rope.freq_base": 1e7}),
        ("nemotron_h", {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": None}),
        ("nemotron_h_moe", {"expert_gating_func": 2, "expert_group_used_count": 1, "expert_used_count": [0, 2, 0, 2]}),
        ("deepseek2", {"expert_gating_func": None}),
        ("deepseek2-lite", {"expert_gating_func": 1, "expert_weights_scale": 1.0, "expert_weights_norm": False}),
        ("deepseek2-lite", {"expert_group_count": 1, "expert_group_used_count": 1, "attention.q_lora_rank": 1536}),
        ("qwen3next", {"attention.recurrent_layers": [True, False], "full_attention_interval": None}),
    ],
)
def test_each_way_that_real_files_describe_a_model_gives_the_same_bits(tiny_model, tmp_path, variant, keys):
    metadata = {f"{VARIANTS[variant].architecture}.{key}": value for key, value in keys.items()}
    path = write_tiny_model(tmp_path / "m.gguf", variant, metadata=metadata)
    assert np.array_equal(forward(path, TOKENS, "cpu"), forward(tiny_model(variant), TOKENS, "cpu"))


def test_a_dense_gemma4_may_count_experts(tiny_model):
    counted = load_model(edited(tiny_model("gemma4"), metadata={"gemma4.expert_count": 8}))
    assert len(list(counted.graph.nodes())) == len(list(load(tiny_model("gemma4")).graph.nodes()))


def test_an_unknown_weight_type_is_named(tiny_model):
    file, name = open_gguf(tiny_model()), "blk.0.attn_q.weight"
    file.tensors[name] = replace(file.tensors[name], type_name="Q8_K", type=None)
    assert "Q8_K" in refusal(file, Unsupported)


def test_a_tokenizer_of_another_size_is_refused(tiny_model):
    assert "tokenizer.ggml.tokens" in refusal(edited(tiny_model(), metadata={"tokenizer.ggml.tokens": ["a"] * 300}))


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("name", ["blk.0.surprise.weight", "blk.9.attn_q.weight", "blk.0.attn_output.scale"])
def test_an_unused_tensor_is_named(tiny_model, variant, name):
    file = open_gguf(tiny_model(variant))
    file.tensors[name] = file.tensors["blk.0.attn_norm.weight"]
    assert name in refusal(file)


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_missing_tensor_is_named(tiny_model, variant):
    optional = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "layer_output_scale.weight", "ffn_down_exps.scale")
    optional += ("ssm_conv1d.bias", "exp_probs_b.bias") if variant == "deepseek2" else ("ssm_conv1d.bias",)
    for name in open_gguf(tiny_model(variant)).tensors:
        if name.endswith(optional) or name == "output.weight" or (variant.startswith("gemma4") and "attn_v" in name):
            continue
        message = refusal(edited(tiny_model(variant), tensors={name: None}))
        # Without a fused tensor, the first of its parts is what is missed.
        fused = VARIANTS[variant].fused and any(part in name for part in ("qkv", "beta_alpha", "gate_up"))
        assert (name[:10] if fused else name) in message and "missing" in message


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tensor_of_another_shape_is_refused(tiny_model, variant):
    for name, tensor in open_gguf(tiny_model(variant)).tensors.items():
        for axis in [axis for axis, size in enumerate(tensor.shape) if size > 1]:
            shape = tuple(size - (index == axis) for index, size in enumerate(tensor.shape))
            smaller = replace(tensor, shape=shape, nbytes=tensor.nbytes // tensor.shape[axis] * shape[axis])
            message = refusal(edited(tiny_model(variant), tensors={name: smaller}))
            assert name.removesuffix(".weight") in message or name in ("token_embd.weight", "output.weight"), message


NONSENSE = [
    None,
    0,
    -1,
    1,
    3,
    2**31 - 1,
    2**64 - 1,
    1e-45,
    1e-15,
    0.5,
    1e15,
    3e38,
    np.nan,
    np.inf,
    True,
    "8",
    [],
    [0],
    ["a"] * 4,
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variant", VARIANTS)
def test_nonsense_metadata_is_refused_or_gives_a_sound_graph(tiny_model, variant):
    file, prefix = open_gguf(tiny_model(variant)), f"{VARIANTS[variant].architecture}."
    more = ["nextn_predict_layers", "attention.sliding_window_pattern", "rope.freq_base", "rope.scaling.yarn_beta_fast"]
    original = dict(file.metadata)
    for key in [key for key in original if key.startswith(prefix)] + [prefix + key for key in more]:
        for value in NONSENSE:
            file.metadata = {name: v for name, v in (original | {key: value}).items() if v is not None}
            try:
                graph = load_model(file).graph
            except (BadModel, Unsupported) as error:
                assert str(file.path) in error.message
                continue
            for node in graph.nodes():
                if isinstance(node, Attention) and node.rope:
                    assert np.isfinite(node.rope.frequencies).all(), (key, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", 2**31),
        ("context_length", 0),
        ("embedding_length", 65),
        ("attention.head_count", "4"),
        ("attention.head_count_kv", [2, 2, 2]),
        ("attention.head_count_kv", 3),
        ("attention.layer_norm_rms_epsilon", np.nan),
        ("attention.layer_norm_rms_epsilon", None),
        ("rope.dimension_count", 34),
        ("rope.freq_base", -1.0),
    ],
)
def test_a_bad_value_is_named(tiny_model, key, value):
    assert f"llama.{key} is " in refusal(edited(tiny_model(), metadata={f"llama.{key}": value}))


def arrays(path):
    return {tensor.name: tensor.data.astype(np.float32) for tensor in gguf.GGUFReader(path).tensors}


def test_layers_that_predict_further_tokens_are_left_out(tiny_model, tmp_path):
    path = tiny_model("qwen35")
    spare = {name.replace("blk.3", "blk.4"): array for name, array in arrays(path).items() if "blk.3" in name}
    spare["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128))
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": [True] * 3 + [False] * 2}
    metadata = {f"qwen35.{key}": value for key, value in keys.items()}
    longer = write_tiny_model(tmp_path / "m.gguf", "qwen35", metadata=metadata, tensors=spare)
    assert np.array_equal(forward(longer, TOKENS), forward(path, TOKENS))


def test_sharing_layers_may_carry_keys_and_values_of_their_own(tiny_model, tmp_path):
    path = tiny_model("gemma4")
    names = ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"]
    idle = {f"blk.3.{name}": arrays(path)[f"blk.1.{name}"] for name in names}
    larger = write_tiny_model(tmp_path / "m.gguf", "gemma4", tensors=idle)
    assert np.array_equal(forward(larger, TOKENS), forward(path, TOKENS))


@pytest.mark.parametrize("variant", ["qwen3moe", "gemma4-moe", "nemotron_h_moe"])
def test_an_nvfp4_matrix_is_multiplied_by_its_scale(tmp_path, variant):
    rng, packed, plain = np.random.default_rng(0), {}, {}
    for name, shape in VARIANTS[variant].shapes().items():
        if is_quantized(name, shape) and shape[-1] % 64 == 0:
            stem, stack = name.removesuffix(".weight"), shape[:-2]
            weight = random_weight(rng, WeightType.NVFP4, *shape[-2:], *stack)
            scale = rng.uniform(0.5, 1.5, stack or 1)
            packed |= {name: weight, f"{stem}.scale": scale, f"{stem}.input_scale": 7 * scale}
            values = gguf.dequantize(weight.data, gguf.GGMLQuantizationType.NVFP4)
            plain |= {name: values * scale.reshape(*stack, 1, 1), f"{stem}.scale": None}
    path = write_tiny_model(tmp_path / "packed.gguf", variant, kind="F32", tensors=packed)
    expected = forward(write_tiny_model(tmp_path / "plain.gguf", variant, kind="F32", tensors=plain), TOKENS)
    assert np.median(relative_errors(forward(path, TOKENS), expected)) < 0.001
    assert sum("embd" in weight.name for weight in load(path).graph.weights) == 1


def with_keys(variant, keys):
    return variant, {"extra": VARIANTS[variant].extra | keys}


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("qwen3", {"head_size": 512, "layers": 1}),
        ("qwen35moe", {"experts": 256, "experts_used": 8, "expert_inner": 32}),
        ("gemma3", {"vocab": 262144, "layers": 1, "width": 32, "extra": {}}),
        ("phi3-4k", {"width": 192, "heads": 2, "head_size": 96}),
        ("nemotron-super", {"experts": 512, "experts_used": 22, "expert_inner": 32}),
        with_keys("nemotron_h", {"ssm.inner_size": 8 * 80, "ssm.state_size": 256, "ssm.group_count": 8}),
        with_keys(
            "deepseek2",
            {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}
            | {"attention.key_length_mla": 256, "attention.value_length_mla": 256},
        ),
    ],
    ids=["head size", "experts", "vocabulary", "heads of 96", "experts used", "scan", "latent"],
)
def test_the_largest_real_sizes_run(tmp_path, variant, sizes):
    path = write_tiny_model(tmp_path / "m.gguf", variant, **sizes)
    tokens = [*TOKENS[:10], sizes.get("vocab", VOCAB) - 1]
    assert np.median(relative_errors(forward(path, tokens, "cpu"), forward(path, tokens))) < 0.002
