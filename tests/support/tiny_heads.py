"""Tiny models with prediction heads, and those heads' logits according to transformers."""

import functools

import numpy as np
import torch
import transformers
from tiny_models import VARIANTS, VOCAB, WINDOW, tiny_values, write_tiny_model
from transformers_configs import CONFIGS
from transformers_oracle import transformers_model

_ATTENTION_ALONE = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_NEMOTRON = (2, 3), {"num_hidden_layers": 2, "layers_block_type": ["full_attention", "moe"]}
# By variant: the model's layers that are shaped as the head's, and the configuration of a model that has only those.
_SHAPED_AS = {
    "qwen35": ((3,), _ATTENTION_ALONE),
    "qwen35moe": ((1,), _ATTENTION_ALONE),
    "qwen3next": ((1,), _ATTENTION_ALONE),
    "deepseek2": ((1,), {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
    "nemotron_h_moe": _NEMOTRON,
    "nemotron-super": _NEMOTRON,
}
WITH_NEXTN = list(_SHAPED_AS)


def _values(shapes):
    """As they are after a file has held them."""
    return {name: tiny_values(name, shape, 7).astype("f2").astype("f4") for name, shape in shapes.items()}


def _head_layers(variant):
    shapes = VARIANTS[variant].shapes()
    prefixes = [f"blk.{index}." for index in _SHAPED_AS[variant][0]]
    layers = [_values({name: shape for name, shape in shapes.items() if name.startswith(each)}) for each in prefixes]
    return [{name.split(".", 2)[2]: values for name, values in layer.items()} for layer in layers]


def _joint(variant):
    width = VARIANTS[variant].width
    norms = {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    joint = _values(norms | {"nextn.eh_proj.weight": (width, 2 * width)})
    return joint | {"nextn.shared_head_norm.weight": 4 * joint["nextn.shared_head_norm.weight"]}


def write_with_head(path, variant, *, alone=False, changes=None, metadata=None, **options):
    """`alone` leaves out the model's layers. `changes` replace the head's tensors, by their names in its block."""
    blueprint = VARIANTS[variant]
    block, *more = _head_layers(variant)
    for layer in more:
        block |= {name.replace("attn_norm", "post_attention_norm"): values for name, values in layer.items()}
    tensors = {f"blk.{blueprint.layers}.{name}": x for name, x in (block | _joint(variant) | (changes or {})).items()}
    if alone:
        tensors |= dict.fromkeys(name for name in blueprint.shapes() if name.startswith("blk."))
    keys = {"block_count": blueprint.layers + 1, "nextn_predict_layers": 1}
    for key in ("attention.head_count_kv", "feed_forward_length"):
        if isinstance(sizes := blueprint.extra.get(key), list):
            keys[key] = [*sizes, max(sizes)]
    metadata = {f"{blueprint.architecture}.{key}": value for key, value in keys.items()} | (metadata or {})
    return write_tiny_model(path, variant, metadata=metadata, tensors=tensors, **options)


class NextnOracle:
    """The head's layer and last norm are all of a transformers model, which is given the joined rows as embeddings."""

    def __init__(self, folder, variant):
        self._joint = {name.split(".")[1]: torch.tensor(values) for name, values in _joint(variant).items()}
        tensors = dict.fromkeys(name for name in VARIANTS[variant].shapes() if name.startswith("blk."))
        for index, layer in enumerate(_head_layers(variant)):
            tensors |= {f"blk.{index}.{name}": values for name, values in layer.items()}
        tensors["output_norm.weight"] = self._joint["shared_head_norm"].numpy()
        head = write_tiny_model(folder / "head-as-model.gguf", variant, tensors=tensors)
        self._head = transformers_model(head, variant, **_SHAPED_AS[variant][1])
        self._model = transformers_model(write_tiny_model(folder / "without-head.gguf", variant), variant)
        self._hidden = {}

    @torch.no_grad()
    def logits(self, context, draft, origin=1, window=None):
        """After `context` and `draft`, of a head whose first row is that of the token at `origin`."""
        if (key := tuple(context[:-1])) not in self._hidden:
            self._hidden[key] = self._model.base_model(torch.tensor([key]), use_cache=False).last_hidden_state[0]
        given, tokens = self._hidden[key][origin - 1 :], context[origin:]
        for token in draft:
            given, tokens = torch.cat([given, self._run(tokens, given, window)[-1:]]), [*tokens, token]
        return self._model.lm_head(self._run(tokens, given, window)[-1]).numpy()

    def _run(self, tokens, given, window):
        embedded = self._model.get_input_embeddings()(torch.tensor(tokens))
        parts = (embedded, self._joint["enorm"]), (given, self._joint["hnorm"])
        joined = torch.cat([torch.rms_norm(x, gain.shape, gain, 1e-5) for x, gain in parts], dim=1)
        back = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
        mask = torch.where((back >= 0) & (back < (window or len(tokens))), 0.0, -torch.inf)[None, None]
        rows = (joined @ self._joint["eh_proj"].T)[None]
        return self._head.base_model(inputs_embeds=rows, attention_mask=mask, use_cache=False).last_hidden_state[0]


_ASSISTANT_WIDTH = 32
_ASSISTANT_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"]
_ASSISTANT_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "q_norm": "attn_q_norm",
    "o_proj": "attn_output",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "layer_scalar": "layer_output_scale",
}


@functools.cache
def _assistant(variant):
    """transformers' own, and its tensors by their GGUF names."""
    own = {key: value for key, value in CONFIGS[variant][1].items() if "moe" not in key and "expert" not in key}
    text = own | {"model_type": "gemma4_text", "layer_types": _ASSISTANT_LAYERS, "num_kv_shared_layers": 3}
    text |= {"vocab_size": VOCAB, "hidden_size": _ASSISTANT_WIDTH, "intermediate_size": 96, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=VARIANTS[variant].width)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tensors = {}
    for key, parameter in model.state_dict().items():
        parts = key.removesuffix(".weight").split(".")
        if parts[-1] != "lm_head":  # which is the embedding
            name = (f"blk.{parts[2]}." if "layers" in parts else "") + _ASSISTANT_NAMES[parts[-1]] + ".weight"
            tensors |= _values({name: tuple(parameter.shape)})
            tensors[name] /= 4 if "q_norm" in name else 1  # or its unscaled attention would magnify each rounding
            parameter.copy_(torch.tensor(tensors[name]))
    return model, tensors


def write_assistant(path, variant="gemma4", **keys):
    blueprint = VARIANTS[variant]
    sliding = [kind == "sliding_attention" for kind in _ASSISTANT_LAYERS]
    keys = {
        **blueprint.metadata(),
        "block_count": 3,
        "nextn_predict_layers": 3,
        "attention.shared_kv_layers": 3,
        "embedding_length": _ASSISTANT_WIDTH,
        "embedding_length_out": blueprint.width,
        "feed_forward_length": 96,
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [blueprint.at("attention.head_count_kv", int(not local)) for local in sliding],
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": None,
        "expert_count": None,
        **keys,
    }
    metadata = dict.fromkeys(f"gemma4.{key}" for key in blueprint.metadata())
    metadata |= {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    tensors = dict.fromkeys(name for name in blueprint.shapes() if name != "rope_freqs.weight") | _assistant(variant)[1]
    metadata["general.architecture"] = "gemma4-assistant"
    return write_tiny_model(path, variant, metadata=metadata, tensors=tensors)


class AssistantOracle:
    def __init__(self, path, variant):
        self._model, self._assistant = transformers_model(path, variant).base_model, _assistant(variant)[0]

    @torch.no_grad()
    def logits(self, context, draft):
        """As transformers' assisted decoding calls it, whose cache keeps one key less than the window."""
        ran = self._model(torch.tensor([context[:-1]]), use_cache=False, return_shared_kv_states=True)
        states = dict(ran.shared_kv_states)
        states["sliding_attention"] = [part[:, :, 1 - WINDOW :] for part in states["sliding_attention"]]
        hidden, position = ran.last_hidden_state[:, -1:], torch.tensor([[len(context) - 1]])
        for token in context[-1], *draft:
            both = torch.cat([self._model.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
            result = self._assistant(inputs_embeds=both, position_ids=position, shared_kv_states=states)
            hidden = result.last_hidden_state
        return np.asarray(result.logits[0, 0])
