"""Files from ollama's store, read as if llama.cpp's converter had written them.

ollama has a converter of its own. It names some keys and tensors differently, leaves out settings that its engine has
built in, and keeps image and audio encoders in the model's file. No key says who wrote a file, so each change here
waits for a key, value or tensor that llama.cpp's converter never writes.
"""

import logging
from collections.abc import Callable, Mapping

from tokend.kernels.errors import Unsupported
from tokend.models.gguf_file import GGUFFile
from tokend.models.string_table import StringTable

log = logging.getLogger(__name__)

ADVICE = "It is in ollama's own layout, so use a GGUF of this model from Hugging Face"

_NOT_THE_TEXT_MODEL = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_PRE = "tokenizer.ggml.pre"
# ollama writes "default" for a pre-tokenizer that it does not know, as its engine has one for each architecture.
_PRE_TOKENIZERS = {
    **dict.fromkeys(["qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"], "qwen2"),
    **dict.fromkeys(["qwen35", "qwen35moe"], "qwen35"),
    "gpt-oss": "gpt-4o",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "mistral3": "tekken",
}
_YARN_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}


def translate(file: GGUFFile) -> GGUFFile:
    """The same object, unless something in the file is ollama's."""
    family = file.metadata.get("general.architecture")
    if not isinstance(family, str) or "token_embd.weight" not in file.tensors:
        return file
    header = _Header(file, family)
    header.tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_NOT_THE_TEXT_MODEL)}
    if family in _BY_FAMILY:
        try:
            _BY_FAMILY[family](header)
        except Unsupported as error:
            raise Unsupported(f"{file.path}: {error.message}. {ADVICE}.") from None
    if header.metadata.get(_PRE) == "default" and header.metadata.get("tokenizer.ggml.model") == "gpt2":
        header.metadata[_PRE] = _PRE_TOKENIZERS.get(header.family, "default")
    if (header.metadata, header.tensors) == (file.metadata, file.tensors):
        return file
    if "tokenizer.chat_template" not in file.metadata:
        log.warning("ollama keeps chat templates outside its files, so this one cannot chat")
    return file.read_as(header.metadata, header.tensors)


class _Header:
    """A copy to change. Keys are given without the architecture in front."""

    def __init__(self, file: GGUFFile, family: str) -> None:
        self.family = family
        self.metadata = dict(file.metadata)
        self.tensors = dict(file.tensors)

    def get(self, key: str) -> object:
        return self.metadata.get(f"{self.family}.{key}")

    def set(self, key: str, value: object) -> None:
        """None removes it."""
        self.metadata[f"{self.family}.{key}"] = value
        if value is None:
            del self.metadata[f"{self.family}.{key}"]

    def set_missing(self, values: Mapping[str, object]) -> None:
        for key, value in values.items():
            self.metadata.setdefault(f"{self.family}.{key}", value)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        """ollama writes 0 for a number that config.json lacks, so such a key is dropped."""
        for old, new in names.items():
            if value := self.metadata.pop(f"{self.family}.{old}", None):
                self.set(new, value)

    def rename_family(self, family: str) -> None:
        for key in [key for key in self.metadata if key.startswith(f"{self.family}.")]:
            self.metadata[family + key.removeprefix(self.family)] = self.metadata.pop(key)
        self.family = self.metadata["general.architecture"] = family

    def rename_tensors(self, names: Mapping[str, str]) -> None:
        """By their names within a layer."""
        for name in list(self.tensors):
            own = name.split(".", 2)[-1] if name.startswith("blk.") else name
            if own in names and (new := name.removesuffix(own) + names[own]) not in self.tensors:
                self.tensors[new] = self.tensors.pop(name)

    def rows(self, ending: str) -> int | None:
        """Of the first tensor whose name ends so."""
        return next((tensor.shape[0] for name, tensor in self.tensors.items() if name.endswith(ending)), None)


def _gemma3(header: _Header) -> None:
    own_keys = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count")
    if header.get("rope.freq_base") is not None and all(header.get(key) is None for key in own_keys):
        return
    if "dense.0.weight" in header.tensors:
        raise Unsupported("it is EmbeddingGemma, which makes vectors and no text")
    header.rename_keys({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    header.rename_keys(_YARN_KEYS)
    header.set_missing({"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6})
    # The 4B, 12B and 27B models slow their rope, and their files do not say so. The first ones understate the context.
    layers, context = header.get("block_count"), header.get("context_length")
    if (layers in (34, 48, 62) or context == 131072) and header.get("rope.scaling.type") is None:
        header.set("rope.scaling.type", "linear")
        header.set("rope.scaling.factor", 8.0)
    if layers == 26:  # the 1B model's file has Gemma 2's cap, which it was not trained with
        header.set("final_logit_softcapping", None)
    header.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if isinstance(values := header.metadata.get(key), StringTable | list):
            # The image token comes last, and has no embedding.
            header.metadata[key] = values[: header.tensors["token_embd.weight"].shape[0]]


def _gemma4(header: _Header) -> None:
    header.rename_tensors({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})
    if header.metadata.get("tokenizer.ggml.model") == "llama" and header.metadata.get("tokenizer.ggml.merges"):
        header.metadata["tokenizer.ggml.model"] = "gemma4"


def _gpt_oss(header: _Header) -> None:
    if header.rows(".ffn_gate_up_exps.weight"):
        raise Unsupported("its experts' gate and up rows alternate, as in ollama's first release of gpt-oss")
    header.rename_family("gpt-oss")
    header.set_missing({"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False})
    header.rename_tensors(
        {
            "attn_out.weight": "attn_output.weight",
            "attn_out.bias": "attn_output.bias",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm.weight": "post_attention_norm.weight",
        }
    )


def _llama(header: _Header) -> None:
    """Its Llama 3 files are older than the key that names a pre-tokenizer."""
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, StringTable | list) and tokens[128009:128010] == ["<|eot_id|>"]
    if is_llama3 and header.metadata.get(_PRE, "default") == "default":
        header.metadata[_PRE] = "llama-bpe"


def _mistral3(header: _Header) -> None:
    if header.get("rope.scaling.mscale") not in (None, 1):
        raise Unsupported("its rope.scaling.mscale is not 1")
    header.set("rope.scaling.mscale", None)
    header.rename_keys(_YARN_KEYS | {"rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier"})
    header.rename_keys({"rope.scaling_beta": "attention.temperature_scale"})
    if header.get("rope.scaling.type") in ("", "default"):
        header.set("rope.scaling.type", "none")


def _delta_net(header: _Header) -> None:
    if header.get("ssm.v_head_reordered") not in (None, header.family != "qwen3next"):
        raise Unsupported("ssm.v_head_reordered gives its value heads another order than this architecture's")
    header.rename_tensors({"ssm_dt": "ssm_dt.bias"})


def _lfm2(header: _Header) -> None:
    if "output_norm.weight" in header.tensors and "token_embd_norm.weight" not in header.tensors:
        header.rename_tensors({"output_norm.weight": "token_embd_norm.weight"})
        header.set("feed_forward_length", header.rows(".ffn_gate.weight"))  # it holds the width before its rounding
        header.metadata[_PRE] = "lfm2"


def _glm_flash(header: _Header) -> None:
    """It gives a head's sizes where llama.cpp gives the compressed cache's, and the other way round."""
    header.rename_family("deepseek2")
    rank, turned = header.get("attention.kv_lora_rank"), header.get("rope.dimension_count")
    if isinstance(rank, int) and isinstance(turned, int):
        header.rename_keys({f"attention.{kind}_length": f"attention.{kind}_length_mla" for kind in ("key", "value")})
        header.set("attention.key_length", rank + turned)
        header.set("attention.value_length", rank)
        header.set("attention.head_count_kv", 1)
    header.set_missing({"expert_gating_func": 2})  # a sigmoid
    header.metadata[_PRE] = "glm4"


def _nemotron(header: _Header) -> None:
    if latent := header.rows(".ffn_latent_in.weight"):
        header.set_missing({"moe_latent_size": latent})
        header.rename_tensors(
            {"ffn_latent_in.weight": "ffn_latent_down.weight", "ffn_latent_out.weight": "ffn_latent_up.weight"}
        )


_BY_FAMILY: dict[str, Callable[[_Header], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm_flash,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h_moe": _nemotron,
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], _delta_net),
}
