"""What a decode is asked to do, and what it reports."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from tokend.kernels.sampling import Sampling

Finish = Literal["eos", "stop", "length", "context", "deadline", "cancelled"]


class ConstraintSpec(Struct, frozen=True):
    """Exactly one of the first four."""

    json_schema: Mapping[str, object] | bool | None = None
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF
    choices: Sequence[str] | None = None
    start: int | None = None  # the position where it began, if before this decode


class DecodeOptions(Struct, frozen=True):
    sampling: Sampling = Sampling()
    max_tokens: int = 256
    penalty_window: int = 64
    stop: Sequence[str] = ()
    max_lines: int | None = None  # stop at the end of this many lines
    min_indent: int | None = None  # stop before a later line, not blank, that is indented by fewer columns
    ignore_eos: bool = False
    logprobs: int | None = None
    heal: bool = False
    speculate: bool = True
    prediction: Sequence[int] = ()
    constraint: ConstraintSpec | None = None


class Emitted(Struct, frozen=True):
    """A token whose text is settled."""

    token: int
    text: str
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


class Decoded(Struct, frozen=True):
    text: str
    tokens: list[int]
    finish: Finish
    drafted: int
    accepted: int
    healed: int
