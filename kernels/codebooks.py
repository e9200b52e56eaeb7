"""The codebooks of the IQ1, IQ2 and IQ3 types, from the `gguf` package.

These types store an index for each run of 4 or 8 columns. With a block's float16 `scale` and a group's small integer
`sub_scale`, a weight is scale * (2 * sub_scale + 1) * unit * (its value in the indexed entry) * (its own sign).
"""

import functools

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokend.kernels.weights import WeightType

_UNITS = {
    WeightType.IQ1_S: 1 / 8,
    WeightType.IQ1_M: 1 / 8,
    WeightType.IQ2_XXS: 1 / 8,
    WeightType.IQ2_XS: 1 / 8,
    WeightType.IQ2_S: 1 / 8,
    WeightType.IQ3_XXS: 1 / 4,
    WeightType.IQ3_S: 1.0,
}
CODEBOOK_TYPES = frozenset(_UNITS)


class Codebook(Struct, frozen=True):
    entries: NDArray[np.int8]  # [entries, columns of a run]
    unit: float
    has_signs: bool  # the entries are magnitudes, and blocks hold a sign for each column


@functools.cache
def codebook(kind: WeightType) -> Codebook:
    from gguf import quants

    source = getattr(quants, kind.name)
    source.init_grid()
    grid = source.grid.reshape(source.grid_shape)
    has_signs = kind not in (WeightType.IQ1_S, WeightType.IQ1_M)
    if not has_signs:
        # IQ1 shifts an entry up or down by `delta`. The bit that says which becomes the top bit of the index.
        grid = np.concatenate([grid + source.delta, grid - source.delta]) / _UNITS[kind]
    return Codebook(grid.astype(np.int8), _UNITS[kind], has_signs)
