"""The metadata and tensor shapes that llama.cpp's converter gives a model of some architecture and sizes."""

from pathlib import Path
from typing import Any

import gguf
from msgspec import Struct

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Keys = dict[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ["t h", "th e", "i n", "e r", "a n", "o n", "r e", "Ġ t", "Ġ a", "Ġ the", "e n", "o r", "a t"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
CONTROL = {name: 256 + len(MERGES) + index for index, name in enumerate(CONTROLS)}
VOCAB = 256 + len(MERGES) + len(CONTROLS)


class Blueprint(Struct, frozen=True):
    architecture: str
    layers: int = 2
    width: int = 64
    inner: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    vocab: int = VOCAB
    context: int = 4096
    experts: int = 0
    experts_used: int = 0
    expert_inner: int = 64
    tied: bool = False  # the output matrix is the embedding table
    fused: bool = False  # projections of one input share a tensor
    biased: tuple[str, ...] = ()  # matrices with a bias, by the start of their names
    rope_factors: tuple[float, ...] = ()
    longrope: tuple[tuple[float, ...], ...] = ()  # the short factors, and the long ones
    extra: Keys = {}  # more metadata, by key without the architecture; None leaves a key out

    def metadata(self) -> Keys:
        keys: Keys = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            f"attention.layer_norm{'' if self.architecture.startswith(('gpt2', 'nemotron')) else '_rms'}_epsilon": 1e-5,
        }
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": self.experts_used}
            keys |= {"expert_feed_forward_length": self.expert_inner}
        return {key: value for key, value in (keys | self.extra).items() if value is not None}

    def shapes(self) -> Shapes:
        """By tensor name, in numpy's order."""
        last_norm = "token_embd_norm" if self.architecture.startswith("lfm2") else "output_norm"
        shapes: Shapes = {"token_embd": (self.vocab, self.width), last_norm: (self.width,)}
        if not self.tied:
            shapes["output"] = (self.vocab, self.width)
        shapes |= {name: (len(factors),) for name, factors in self.factors().items()}
        if self.architecture == "gpt2":
            shapes["position_embd"] = (self.context, self.width)
        if size := self.extra.get("embedding_length_per_layer_input"):
            shapes["per_layer_token_embd"] = (self.vocab, self.layers * size)
            shapes["per_layer_model_proj"] = (self.layers * size, self.width)
            shapes["per_layer_proj_norm"] = (size,)
        for index in range(self.layers):
            layer = _LAYERS[self.architecture](self, index)
            shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}

        named: Shapes = {}
        for name, shape in shapes.items():
            named[name if name.endswith((".scale", ".bias", "ssm_a", "ssm_d")) else f"{name}.weight"] = shape
            if name.rpartition(".")[2].startswith(self.biased) and (len(shape) > 1 or self.architecture == "gpt2"):
                named[f"{name}.bias"] = shape[:-1] or shape
        return named

    def factors(self) -> dict[str, tuple[float, ...]]:
        """The values of the tensors that slow the rope."""
        named = dict(zip(["rope_factors_short", "rope_factors_long"], self.longrope, strict=False))
        return named | ({"rope_freqs": self.rope_factors} if self.rope_factors else {})

    def at(self, key: str, index: int) -> Any:
        value = self.metadata()[key]
        return value[index] if isinstance(value, list) else value


def _norms(size: int, *names: str) -> Shapes:
    return dict.fromkeys(names, (size,))


def _projections(b: Blueprint, fused_name: str, *stack: int, **rows: int) -> Shapes:
    if b.fused:
        return {fused_name: (*stack, sum(rows.values()), b.width)}
    return {name: (*stack, count, b.width) for name, count in rows.items()}


def _attention(b: Blueprint, *, normed: bool = False) -> Shapes:
    q, kv = b.heads * b.head_size, b.kv_heads * b.head_size
    shapes = _projections(b, "attn_qkv", attn_q=q, attn_k=kv, attn_v=kv) | {"attn_output": (b.width, q)}
    return shapes | (_norms(b.head_size, "attn_q_norm", "attn_k_norm") if normed else {})


def _mlp(b: Blueprint, inner: int, suffix: str = "") -> Shapes:
    shapes = {"ffn_gate": (inner, b.width), "ffn_up": (inner, b.width), "ffn_down": (b.width, inner)}
    return {name + suffix: shape for name, shape in shapes.items()}


def _experts(b: Blueprint) -> Shapes:
    shapes = _projections(b, "ffn_gate_up_exps", b.experts, ffn_gate_exps=b.expert_inner, ffn_up_exps=b.expert_inner)
    return shapes | {"ffn_gate_inp": (b.experts, b.width), "ffn_down_exps": (b.experts, b.width, b.expert_inner)}


def _feed_forward(b: Blueprint, index: int) -> Shapes:
    if not b.experts or index < b.extra.get("leading_dense_block_count", 0):
        return _mlp(b, b.inner)
    shared = b.extra.get("expert_shared_feed_forward_length", b.expert_inner * b.extra.get("expert_shared_count", 0))
    biased = b.extra.get("expert_gating_func") == 2 or b.architecture == "nemotron_h_moe"  # routed by a sigmoid
    shapes = _experts(b) | ({"exp_probs_b.bias": (b.experts,)} if biased else {})
    return shapes | (_mlp(b, shared, "_shexp") if shared else {})


def _llama(b: Blueprint, index: int) -> Shapes:
    attention = _attention(b, normed=b.architecture.startswith("qwen3"))
    return _norms(b.width, "attn_norm", "ffn_norm") | attention | _feed_forward(b, index)


def _phi3(b: Blueprint, index: int) -> Shapes:
    mlp = {"ffn_up": (2 * b.inner, b.width), "ffn_down": (b.width, b.inner)}
    return _norms(b.width, "attn_norm", "ffn_norm") | _attention(b) | mlp


def _gpt2(b: Blueprint, index: int) -> Shapes:
    mlp = {"ffn_up": (b.inner, b.width), "ffn_down": (b.width, b.inner)}
    return _norms(b.width, "attn_norm", "ffn_norm") | _attention(b) | mlp


def _gpt_oss(b: Blueprint, index: int) -> Shapes:
    return (
        _norms(b.width, "attn_norm", "post_attention_norm") | _attention(b) | {"attn_sinks": (b.heads,)} | _experts(b)
    )


def _gemma_norms(b: Blueprint) -> Shapes:
    return _norms(b.width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")


def _gemma3(b: Blueprint, index: int) -> Shapes:
    return _gemma_norms(b) | _attention(b, normed=True) | _mlp(b, b.inner)


def _muse_glimmer(b: Blueprint, index: int) -> Shapes:
    return _gemma3(b, index) | {"attn_gate": (b.heads * b.head_size, b.width)}


def _gemma4(b: Blueprint, index: int) -> Shapes:
    local = b.at("attention.sliding_window_pattern", index)
    size = b.extra["attention.key_length_swa"] if local else b.head_size
    q, kv = b.heads * size, b.at("attention.head_count_kv", index) * size
    shapes = _gemma_norms(b) | {"attn_q": (q, b.width), "attn_q_norm": (size,), "attn_output": (b.width, q)}
    if index < b.layers - b.extra["attention.shared_kv_layers"]:
        shapes |= {"attn_k": (kv, b.width), "attn_k_norm": (size,)}
        if local or not b.experts:  # as in the large models, whose global layers use their keys as values
            shapes["attn_v"] = (kv, b.width)
    if b.experts:
        shapes |= _experts(b) | {"ffn_down_exps.scale": (b.experts,)}
        shapes |= _norms(b.width, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    if inputs := b.extra["embedding_length_per_layer_input"]:
        shapes |= {"inp_gate": (inputs, b.width), "proj": (b.width, inputs), "post_norm": (b.width,)}
    return shapes | _mlp(b, b.at("feed_forward_length", index)) | {"layer_output_scale": (1,)}


def _qwen35(b: Blueprint, index: int) -> Shapes:
    shapes = _norms(b.width, "attn_norm", "post_attention_norm")
    if is_head := index >= b.layers - b.extra.get("nextn_predict_layers", 0):
        shapes |= _norms(b.width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        shapes["nextn.eh_proj"] = (b.width, 2 * b.width)
    if (index + 1) % b.extra["full_attention_interval"] and not is_head:
        heads, values = b.extra["ssm.time_step_rank"], b.extra["ssm.inner_size"]
        channels = 2 * b.extra["ssm.group_count"] * b.extra["ssm.state_size"] + values
        if b.architecture == "qwen3next":
            shapes |= _projections(b, "ssm_in", attn_qkv=channels, attn_gate=values) | {"ssm_ba": (2 * heads, b.width)}
        else:
            shapes |= _projections(b, "attn_qkv_gate", attn_qkv=channels, attn_gate=values)
            shapes |= _projections(b, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        shapes |= {"ssm_conv1d": (channels, b.extra["ssm.conv_kernel"]), "ssm_a": (heads,), "ssm_dt.bias": (heads,)}
        shapes |= {"ssm_norm": (values // heads,), "ssm_out": (b.width, values)}
    else:
        q, kv = b.heads * b.head_size, b.kv_heads * b.head_size
        shapes |= {"attn_q": (2 * q, b.width), "attn_k": (kv, b.width), "attn_v": (kv, b.width)}
        shapes |= {"attn_output": (b.width, q)} | _norms(b.head_size, "attn_q_norm", "attn_k_norm")
    return shapes | _feed_forward(b, index) | ({"ffn_gate_inp_shexp": (b.width,)} if b.experts else {})


def _lfm2(b: Blueprint, index: int) -> Shapes:
    shapes = _norms(b.width, "attn_norm", "ffn_norm") | _feed_forward(b, index)
    if b.at("attention.head_count_kv", index):
        return shapes | _attention(b, normed=True)
    projections = {"shortconv.in_proj": (3 * b.width, b.width), "shortconv.out_proj": (b.width, b.width)}
    return shapes | projections | {"shortconv.conv": (b.width, b.extra["shortconv.l_cache"])}


def _attention_or_mamba2(b: Blueprint, index: int) -> Shapes:
    if b.at("attention.head_count_kv", index):
        return _attention(b)
    heads, inner, groups = (b.extra[f"ssm.{key}"] for key in ("time_step_rank", "inner_size", "group_count"))
    channels = inner + 2 * groups * b.extra["ssm.state_size"]
    shapes: Shapes = {"ssm_in": (inner + channels + heads, b.width), "ssm_out": (b.width, inner)}
    shapes |= {"ssm_conv1d": (channels, b.extra["ssm.conv_kernel"]), "ssm_conv1d.bias": (channels,)}
    shapes |= {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_dt.bias": (heads,)}
    return shapes | {"ssm_norm": (groups, inner // groups)}


def _granite_hybrid(b: Blueprint, index: int) -> Shapes:
    return _norms(b.width, "attn_norm", "ffn_norm") | _attention_or_mamba2(b, index) | _feed_forward(b, index)


def _nemotron_h(b: Blueprint, index: int) -> Shapes:
    if not b.at("feed_forward_length", index):
        return _norms(b.width, "attn_norm") | _attention_or_mamba2(b, index)
    gates = ("ffn_gate", "ffn_gate_exps", "ffn_gate_shexp")
    shapes = {name: shape for name, shape in _feed_forward(b, index).items() if name not in gates}
    if size := b.extra.get("moe_latent_size"):
        shapes |= {"ffn_latent_down": (size, b.width), "ffn_latent_up": (b.width, size)}
        shapes |= {"ffn_up_exps": (b.experts, b.expert_inner, size), "ffn_down_exps": (b.experts, size, b.expert_inner)}
    return _norms(b.width, "attn_norm") | shapes


def _deepseek2(b: Blueprint, index: int) -> Shapes:
    """Without the keys that end in _mla, it has the older layout."""
    keys, suffix = b.metadata(), "_mla" if "attention.key_length_mla" in b.extra else ""
    key, value = keys[f"attention.key_length{suffix}"], keys[f"attention.value_length{suffix}"]
    rank, rope = keys["attention.kv_lora_rank"], keys["rope.dimension_count"]
    shapes: Shapes = {"attn_kv_a_mqa": (rank + rope, b.width), "attn_kv_a_norm": (rank,)}
    if q_rank := keys.get("attention.q_lora_rank"):
        shapes |= {"attn_q_a": (q_rank, b.width), "attn_q_a_norm": (q_rank,), "attn_q_b": (b.heads * key, q_rank)}
    else:
        shapes["attn_q"] = (b.heads * key, b.width)
    if suffix:
        shapes |= {"attn_k_b": (b.heads, rank, key - rope), "attn_v_b": (b.heads, value, rank)}
    else:
        shapes["attn_kv_b"] = (b.heads * (key - rope + value), rank)
    shapes["attn_output"] = (b.width, b.heads * value)
    return _norms(b.width, "attn_norm", "ffn_norm") | shapes | _feed_forward(b, index)


_LAYERS = {
    **dict.fromkeys(["llama", "mistral3", "smollm3", "granite", "granitemoe"], _llama),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"], _llama),
    "phi3": _phi3,
    "muse-glimmer": _muse_glimmer,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], _qwen35),
    **dict.fromkeys(["lfm2", "lfm2moe"], _lfm2),
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], _nemotron_h),
    "deepseek2": _deepseek2,
}


def is_quantized(name: str, shape: Shape) -> bool:
    """As in real files, vectors, norms, routers, convolutions and positions stay in float32."""
    plain = ("ffn_gate_inp", "ssm_conv1d", "ssm_norm", "shortconv.conv", "position_embd")
    return name.endswith(".weight") and len(shape) > 1 and not any(part in name for part in plain)


def _byte_spellings() -> list[str]:
    """Byte-level BPE spells a printable byte as itself, and the others as characters from U+0100 up."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return [chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in range(256)]


def _tokenizer(vocab: int) -> Keys:
    plain = _byte_spellings() + [merge.replace(" ", "") for merge in MERGES]
    padding = [f"[PAD{token}]" for token in range(VOCAB, vocab)]
    kinds = gguf.TokenType
    types = [kinds.NORMAL] * len(plain) + [kinds.CONTROL] * len(CONTROLS) + [kinds.UNUSED] * len(padding)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": plain + CONTROLS + padding,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": CONTROL["<|endoftext|>"],
        "tokenizer.ggml.eos_token_id": CONTROL["<|im_end|>"],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def start_file(path: Path, blueprint: Blueprint, name: str, overrides: Keys | None = None) -> gguf.GGUFWriter:
    """A writer that holds the metadata and a byte-level tokenizer. `overrides` go by whole key; None removes one."""
    architecture = blueprint.architecture
    keys: Keys = {"general.architecture": architecture, "general.name": name}
    keys |= {f"{architecture}.{key}": value for key, value in blueprint.metadata().items()}
    keys |= _tokenizer(blueprint.vocab) | (overrides or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        if type(value) is int:
            (writer.add_uint32 if 0 <= value < 2**32 else writer.add_int64)(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer
