"""The noise of a coming draw, by the formula in kernels/sampling.py, so that a guess can favour what will be drawn."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN = 0x9E3779B97F4A7C15
_WORD = (1 << 64) - 1


def _mix(bits: Any) -> Any:
    """Of an int, or an array of uint64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return bits ^ bits >> 31


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.int32]) -> NDArray[np.float64]:
    """Of a few tokens. Its last bits are numpy's, so no answer may depend on it."""
    stream = _mix(seed ^ _mix(position + _GOLDEN & _WORD))
    bits: NDArray[np.uint64] = _mix(tokens.astype(np.uint64) * _GOLDEN + (stream + _GOLDEN & _WORD))
    return -np.log(-np.log(((bits >> 12) + 0.5) / 2**52))
