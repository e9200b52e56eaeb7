"""The architectures that mix attention with Mamba-2 or a short convolution, as llama.cpp expects them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gguf
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from tokend.kernels import elementary
from tokend.kernels.errors import BadModel
from tokend.models.convert.checkpoint import as_floats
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
from tokend.models.convert.decoders import GraniteMoe
from tokend.models.families.blocks.metadata import MAX_LAYERS

# The names that config.json files give to kinds of layer, old and new, each with its usual one.
_ATTENTION = dict.fromkeys(["attention", "full_attention", "*"], "attention")
_MAMBA = dict.fromkeys(["mamba", "linear_attention", "M"], "mamba")


def _layer_kinds(named: Sequence[str], known: Mapping[str, str], count: int) -> list[str]:
    if unknown := set(named) - set(known):
        raise unsupported(f"a layer of the type {min(unknown)!r}", ", ".join(dict.fromkeys(known.values())))
    if not named or len(named) != count:
        raise BadModel(f"config.json gives the types of {len(named)} layers, and has {count}. Download it again.")
    return [known[name] for name in named]


def _only_in(kinds: Sequence[str], kind: str, size: int) -> list[int]:
    """GGUF tells the kinds of layer apart by which of their sizes are 0."""
    return [size if each == kind else 0 for each in kinds]


def _mamba_settings(*, kernel: int, state: int, groups: int, inner: int, heads: int, limit: object) -> Settings:
    if limit not in (None, [0, float("inf")], [0, {"__float__": "Infinity"}]):
        raise unsupported("a time_step_limit", "time steps from 0 up")
    return {
        "ssm.conv_kernel": kernel,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.inner_size": inner,
        "ssm.time_step_rank": heads,
    }


def _rearrange_mamba(name: str, values: NDArray[Any], groups: int) -> NDArray[Any]:
    if name.endswith(".ssm_a"):  # the checkpoint holds the logarithm of each head's rate of decay
        return -elementary.exp(as_floats(values)).astype(np.float32).reshape(-1, 1)
    if name.endswith(".ssm_d"):
        return values.reshape(-1, 1)
    if name.endswith(".ssm_norm.weight") and values.size % groups == 0:
        return values.reshape(groups, -1)
    return values.reshape(len(values), -1) if name.endswith(".ssm_conv1d.weight") else values


class GraniteHybrid(GraniteMoe, kw_only=True):
    """Granite 4. Its models with no Mamba layer are plain Granites in GGUF."""

    layer_tensors: ClassVar[dict[str, tuple[str, ...]]] = {
        "mamba.dt_bias": ("ssm_dt.bias",),
        "shared_mlp.input_linear.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
        "shared_mlp.output_linear.weight": ("ffn_down_shexp.weight",),
        **GraniteMoe.layer_tensors,
    }

    layer_types: list[str] | None = None
    position_embedding_type: str | None = None
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    time_step_limit: Any = None

    @property
    def kinds(self) -> list[str]:
        return _layer_kinds(self.layer_types or ["mamba"] * self.layers, _ATTENTION | _MAMBA, self.layers)

    @property
    def family(self) -> str:
        return "granitehybrid" if "mamba" in self.kinds else "granitemoe" if self.num_local_experts else "granite"

    def settings(self) -> Settings:
        experts = self.num_local_experts
        settings = super().settings() | {
            "feed_forward_length": self.intermediate_size if experts else self.shared_intermediate_size,
            "rope.scaling.finetuned": self.position_embedding_type == "rope",  # llama.cpp's switch for having a rope
            "expert_shared_feed_forward_length": self.shared_intermediate_size,
        }
        if "mamba" not in self.kinds:
            return settings
        settings["attention.head_count_kv"] = _only_in(self.kinds, "attention", self.kv_heads)
        return settings | _mamba_settings(
            kernel=self.mamba_d_conv,
            state=self.mamba_d_state,
            groups=self.mamba_n_groups,
            inner=self.mamba_expand * self.hidden_size,
            heads=self.mamba_n_heads,
            limit=self.time_step_limit,
        )

    def layer_names(self, stored_name: str) -> list[str]:
        """With no other experts, the shared one is an ordinary feed-forward network."""
        names = super().layer_names(stored_name)
        return names if self.num_local_experts else [name.replace("_shexp", "") for name in names]

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return _rearrange_mamba(name, super().rearrange(name, values), self.mamba_n_groups)


class NemotronH(Architecture, kw_only=True):
    """Each layer is one of attention, Mamba-2, a feed-forward network or experts."""

    layer_tensors: ClassVar[dict[str, tuple[str, ...]]] = {
        "mixer.dt_bias": ("ssm_dt.bias",),
        "mixer.gate.e_score_correction_bias": ("exp_probs_b.bias",),
        "mixer.experts.up_proj.weight": ("ffn_up_exps.weight",),
        "mixer.experts.down_proj.weight": ("ffn_down_exps.weight",),
        **{f"{name}.weight": (f"nextn.{name}.weight",) for name in ("enorm", "hnorm", "eh_proj")},
        "final_layernorm.weight": ("nextn.shared_head_norm.weight",),
        "experts_norm.weight": ("post_attention_norm.weight",),
    }

    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_hidden_layers: Layers | None = None
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str = ""  # the older form of layers_block_type, with a character for each layer
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    sliding_window: Size | None = None
    layer_norm_epsilon: Positive = 1e-5
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4
    time_step_limit: Any = None
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Size | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    @property
    def kinds(self) -> list[str]:
        named = self.layers_block_type or list(self.hybrid_override_pattern)
        known = _ATTENTION | _MAMBA | {"mlp": "mlp", "-": "mlp", "moe": "moe", "E": "moe"}
        return _layer_kinds(named, known, self.num_hidden_layers or min(len(named), MAX_LAYERS))

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def family(self) -> str:
        return "nemotron_h_moe" if "moe" in self.kinds else "nemotron_h"

    def settings(self) -> Settings:
        if (self.mlp_hidden_act, self.mamba_hidden_act) != ("relu2", "silu"):
            raise unsupported(f"the activations {self.mlp_hidden_act} and {self.mamba_hidden_act}", "relu2 and silu")
        if self.sliding_window:
            raise unsupported("a sliding_window", "full attention")
        mamba = _mamba_settings(
            kernel=self.conv_kernel,
            state=self.ssm_state_size,
            groups=self.n_groups,
            inner=self.mamba_num_heads * self.mamba_head_dim,
            heads=self.mamba_num_heads,
            limit=self.time_step_limit,
        )
        return {
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self._inner_widths(),
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": _only_in(self.kinds, "attention", self.num_key_value_heads),
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon,
            "attention.layer_norm_rms_epsilon": self.layer_norm_epsilon,
            "rope.scaling.finetuned": False,
            **mamba,
            **(self._expert_settings() if "moe" in self.kinds else {}),
        }

    def place_head(self, stored_name: str) -> str:
        """The head is a layer of attention and one of experts, which GGUF keeps in one block."""
        name = stored_name.replace("mtp.layers.1.norm.", "mtp.layers.1.experts_norm.")
        return re.sub(r"^mtp\.layers\.[01]\.", f"backbone.layers.{self.layers}.", name)

    def head_settings(self) -> Settings:
        kinds = [*self.kinds, "attention"]
        return super().head_settings() | {
            "feed_forward_length": [*self._inner_widths(), self.moe_intermediate_size],
            "attention.head_count_kv": _only_in(kinds, "attention", self.num_key_value_heads),
        }

    def _inner_widths(self) -> list[int]:
        return [{"mlp": self.intermediate_size, "moe": self.moe_intermediate_size}.get(kind, 0) for kind in self.kinds]

    def _expert_settings(self) -> Settings:
        return {
            "expert_count": self.n_routed_experts,
            "expert_used_count": self.num_experts_per_tok,
            "expert_feed_forward_length": self.moe_intermediate_size,
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": self.moe_shared_expert_intermediate_size,
            "expert_group_count": self.n_group,
            "expert_group_used_count": self.topk_group,
            "expert_weights_norm": self.norm_topk_prob,
            "expert_weights_scale": self.routed_scaling_factor,
            "moe_latent_size": self.moe_latent_size,
        }

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return _rearrange_mamba(name, interleave_rope(name, values, self.head_dim), self.n_groups)


class Lfm2(RotaryDecoder, kw_only=True):
    gguf_name = "lfm2"

    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = field(default=1e-5, name="norm_eps")
    tie_word_embeddings: bool | None = None  # config.json has two names for it
    layer_types: list[str] | None = None
    full_attn_idxs: list[int] | None = None  # the older form of layer_types
    kernel: Size = field(default=3, name="conv_L_cache")
    block_ff_dim: Size | None = None  # the older name of intermediate_size
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256

    def settings(self) -> Settings:
        attending = range(self.layers) if self.full_attn_idxs is None else self.full_attn_idxs
        named = self.layer_types or ["attention" if index in attending else "conv" for index in range(self.layers)]
        kinds = _layer_kinds(named, _ATTENTION | {"conv": "conv"}, self.layers)
        return super().settings() | {
            "feed_forward_length": self._inner_width(),
            "attention.head_count_kv": _only_in(kinds, "attention", self.kv_heads),
            "shortconv.l_cache": self.kernel,
        }

    def _inner_width(self) -> int:
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        width = 2 * width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    def rearrange(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(len(values), -1) if name.endswith(".shortconv.conv.weight") else values


class Lfm2Moe(Lfm2, kw_only=True):
    gguf_name = "lfm2moe"
    layer_tensors: ClassVar[dict[str, tuple[str, ...]]] = {
        "feed_forward.expert_bias": ("exp_probs_b.bias",),
        "feed_forward.experts.w1.weight": ("ffn_gate_exps.weight",),
        "feed_forward.experts.w2.weight": ("ffn_down_exps.weight",),
        "feed_forward.experts.w3.weight": ("ffn_up_exps.weight",),
    }

    block_auto_adjust_ff_dim: bool = False
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def settings(self) -> Settings:
        if not self.norm_topk_prob or self.routed_scaling_factor != 1:
            raise unsupported("another norm_topk_prob or routed_scaling_factor", "experts whose shares add up to 1")
        return super().settings() | {
            "leading_dense_block_count": self.num_dense_layers,
            "expert_count": self.num_experts,
            "expert_used_count": self.num_experts_per_tok,
            "expert_feed_forward_length": self.moe_intermediate_size,
            "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        }
