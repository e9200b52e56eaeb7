"""Typed, range-checked access to one architecture's keys. Files come from strangers, so no value is trusted."""

import reprlib
from collections.abc import Mapping

from tokend.kernels.errors import BadModel, Unsupported

MAX_LAYERS = 1024
_MAX_COUNT = 2**31 - 1
_LEAST_NUMBER, _MAX_NUMBER = 1e-15, 1e15  # such that products of a few still fit float32

# Keys that change the maths of some architectures, with the values that change nothing; in GGUF, 0 often means unset.
# Any other value is refused unless the adapter has read the key.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1, 3),  # a softmax, before or after the choice
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_sigmoid_capping": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "num_loops": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.beta_fast": (0, 32),  # this and the next three are ollama's spellings
    "rope.scaling.beta_slow": (0, 1),
    "rope.scaling.mscale_all_dim": (0,),
    "rope.scaling_beta": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
}


class Metadata:
    """Keys are given without the architecture in front. One with no default is required."""

    def __init__(self, values: Mapping[str, object], architecture: str, ctx: int | None = None) -> None:
        self.ctx = ctx  # the context limit that was asked for, if any
        self.choices: set[str] = set()  # whatever decides the maths besides the file's bytes; see `Model.variant`
        self._values = values
        self._prefix = f"{architecture}."
        self._read: set[str] = set()
        self.blocks = self.count("block_count", most=MAX_LAYERS)
        # Trailing blocks that only predict further tokens are no part of the model's own answer.
        self.layers = self.blocks - self.count("nextn_predict_layers", 0, least=0, most=self.blocks - 1)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def count(
        self, key: str, default: int | None = None, *, layer: int | None = None, least: int = 1, most: int = _MAX_COUNT
    ) -> int:
        """With `layer`, the file may hold a list with an entry per layer."""
        value = self._get(key, default, layer)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.invalid(key, "a number")
        if value != 0 and not _LEAST_NUMBER <= value <= _MAX_NUMBER:
            raise self.invalid(key, f"a number from {_LEAST_NUMBER:g} to {_MAX_NUMBER:g}")
        if above is not None and value <= above:
            raise self.invalid(key, f"a number above {above:g}")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        """The first `count` of a list."""
        values = self._get(key, None)
        first = values[:count] if isinstance(values, list) else []
        if len(first) < count or not all(type(value) in (int, float) and 0 <= value <= _MAX_NUMBER for value in first):
            raise self.invalid(key, f"a list of {count} numbers, none negative,")
        return [float(value) for value in first]

    def scale(self, key: str, default: float = 1.0) -> float:
        """A factor, where 0 means unset."""
        return self.number(key, 0.0) or default

    def flag(self, key: str, default: bool | None = None, *, layer: int | None = None) -> bool:
        value = self._get(key, default, layer)
        if not isinstance(value, int) or value not in (0, 1):
            raise self.invalid(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: str, *others: str) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        if value not in (default, *others):
            raise self.unsupported(key, f"it knows {', '.join((default, *others))}")
        return value

    def names(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.invalid(key, "a list of strings")
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), list)

    def invalid(self, key: str, expected: str) -> BadModel:
        return BadModel(f"{self._quote(key)}, where {expected} is needed")

    def unsupported(self, key: str, reason: str) -> Unsupported:
        return Unsupported(f"{self._quote(key)}, which tokend cannot run: {reason}")

    def refuse_unread(self) -> None:
        for key, neutral in _NEUTRAL.items():
            if key in self and key not in self._read and self._get(key, None) not in neutral:
                raise self.unsupported(key, "this architecture's adapter would ignore it")

    def _quote(self, key: str) -> str:
        name = self._prefix + key
        return f"{name} is {reprlib.repr(self._values[name]) if name in self._values else 'absent'}"

    def _get(self, key: str, default: object, layer: int | None = None) -> object:
        self._read.add(key)
        value = self._values.get(self._prefix + key, default)
        if layer is None or not isinstance(value, list):
            return value
        if len(value) not in (self.layers, self.blocks):
            raise self.invalid(key, f"an entry for each of {self.blocks} layers")
        return value[layer]
