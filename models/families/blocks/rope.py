"""Rotary position embeddings from a file's `rope.*` keys."""

import math

import numpy as np
from msgspec.structs import replace

from tokend.kernels import elementary
from tokend.kernels.elementary import Doubles
from tokend.kernels.errors import BadModel
from tokend.kernels.graph import AXES, Rope
from tokend.kernels.weights import Floats
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors

DEFAULT_BASE = 10000.0
_LONGROPE = ("rope_factors_short", "rope_factors_long")


def read_rope(
    metadata: Metadata, tensors: Tensors, head_size: int, *, interleaved: bool = False, base: float | None = None
) -> Rope:
    """With the file's frequency factors and scaling."""
    base = base or metadata.number("rope.freq_base", DEFAULT_BASE, above=1)
    frequencies = _frequencies(metadata, "rope.dimension_count", head_size, base)
    kind, factor = _scaling(metadata)
    if "rope_freqs" in tensors:
        frequencies /= _factors(tensors, "rope_freqs", frequencies.size)
    if any(name in tensors for name in _LONGROPE):
        frequencies /= _longrope_factors(metadata, tensors, frequencies.size)
    elif kind == "longrope":
        raise metadata.unsupported("rope.scaling.type", "the file lacks LongRoPE's factors")

    magnitude = metadata.number("rope.scaling.attn_factor", 1.0, above=0)
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        slowed = _yarn_ramp(metadata, frequencies.size, base)
        frequencies *= 1 - slowed + slowed / factor
        magnitude *= _yarn_magnitude(metadata)
    return Rope(frequencies.astype(np.float32), interleaved, magnitude)


def read_window_rope(metadata: Metadata, head_size: int) -> Rope:
    """For window layers with a base of their own. They never see far, so no scaling applies."""
    base = metadata.number("rope.freq_base_swa", DEFAULT_BASE, above=1)
    width_key = "rope.dimension_count_swa" if "rope.dimension_count_swa" in metadata else "rope.dimension_count"
    return Rope(_frequencies(metadata, width_key, head_size, base).astype(np.float32), interleaved=False)


def with_image_axes(rope: Rope, metadata: Metadata) -> Rope:
    """Qwen's pairs take turns to follow an image's time, row and column, until a section is used up; then time.

    On text the three are equal.
    """
    if "rope.dimension_sections" not in metadata:
        return rope
    turn, axes = np.divmod(np.arange(rope.frequencies.size), AXES)
    sections = np.array(metadata.numbers("rope.dimension_sections", AXES))
    return replace(rope, axes=np.where(turn < sections[axes], axes, 0))


def yarn_mscale(metadata: Metadata, mscale: float = 1.0) -> float:
    """1 + 0.1 * mscale * ln(factor), by which YaRN sharpens attention. It is 1 in a file without YaRN."""
    kind, factor = _scaling(metadata)
    return 1 + 0.1 * mscale * elementary.log(max(factor, 1)) if kind == "yarn" else 1.0


def original_context(metadata: Metadata) -> int:
    """The length that the model was trained on before its rope was stretched."""
    return metadata.count("rope.scaling.original_context_length", 0, least=0) or metadata.count("context_length")


def _scaling(metadata: Metadata) -> tuple[str, float]:
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in metadata else "rope.scale_linear"
    return metadata.choice("rope.scaling.type", "linear", "none", "yarn", "longrope"), metadata.scale(factor_key)


def _factors(tensors: Tensors, name: str, pairs: int) -> Floats:
    factors = tensors.floats(name, pairs)
    if not (factors > 1e-6).all():
        raise BadModel(f"{name}.weight holds a factor that is not positive")
    return factors


def _longrope_factors(metadata: Metadata, tensors: Tensors, pairs: int) -> Floats:
    """The context limit chooses, not the position, so that stored keys stay valid as a context grows."""
    factors = {name: _factors(tensors, name, pairs) for name in _LONGROPE}
    chosen = _LONGROPE[(metadata.ctx or metadata.count("context_length")) > original_context(metadata)]
    metadata.choices.add(chosen)
    return factors[chosen]


def _yarn_magnitude(metadata: Metadata) -> float:
    """llama.cpp's converter writes either of two settings under one key, and only the value tells which it was.

    transformers' `attention_factor` is the whole magnitude, which sharpens attention and so is at least 1. vLLM's
    `attn_factor` multiplies the usual magnitude: DeepSeek-R1-0528-Qwen3 has 0.878, to bring it back to 1.
    """
    usual = yarn_mscale(metadata)
    stated = metadata.number("rope.scaling.yarn_attn_factor", usual, above=0)
    if stated >= 1:
        return stated
    metadata.choices.add("yarn_attn_factor_multiplies")  # state saved when it replaced the magnitude is not valid
    return usual * stated


def _frequencies(metadata: Metadata, width_key: str, head_size: int, base: float) -> Doubles:
    width = metadata.count(width_key, head_size, most=head_size)
    if width % 2:
        raise metadata.invalid(width_key, f"an even number of each head's {head_size} elements")
    return elementary.power(base, -np.arange(0, width, 2, dtype=np.float64) / width)


def _yarn_ramp(metadata: Metadata, pairs: int, base: float) -> Doubles:
    """How far each pair is slowed: 0 if it turned often over the trained length, rising to 1 if it hardly did."""
    trained = original_context(metadata)

    def pair_that_turns(key: str, default: float) -> float:
        turns = metadata.number(key, default, above=0)
        return pairs * elementary.log(trained / (2 * math.pi * turns)) / elementary.log(base)

    low, high = pair_that_turns("rope.scaling.yarn_beta_fast", 32), pair_that_turns("rope.scaling.yarn_beta_slow", 1)
    if metadata.flag("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float64) - low) / max(high - low, 0.001), 0, 1)
    extrapolation = metadata.number("rope.scaling.yarn_ext_factor", 1.0)
    if extrapolation > 1:
        raise metadata.invalid("rope.scaling.yarn_ext_factor", "a number from 0 to 1")
    return 1 - kept * extrapolation
