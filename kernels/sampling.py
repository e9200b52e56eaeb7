"""What a backend's sampler is asked, and what it answers.

A draw is Gumbel-max: the token with the highest logit / temperature + noise(seed, position, token). In 64-bit
wrapping arithmetic, with `mix` as SplitMix64's finalizer and G = 0x9E3779B97F4A7C15:

    bits  = mix(mix(seed ^ mix(position + G)) + (token + 1) * G)
    noise = -log(-log(((bits >> 12) + 0.5) / 2**52))
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.weights import Floats

LOGPROB_FLOOR = -9999.0
GOLDEN, FIRST_MIXER, SECOND_MIXER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

_WORD = (1 << 64) - 1


def _mix(bits: Any) -> Any:
    """Of an int, or an array of uint64."""
    bits = (bits ^ bits >> 30) * FIRST_MIXER & _WORD
    bits = (bits ^ bits >> 27) * SECOND_MIXER & _WORD
    return bits ^ bits >> 31


def noise_key(seed: int, position: int) -> int:
    """The part of the formula above that is the same for every token."""
    return int(_mix(seed ^ _mix(position + GOLDEN & _WORD)))


def noise_bits(seed: int, position: int, tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    bits: NDArray[np.uint64] = _mix(tokens.astype(np.uint64) * GOLDEN + (noise_key(seed, position) + GOLDEN & _WORD))
    return bits


class Sampling(Struct, frozen=True, dict=True):
    """Applied in this order: bias, penalties, the draw's mask, temperature, top-k, top-p, min-p.

    Ties go to the lowest id, in the filters too. Top-p keeps the shortest run of best tokens whose share of what
    top-k left reaches it.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # below 2**64
    bias: Mapping[int, float] = {}
    repeat_penalty: float = 1.0  # divides a positive logit, and multiplies a negative one
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """The biased tokens and their biases. They may be the whole vocabulary, so they are listed only once."""
        return np.fromiter(self.bias, np.int32), np.fromiter(self.bias.values(), np.float64)


class Draw(Struct, frozen=True):
    row: int  # of the logits
    position: int  # that the drawn token will have
    sampling: Sampling
    recent: Sequence[int] = ()  # the tokens that penalties count
    mask: NDArray[np.uint32] | None = None  # token t is allowed if bit t % 32 of word t // 32 is set
    alternatives: int | None = None  # how many of the best tokens to report; None skips log-probabilities
    ranked: int = 0  # how many of the best tokens to put in `Pick.ranking`, which costs far less than `alternatives`


class Pick(Struct, frozen=True):
    """Log-probabilities come from the raw logits, floored at LOGPROB_FLOOR."""

    token: int | None  # None if the row holds a logit that is not finite, or the mask allows nothing
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    # The best tokens in order, each with its raw logit less the first's. After the first, they may be estimates.
    ranking: Sequence[tuple[int, float]] = ()


class Logits(Protocol):
    """Rows of logits that stay on their device. They are valid until the backend next runs a step or its head."""

    def sample(self, draws: Sequence[Draw]) -> list[Pick]: ...

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """Each token's log-probability in its row, as a `Pick` would give it; NaN for a row that is not finite."""

    def read(self, row: int) -> Floats: ...
