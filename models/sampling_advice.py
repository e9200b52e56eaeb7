"""How a model's publisher advises sampling from it: a file's `general.sampling.*`, under the protocol's names."""

import logging
import reprlib

import numpy as np

from tokend.models.gguf_file import GGUFFile

log = logging.getLogger(__name__)

_PREFIX = "general.sampling."

# By key: the protocol's name for it, its type, and the least and the most that the protocol takes.
_FIELDS: dict[str, tuple[str, type, float, float]] = {
    "temp": ("temperature", float, 0, 1e6),
    "top_k": ("top_k", int, 0, 2**53),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repeat_penalty", float, 1e-6, 1e6),
    "penalty_last_n": ("penalty_window", int, 0, 2**53),
}


def sampling_advice(file: GGUFFile, context: int) -> dict[str, int | float]:
    """Fields that a decode accepts, for a model of `context` tokens. A warning names any other advice."""
    advice: dict[str, int | float] = {}
    for key, value in file.metadata.items():
        if not key.startswith(_PREFIX):
            continue
        if field := _as_field(key.removeprefix(_PREFIX), value, context):
            advice[field[0]] = field[1]
        else:
            log.warning(f"no decode can follow the model's {key[:80]} of {reprlib.repr(value)}")
    return advice


def _as_field(key: str, value: object, context: int) -> tuple[str, int | float] | None:
    if key not in _FIELDS or isinstance(value, bool) or not isinstance(value, int | float):
        return None
    name, kind, least, most = _FIELDS[key]
    if value == -1:  # llama.cpp's way to say that there is no limit
        value = {"top_k": 0, "penalty_last_n": context}.get(key, value)
    if not least <= value <= most or kind(value) != value:
        return None
    # The file holds a float32, so 0.95 was stored as 0.949999988...
    return name, int(value) if kind is int else float(str(np.float32(value)))
