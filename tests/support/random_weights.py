"""Random matrices of any weight type, made directly as valid blocks."""

import gguf
import numpy as np
from numpy.typing import NDArray

from tokend.kernels.weights import Weight, WeightType, dequantize

# Where each block keeps its float16 factors. Every other byte may hold anything.
_HALF_FIELDS = {
    WeightType.Q4_1: (0, 2),
    WeightType.Q5_1: (0, 2),
    WeightType.Q2_K: (80, 82),
    WeightType.Q3_K: (108,),
    WeightType.Q4_K: (0, 2),
    WeightType.Q5_K: (0, 2),
    WeightType.Q6_K: (208,),
    WeightType.TQ1_0: (52,),
    WeightType.TQ2_0: (64,),
}
# The second factor over the first, such that the weights' mean is near 0.
_OFFSET_RATIOS = {
    WeightType.Q4_1: -7.5,
    WeightType.Q5_1: -15.5,
    WeightType.Q2_K: 1.5,
    WeightType.Q4_K: 7.5,
    WeightType.Q5_K: 15.5,
}


def scale_bytes(kind: WeightType) -> list[int]:
    """The bytes of a block that cannot hold just anything, since its weights might not be finite."""
    special = {WeightType.MXFP4: [0], WeightType.NVFP4: [], WeightType.IQ1_M: [49, 51, 53, 55]}
    return special.get(kind, [at + byte for at in _HALF_FIELDS.get(kind, (0,)) for byte in (0, 1)])


def _blocks(rng: np.random.Generator, kind: WeightType, count: int, scale: float) -> NDArray[np.uint8]:
    blocks = np.frombuffer(rng.bytes(count * kind.block_bytes), np.uint8).reshape(count, -1).copy()
    factors = rng.uniform(0.5, 1.5, (count, 1)) * scale
    if kind is WeightType.MXFP4:
        blocks[:, :1] = np.round(np.log2(factors)) + 128
        return blocks
    if kind is WeightType.NVFP4:  # four E4M3 numbers, which step evenly below 2**-6
        factors = 2 * rng.uniform(0.5, 1.5, (count, 4)) * scale
        blocks[:, :4] = np.round(np.where(factors < 2**-6, factors * 2**9, 8 * np.log2(factors) + 56))
        return blocks
    if kind is WeightType.IQ1_M:  # the float16 is cut into the top nibbles of the last four 16-bit fields
        nibbles = factors.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return blocks
    if kind in (WeightType.TQ2_0, WeightType.Q2_0):  # their codes mean -1 to 2, so only this brings the mean to 0
        factors *= rng.choice([-1, 1], (count, 1))
    for at, ratio in zip(_HALF_FIELDS.get(kind, (0,)), (1, _OFFSET_RATIOS.get(kind, 0)), strict=False):
        blocks[:, at : at + 2] = (factors * ratio).astype("<f2").view(np.uint8)
    return blocks


def random_weight(
    rng: np.random.Generator, kind: WeightType, rows: int, columns: int, experts: int | None = None
) -> Weight:
    """Its product with unit-sized inputs is about unit-sized."""
    shape, spread = (rows,) if experts is None else (experts, rows), columns**-0.5
    if kind.block_weights == 1:
        data = gguf.quantize(
            rng.standard_normal((*shape, columns), np.float32) * spread, gguf.GGMLQuantizationType(kind)
        )
    else:
        unit_spread = dequantize(kind, _blocks(rng, kind, 64, 1.0)).std()
        data = _blocks(rng, kind, int(np.prod(shape)) * columns // kind.block_weights, spread / unit_spread)
    return Weight(f"random {kind.name}", kind, data.view(np.uint8).reshape(*shape, -1))
