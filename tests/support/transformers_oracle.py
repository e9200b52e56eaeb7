"""A tiny model's logits according to transformers, given its weights with the converter's changes undone."""

import copy

import gguf
import numpy as np
import torch
import transformers
from tiny_models import VARIANTS
from transformers_configs import CONFIGS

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
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "in_proj_qkvz.weight": "ssm_in.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
_NAMED_AS = {"muse-glimmer": "gemma3"}  # architectures that the gguf package does not know
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "muse-glimmer")  # by the start of the architecture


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
    for index in range(blueprint.layers):
        prefix = f"blk.{index}."
        layer = {name.removeprefix(prefix).removesuffix(".weight"): array for name, array in tensors.items()}
        tensors |= {f"{prefix}{name}.weight": array for name, array in _joined(layer, blueprint).items()}
    return tensors


def _joined(layer, blueprint):
    """The matrices that the converter cuts up, made whole again."""
    if "attn_k_b" in layer:
        both = np.concatenate([layer["attn_k_b"].swapaxes(1, 2), layer["attn_v_b"]], axis=1)
        return {"attn_kv_b": both}
    if "ssm_ba" in layer and "attn_gate" in layer:
        heads = blueprint.extra["ssm.group_count"]
        keys = heads * blueprint.extra["ssm.state_size"]
        parts = [*np.split(layer["attn_qkv"], [keys, 2 * keys]), layer["attn_gate"]]
        return {"ssm_in": np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)}
    if blueprint.architecture == "granitehybrid":  # where a dense model's network is the shared expert
        gate, up, down = (layer[f"ffn_{part}{'_shexp' * bool(blueprint.experts)}"] for part in ("gate", "up", "down"))
        return {"ffn_gate_up_shexp": np.concatenate([gate, up]), "ffn_down_shexp": down}
    return {}


def _transposed(array, axis, *shape):
    """One axis, seen as a grid of `shape`, with the grid's last two axes but one swapped."""
    grid = np.moveaxis(array, axis, 0)
    return np.moveaxis(grid.reshape(*shape, -1).swapaxes(-3, -2).reshape(grid.shape), 0, axis)


def _undo_conversion(name, array, blueprint):
    family = blueprint.architecture
    array = np.log(-array) if name.endswith("ssm_a") else array
    if family.startswith(_PERMUTED) and (".attn_q." in name or ".attn_k." in name):
        return _transposed(array, 0, len(array) // blueprint.head_size, blueprint.head_size // 2, 2)
    if family == "gpt2" and name.startswith("blk."):
        return array.T
    if family == "gpt-oss" and "_exps" in name:
        array = _transposed(array, 1, 2, blueprint.expert_inner) if "gate_up" in name else array
        return array.swapaxes(1, 2) if array.ndim == 3 else array
    if family.startswith(("gemma3", "qwen35", "qwen3next")) and name.endswith("norm.weight") and "ssm" not in name:
        return array - 1
    if family == "muse-glimmer" and name.startswith("blk.") and name.endswith("norm.weight"):
        return array - 1
    recurrent = any(part in name for part in (".ssm_", ".attn_qkv.", ".attn_gate.")) and "norm" not in name
    if family.startswith("qwen35") and recurrent:
        # transformers keeps the value heads of one key head together.
        keys, values = blueprint.extra["ssm.group_count"], blueprint.extra["ssm.time_step_rank"]
        if "ssm_out" in name:
            return _transposed(array, 1, values // keys, keys)
        first = 2 * keys * blueprint.extra["ssm.state_size"] if "qkv" in name or "conv1d" in name else 0
        return np.concatenate([array[:first], _transposed(array[first:], 0, values // keys, keys)])
    return array


def _new_model(model_type, settings):
    """The text model of a family that sees images gets its head from the whole model, with the least vision tower."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **eager)
    if not model_type.endswith("_text"):
        return transformers.AutoModelForImageTextToText.from_config(config, **eager)
    vision = {"depth": 0, "num_hidden_layers": 0, "hidden_size": 64, "deepstack_visual_indexes": []}
    small = {"out_hidden_size": 8, "projector_hidden_size": 8, "tie_word_embeddings": False}
    whole = transformers.AutoConfig.for_model(
        model_type.removesuffix("_text"), text_config=config, vision_config=vision, **small
    )
    return transformers.AutoModelForImageTextToText.from_config(whole, **eager)


def transformers_logits(path, variant, tokens, **changes):
    """A row for each token."""
    with torch.no_grad():
        return transformers_model(path, variant, **changes)(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def transformers_model(path, variant, **changes):
    """`changes` go to the variant's configuration."""
    model_type, settings = text_settings(variant, **changes)
    model = _new_model(model_type, settings)
    load_text_weights(model, path, variant, settings["num_hidden_layers"])
    return model.eval()


def text_settings(variant, **changes):
    b, (model_type, settings) = VARIANTS[variant], CONFIGS[variant]
    sizes = {"vocab_size": b.vocab, "hidden_size": b.width, "intermediate_size": b.inner, "head_dim": b.head_size}
    sizes |= {"num_hidden_layers": b.layers, "num_attention_heads": b.heads, "num_key_value_heads": b.kv_heads}
    sizes |= {"max_position_embeddings": b.context, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return model_type, copy.deepcopy(sizes | settings | changes)  # a configuration writes into its rope's parameters


def load_text_weights(model, path, variant, layers):
    b, (model_type, _) = VARIANTS[variant], CONFIGS[variant]
    family = _NAMED_AS.get(b.architecture, b.architecture)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, tensors = gguf.get_tensor_name_map(architecture, layers), _read_tensors(path, b)
    for whole_key, parameter in model.state_dict().items():
        if whole_key.startswith(
            ("model.visual.", "model.vision_", "model.connector.", "model.multi_", "model.embed_v")
        ):
            continue
        key = whole_key.replace("language_model.", "").replace("text_model.", "")
        key = key.replace("model.", "backbone.") if model_type == "nemotron_h" else key  # as in its checkpoints
        odd = [f"blk.{key.split('.')[2]}.{name}" for end, name in _ODD_NAMES.items() if key.endswith(end)]
        odd += ["output.weight"] if key == "lm_head.weight" else []
        name = odd[0] if odd else names.get_name(key, try_suffixes=(".weight", ".bias"))
        assert name in tensors, f"the file has nothing for {key}"
        parameter.copy_(torch.tensor(_undo_conversion(name, tensors[name], b)).reshape(parameter.shape))
