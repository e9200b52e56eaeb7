"""Which conversion a folder's config.json asks for."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from tokend.models.convert import decoders, hybrids
from tokend.models.convert.checkpoint import read_config
from tokend.models.convert.config import Architecture, unsupported

_BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": decoders.Llama,
    "mistral": decoders.Mistral,
    "ministral3": decoders.Mistral3,
    "smollm3": decoders.SmolLm3,
    "granite": decoders.Granite,
    "granitemoe": decoders.GraniteMoe,
    "phi3": decoders.Phi3,
    "qwen2": decoders.Qwen2,
    "qwen3": decoders.Qwen3,
    "qwen3_vl_text": decoders.Qwen3Vl,
    "gpt2": decoders.Gpt2,
    "granitemoehybrid": hybrids.GraniteHybrid,
    "nemotron_h": hybrids.NemotronH,
    "lfm2": hybrids.Lfm2,
    "lfm2_moe": hybrids.Lfm2Moe,
}


class _Identity(Struct):
    model_type: str
    quantization_config: dict[str, Any] | None = None


def read_architecture(folder: Path) -> Architecture:
    """Refuses all that config.json alone shows cannot be converted."""
    identity = read_config(folder, _Identity)
    if identity.model_type not in _BY_MODEL_TYPE:
        raise unsupported(f"the model_type {identity.model_type!r}", ", ".join(_BY_MODEL_TYPE))
    if identity.quantization_config:
        raise unsupported(f"weights quantized by {identity.quantization_config.get('quant_method')}", "floats")
    architecture = read_config(folder, _BY_MODEL_TYPE[identity.model_type])
    architecture.settings()
    return architecture
