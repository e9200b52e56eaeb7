"""A folder's generation_config.json, as GGUF metadata: advice on sampling, and tokens never to draw."""

from pathlib import Path
from typing import Annotated

import gguf
from msgspec import Meta, Struct

from tokend.models.convert.checkpoint import read_json

_Integer = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
_Number = Annotated[float, Meta(ge=-1e30, le=1e30)]


class _GenerationConfig(Struct):
    temperature: _Number | None = None
    top_k: _Integer | None = None
    top_p: _Number | None = None
    min_p: _Number | None = None
    repetition_penalty: _Number | None = None
    suppress_tokens: list[_Integer] | None = None


def add_generation_config(writer: gguf.GGUFWriter, folder: Path) -> None:
    config = read_json(folder / "generation_config.json", _GenerationConfig, optional=True)
    numbers = {
        "temp": config.temperature,
        "top_p": config.top_p,
        "min_p": config.min_p,
        "penalty_repeat": config.repetition_penalty,
    }
    for key, number in numbers.items():
        if number is not None:
            writer.add_float32(f"general.sampling.{key}", number)
    if config.top_k is not None:
        writer.add_int32("general.sampling.top_k", config.top_k)
    if config.suppress_tokens:
        writer.add_array("tokenizer.ggml.suppress_tokens", config.suppress_tokens)
