"""What every architecture's conversion starts from: config.json's usual fields, and the metadata that they become."""

import math
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from tokend.kernels import elementary
from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.weights import Floats
from tokend.models.families.blocks.metadata import MAX_LAYERS

# Metadata under the architecture's name. None is left out.
Settings = dict[str, int | float | str | bool | list[int] | list[bool] | None]
Size = Annotated[int, Meta(gt=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Layers = Annotated[int, Meta(gt=0, le=MAX_LAYERS)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]


class Architecture(Struct, kw_only=True):
    """The fields are those of config.json, with the defaults that transformers gives them."""

    gguf_name: ClassVar[str]
    ignored_tensors: ClassVar[tuple[str, ...]] = (".rotary_emb.inv_freq",)  # buffers that some checkpoints store
    # A layer's tensors that the gguf package cannot name. With several names, the rows are shared out among them.
    layer_tensors: ClassVar[dict[str, tuple[str, ...]]] = {}

    vocab_size: Size
    tie_word_embeddings: bool | None = False  # None: tied unless the checkpoint has an output matrix

    @property
    def family(self) -> str:
        """The GGUF architecture, which for some model types depends on the kinds of their layers."""
        return self.gguf_name

    @property
    def layers(self) -> int:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def place_head(self, stored_name: str) -> str:
        """A prediction head's tensor gets the name that it would have in one more layer. Any other keeps its own."""
        return stored_name

    def head_settings(self) -> Settings:
        """What changes in `settings` if the checkpoint has a prediction head."""
        return {"block_count": self.layers + 1, "nextn_predict_layers": 1}

    def usual_name(self, stored_name: str) -> str | None:
        """A tensor's name as the gguf package knows it. None for one that the model has no use for."""
        return stored_name

    def layer_names(self, stored_name: str) -> list[str]:
        return list(self.layer_tensors.get(stored_name, ()))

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
    attn_factor: Positive | None = None  # vLLM's, which multiplies the usual magnitude
    mscale: Annotated[float, Meta(ge=0, lt=1e30)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0, lt=1e30)] | None = None
    truncate: bool | None = None
    partial_rotary_factor: Positive | None = None
    long_factor: list[Positive] = []
    short_factor: list[Positive] = []
    llama_4_scaling_beta: float | None = None
    mrope_section: list[Count] = []

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def yarn_multiplier(self, factor: float) -> float | None:
        """By how much the magnitude differs from YaRN's usual one. None where it does not."""
        growth = 0.1 * elementary.log(max(factor, 1))
        if self.attention_factor:
            return self.attention_factor / (1 + growth)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim) / (1 + growth)
        return self.attn_factor


class RotaryDecoder(Architecture, kw_only=True):
    num_hidden_layers: Layers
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
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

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
            raise unsupported(f"the activation {self.hidden_act!r}", "silu")
        return {
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
            **{f"rope.scaling.{key}": value for key, value in self.scaling().items()},
        }

    def scaling(self) -> Settings:
        rope = self.rope
        factor = rope.factor or self.max_position_embeddings / self.trained_length
        if rope.kind in ("default", "llama3"):
            return {}
        if rope.kind == "linear":
            return {"type": "linear", "factor": factor}
        if rope.kind != "yarn":
            raise unsupported(f"the rope scaling {rope.kind!r}", "linear, yarn or llama3")
        return {
            "type": "yarn",
            "factor": factor,
            "original_context_length": self.trained_length,
            "yarn_beta_fast": rope.beta_fast,
            "yarn_beta_slow": rope.beta_slow,
            "attn_factor": rope.yarn_multiplier(factor),
            "yarn_truncate": rope.truncate,
        }

    def extra_tensors(self) -> dict[str, Floats]:
        """Llama 3's scaling is stored as a divisor for each frequency: slow ones are slowed, and fast ones kept."""
        rope = self.rope
        if rope.kind != "llama3":
            return {}
        frequencies = elementary.power(self.rope_base, -np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.trained_length * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9), 0, 1)
        return {"rope_freqs.weight": (1 / (kept + (1 - kept) / (rope.factor or 1))).astype(np.float32)}


def interleave_rope(name: str, values: NDArray[Any], head_size: int) -> NDArray[Any]:
    """transformers' rope turns a head's halves against each other, and that of GGUF's llama turns neighbours."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return values
    if head_size % 2 or len(values) % head_size:
        raise BadModel(f"{name} has {len(values)} rows, which are not heads of {head_size}: check config.json.")
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def unsupported(what: str, known: str) -> Unsupported:
    return Unsupported(f"config.json asks for {what}, and tokend converts only {known}. Use a GGUF of this model.")
