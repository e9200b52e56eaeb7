"""The architectures whose every layer attends: what their config.json and tensors become, as llama.cpp expects."""

import math
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from tokend.kernels import elementary
from tokend.kernels.weights import Floats
from tokend.models.convert.config import (
    Architecture,
    Count,
    Layers,
    Positive,
    RotaryDecoder,
    Settings,
    Size,
    interleave_rope,
    unsupported,
)


class Llama(RotaryDecoder, kw_only=True):
    gguf_name = "llama"

    num_attention_heads: Size = 32  # the larger SmolVLMs leave it out

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return interleave_rope(name, values, self.head_size)


class Mistral(Llama, kw_only=True):
    sliding_window: Size | None = 4096

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.sliding_window}


class Mistral3(Mistral, kw_only=True):
    gguf_name = "mistral3"

    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    def settings(self) -> Settings:
        return super().settings() | {"attention.temperature_scale": self.rope.llama_4_scaling_beta}

    def scaling(self) -> Settings:
        """This family's files give YaRN's magnitude by one of the two numbers that it is made of."""
        rope = self.rope
        if rope.kind != "yarn" or rope.attention_factor or rope.mscale != 1 or not rope.mscale_all_dim:
            raise unsupported("another rope than Ministral's", "yarn with an mscale of 1 and an mscale_all_dim")
        return super().scaling() | {"attn_factor": None, "yarn_log_multiplier": rope.mscale_all_dim}


class SmolLm3(Llama, kw_only=True):
    gguf_name = "smollm3"

    rope_theta: Positive = 2e6
    tie_word_embeddings: bool | None = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has rope
    no_rope_layer_interval: Size = 4

    def settings(self) -> Settings:
        if self.use_sliding_window:
            raise unsupported("use_sliding_window", "full attention")
        usual = [(index + 1) % self.no_rope_layer_interval for index in range(self.layers)]
        return super().settings() | {"attention.rope_pattern": [bool(on) for on in self.no_rope_layers or usual]}


class Granite(Llama, kw_only=True):
    gguf_name = "granite"

    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }


class GraniteMoe(Granite, kw_only=True):
    gguf_name = "granitemoe"
    layer_tensors: ClassVar[dict[str, tuple[str, ...]]] = {
        "block_sparse_moe.input_linear.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "block_sparse_moe.output_linear.weight": ("ffn_down_exps.weight",),
    }

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def settings(self) -> Settings:
        used = self.num_experts_per_tok if self.num_local_experts else 0
        return super().settings() | {"expert_count": self.num_local_experts, "expert_used_count": used}


class Phi3(RotaryDecoder, kw_only=True):
    gguf_name = "phi3"

    rms_norm_eps: Positive = 1e-5
    original_max_position_embeddings: Annotated[int, Meta(gt=1, lt=2**31)] = 4096
    partial_rotary_factor: Positive = 1.0
    sliding_window: Size | None = None

    def settings(self) -> Settings:
        turned = int(self.head_size * (self.rope.partial_rotary_factor or self.partial_rotary_factor))
        return super().settings() | {
            "rope.dimension_count": turned,
            "attention.sliding_window": self.sliding_window or 0,
        }

    def scaling(self) -> Settings:
        rope, trained = self.rope, self.original_max_position_embeddings
        if rope.kind == "default":
            return {"original_context_length": trained}
        if rope.kind not in ("longrope", "su", "yarn") or not (rope.long_factor and rope.short_factor):
            raise unsupported(f"the rope scaling {rope.kind!r}", "longrope, with its long and short factors")
        factor = max(rope.factor or self.max_position_embeddings / trained, 1)
        magnitude = rope.attention_factor or math.sqrt(1 + elementary.log(factor) / elementary.log(trained))
        return {"original_context_length": trained, "attn_factor": magnitude}

    def extra_tensors(self) -> dict[str, Floats]:
        factors = {"long": self.rope.long_factor, "short": self.rope.short_factor}
        return {f"rope_factors_{key}.weight": np.array(values, np.float32) for key, values in factors.items() if values}


class Qwen2(RotaryDecoder, kw_only=True):
    gguf_name = "qwen2"

    use_sliding_window: bool = False

    def settings(self) -> Settings:
        if self.use_sliding_window:
            raise unsupported("use_sliding_window", "full attention")
        return super().settings()


class Qwen3(Qwen2, kw_only=True):
    gguf_name = "qwen3"

    head_dim: Size | None = 128


class _Qwen3Vision(Struct):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3Vl(Qwen3, kw_only=True):
    gguf_name = "qwen3vl"

    rope_theta: Positive = 5e5
    vision_config: _Qwen3Vision = field(default_factory=_Qwen3Vision)

    def settings(self) -> Settings:
        sections = self.rope.mrope_section or [24, 20, 20]
        return super().settings() | {
            "rope.dimension_sections": sections + [0] * (4 - len(sections)),
            "n_deepstack_layers": len(self.vision_config.deepstack_visual_indexes),
        }


class Gpt2(Architecture, kw_only=True):
    gguf_name = "gpt2"
    ignored_tensors = (".attn.bias", ".attn.masked_bias")

    n_layer: Layers
    n_embd: Size
    n_head: Size
    n_positions: Size
    n_inner: Size | None = None
    layer_norm_epsilon: Positive = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool | None = True

    @property
    def layers(self) -> int:
        return self.n_layer

    def settings(self) -> Settings:
        if self.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
            raise unsupported(f"the activation {self.activation_function!r}", "gelu_new")
        if self.scale_attn_by_inverse_layer_idx or not self.scale_attn_weights:
            raise unsupported("scale_attn_weights or scale_attn_by_inverse_layer_idx", "their defaults")
        return {
            "context_length": self.n_positions,
            "embedding_length": self.n_embd,
            "feed_forward_length": self.n_inner or 4 * self.n_embd,
            "attention.head_count": self.n_head,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon,
        }

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Its layers' matrices are stored as [inputs, outputs]."""
        return values.T if name.startswith("blk.") else values
