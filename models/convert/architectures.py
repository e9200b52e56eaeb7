"""What each architecture's config.json and tensors become in GGUF, as llama.cpp expects them."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.weights import Floats
from tokend.models.convert.checkpoint import read_json

Settings = dict[str, int | float | str | bool | None]  # metadata under the architecture's name; None is left out
Size = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]


class Architecture(Struct, kw_only=True):
    """The fields are those of config.json, with the defaults that transformers gives them."""

    gguf_name: ClassVar[str]
    ignored_tensors: ClassVar[tuple[str, ...]]  # buffers that some checkpoints store

    vocab_size: Size
    tie_word_embeddings: bool = False

    def settings(self) -> Settings:
        raise NotImplementedError

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """A tensor, by its GGUF name, in GGUF's layout."""
        return values

    def extra_tensors(self) -> dict[str, Floats]:
        return {}


class RopeConfig(Struct):
    rope_type: str | None = None
    type: str | None = None  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def yarn_magnitude(self, factor: float) -> float | None:
        """None where it is the usual one."""
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            growth = 0.1 * math.log(max(factor, 1))
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor


class RotaryDecoder(Architecture, kw_only=True):
    ignored_tensors = (".rotary_emb.inv_freq",)

    num_hidden_layers: Annotated[int, Meta(gt=0, le=4096)]
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None  # the newer name of rope_scaling

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def trained_length(self) -> int:
        return self.rope.original_max_position_embeddings or self.max_position_embeddings

    def settings(self) -> Settings:
        if self.hidden_act != "silu":
            raise _unsupported(f"the activation {self.hidden_act!r}", "silu")
        return {
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads or self.num_attention_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
            **{f"rope.scaling.{key}": value for key, value in self._scaling().items()},
        }

    def _scaling(self) -> Settings:
        rope = self.rope
        factor = rope.factor or self.max_position_embeddings / self.trained_length
        if rope.kind in ("default", "llama3"):
            return {}
        if rope.kind == "linear":
            return {"type": "linear", "factor": factor}
        if rope.kind != "yarn":
            raise _unsupported(f"the rope scaling {rope.kind!r}", "linear, yarn or llama3")
        return {
            "type": "yarn",
            "factor": factor,
            "original_context_length": self.trained_length,
            "yarn_beta_fast": rope.beta_fast,
            "yarn_beta_slow": rope.beta_slow,
            "yarn_attn_factor": rope.yarn_magnitude(factor),
            "yarn_truncate": rope.truncate,
        }

    def extra_tensors(self) -> dict[str, Floats]:
        """Llama 3's scaling is stored as a divisor for each frequency: slow ones are slowed, and fast ones kept."""
        rope = self.rope
        if rope.kind != "llama3":
            return {}
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.trained_length * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return {"rope_freqs.weight": (1 / (kept + (1 - kept) / (rope.factor or 1))).astype(np.float32)}


class Llama(RotaryDecoder, kw_only=True):
    gguf_name = "llama"

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """transformers' rope turns a head's halves against each other, and GGUF's llama turns neighbours."""
        if ".attn_q." not in name and ".attn_k." not in name:
            return values
        if self.head_size % 2 or len(values) % self.head_size:
            raise BadModel(
                f"{name} has {len(values)} rows, which are not heads of {self.head_size}: check config.json."
            )
        return values.reshape(-1, 2, self.head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


class Mistral(Llama, kw_only=True):
    sliding_window: Size | None = 4096

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.sliding_window}


class Qwen2(RotaryDecoder, kw_only=True):
    gguf_name = "qwen2"

    use_sliding_window: bool = False

    def settings(self) -> Settings:
        if self.use_sliding_window:
            raise _unsupported("use_sliding_window", "full attention")
        return super().settings()


class Qwen3(Qwen2, kw_only=True):
    gguf_name = "qwen3"

    head_dim: Size | None = 128


class Gpt2(Architecture, kw_only=True):
    gguf_name = "gpt2"
    ignored_tensors = (".attn.bias", ".attn.masked_bias")

    n_layer: Annotated[int, Meta(gt=0, le=4096)]
    n_embd: Size
    n_head: Size
    n_positions: Size
    n_inner: Size | None = None
    layer_norm_epsilon: Positive = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def settings(self) -> Settings:
        if self.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
            raise _unsupported(f"the activation {self.activation_function!r}", "gelu_new")
        if self.scale_attn_by_inverse_layer_idx or not self.scale_attn_weights:
            raise _unsupported("scale_attn_weights or scale_attn_by_inverse_layer_idx", "their defaults")
        return {
            "block_count": self.n_layer,
            "context_length": self.n_positions,
            "embedding_length": self.n_embd,
            "feed_forward_length": self.n_inner or 4 * self.n_embd,
            "attention.head_count": self.n_head,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon,
        }

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Its layers' matrices are stored as [inputs, outputs]."""
        return values.T if name.startswith("blk.") else values


_BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
}


class _Identity(Struct):
    model_type: str
    quantization_config: dict[str, Any] | None = None


def read_architecture(config: Path) -> Architecture:
    identity = read_json(config, _Identity)
    if identity.model_type not in _BY_MODEL_TYPE:
        raise _unsupported(f"the model_type {identity.model_type!r}", ", ".join(_BY_MODEL_TYPE))
    if identity.quantization_config:
        raise _unsupported(f"weights quantized by {identity.quantization_config.get('quant_method')}", "floats")
    architecture = read_json(config, _BY_MODEL_TYPE[identity.model_type])
    architecture.settings()  # refuses what cannot be converted
    return architecture


def _unsupported(what: str, known: str) -> Unsupported:
    return Unsupported(f"config.json asks for {what}, and tokend converts only {known}. Use a GGUF of this model.")
