"""The text encoders' architectures: what their config.json and tensors become, as llama.cpp expects."""

import re
from typing import Any

from msgspec import field
from numpy.typing import NDArray

from tokend.models.convert.checkpoint import as_floats
from tokend.models.convert.config import (
    Architecture,
    Count,
    Layers,
    Positive,
    RopeConfig,
    Settings,
    Size,
    unsupported,
)
from tokend.models.convert.decoders import Qwen3

_MASKED_WORD_HEAD = ("cls.", "lm_head.", "vocab_")


class Bert(Architecture, kw_only=True):
    gguf_name = "bert"
    ignored_tensors = (".position_ids", ".token_type_ids")

    num_hidden_layers: Layers
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def first_position(self) -> int:
        return 0

    def settings(self) -> Settings:
        if self.hidden_act != "gelu":
            raise unsupported(f"the activation {self.hidden_act!r}", "gelu")
        if self.position_embedding_type != "absolute" or self.is_decoder:
            raise unsupported("is_decoder or relative positions", "encoders with absolute positions")
        return {
            "context_length": max(0, self.max_position_embeddings - self.first_position),
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.layer_norm_epsilon": self.layer_norm_eps,
            "attention.causal": False,
        }

    def usual_name(self, stored_name: str) -> str | None:
        """A cross-encoder's pooler and classifier get the names of RoBERTa's two layers, which do the same."""
        name = (
            re.sub(r"^(bert|roberta|distilbert)\.", "", stored_name)
            .replace(".gamma", ".weight")
            .replace(".beta", ".bias")
        )
        if name.startswith(_MASKED_WORD_HEAD):
            return None
        name = re.sub(r"^classifier\.(?=weight|bias)", "classifier.out_proj.", name)
        return name.replace("pooler.dense.", "classifier.dense.")

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return values[self.first_position :] if name == "position_embd.weight" else values


class Roberta(Bert, kw_only=True):
    pad_token_id: Count = 1

    @property
    def first_position(self) -> int:
        """Its positions count from the one after the padding token's id."""
        return self.pad_token_id + 1

    def usual_name(self, stored_name: str) -> str | None:
        return None if "pooler." in stored_name else super().usual_name(stored_name)


class DistilBert(Bert, kw_only=True):
    num_hidden_layers: Layers = field(name="n_layers")
    hidden_size: Size = field(name="dim")
    intermediate_size: Size = field(name="hidden_dim")
    num_attention_heads: Size = field(name="n_heads")
    hidden_act: str = field(name="activation", default="gelu")


class NomicBert(Architecture, kw_only=True):
    """Nomic's own config.json has GPT-2's names for the sizes, and transformers' has BERT's."""

    gguf_name = "nomic-bert"
    ignored_tensors = (".position_ids", ".token_type_ids", ".inv_freq")

    n_layer: Layers | None = None
    n_embd: Size | None = None
    n_inner: Size | None = None
    n_head: Size | None = None
    num_hidden_layers: Layers = 12
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_attention_heads: Size = 12
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    max_trained_positions: Size | None = None  # past which Nomic's code stretches the rope to suit each batch
    layer_norm_epsilon: Positive | None = None
    layer_norm_eps: Positive = 1e-12
    activation_function: str = "swiglu"
    hidden_act: str = "silu"
    rotary_emb_base: Positive = 1000.0
    rope_parameters: RopeConfig = field(default_factory=RopeConfig)
    rotary_emb_fraction: float = 1.0
    rotary_emb_interleaved: bool = False
    prenorm: bool = False
    moe_every_n_layers: int = 0

    @property
    def layers(self) -> int:
        return self.n_layer or self.num_hidden_layers

    def settings(self) -> Settings:
        if (self.activation_function, self.hidden_act) != ("swiglu", "silu") or self.prenorm or self.moe_every_n_layers:
            raise unsupported("experts, prenorm or another activation", "the layers of nomic-embed-text v1 and v1.5")
        if self.rotary_emb_fraction != 1 or self.rotary_emb_interleaved or self.rope_parameters.kind != "default":
            raise unsupported("a partial, interleaved or scaled rope", "the plain one")
        return {
            "context_length": self.max_trained_positions or self.max_position_embeddings,
            "embedding_length": self.n_embd or self.hidden_size,
            "feed_forward_length": self.n_inner or self.intermediate_size,
            "attention.head_count": self.n_head or self.num_attention_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon or self.layer_norm_eps,
            "attention.causal": False,
            "rope.freq_base": self.rope_parameters.rope_theta or self.rotary_emb_base,
        }

    def usual_name(self, stored_name: str) -> str | None:
        return None if stored_name.startswith("pooler.") else stored_name


class GemmaEmbedding(Architecture, kw_only=True):
    gguf_name = "gemma-embedding"

    num_hidden_layers: Layers
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131072
    query_pre_attn_scalar: Positive = 256
    rms_norm_eps: Positive = 1e-6
    hidden_activation: str = "gelu_pytorch_tanh"
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[str] | None = None
    use_bidirectional_attention: bool | None = False
    attn_logit_softcapping: float | None = None
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    rope_scaling: RopeConfig | None = None
    rope_parameters: dict[str, RopeConfig] = field(default_factory=dict)

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    def settings(self) -> Settings:
        if not self.use_bidirectional_attention or self.attn_logit_softcapping:
            raise unsupported("causal or capped attention", "EmbeddingGemma's")
        if self.hidden_activation != "gelu_pytorch_tanh" or self.query_pre_attn_scalar != self.head_dim:
            raise unsupported("another activation or scale of queries", "EmbeddingGemma's")
        full, window = (self.rope_parameters.get(f"{kind}_attention", RopeConfig()) for kind in ("full", "sliding"))
        if {rope.kind for rope in (full, window, self.rope_scaling or full)} != {"default"}:
            raise unsupported("a scaled rope", "the plain one")
        usual = [(index + 1) % self.sliding_window_pattern > 0 for index in range(self.layers)]
        windowed = [kind == "sliding_attention" for kind in self.layer_types or ()] or usual
        return {
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "attention.causal": False,
            "attention.sliding_window": self.sliding_window,
            "attention.sliding_window_pattern": windowed,
            "rope.freq_base": full.rope_theta or self.rope_theta,
            "rope.freq_base_swa": window.rope_theta or self.rope_local_base_freq,
        }

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Gemma multiplies by one more than a norm's weight."""
        return as_floats(values) + 1 if name.endswith("norm.weight") else values


class PooledQwen3(Qwen3, kw_only=True):
    is_causal: bool = True
    use_bidirectional_attention: bool = False

    def settings(self) -> Settings:
        return super().settings() | {"attention.causal": self.is_causal and not self.use_bidirectional_attention}

    def usual_name(self, stored_name: str) -> str | None:
        return "classifier.out_proj.weight" if stored_name == "score.weight" else stored_name
