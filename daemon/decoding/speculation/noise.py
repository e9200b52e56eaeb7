"""The noise of a coming draw, by the formula in kernels/sampling.py, so that a guess can favour what will be drawn."""

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.sampling import noise_bits


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.int32]) -> NDArray[np.float64]:
    """Of a few tokens. Its last bits are numpy's, so no answer may depend on it."""
    bits = noise_bits(seed, position, tokens)
    return -np.log(-np.log(((bits >> 12) + 0.5) / 2**52))
