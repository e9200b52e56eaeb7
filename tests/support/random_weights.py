"""Random matrices of any weight type, made directly as valid blocks."""

import gguf
import numpy as np
from numpy.typing import NDArray

from tokend.kernels.weights import Weight, WeightType

# Where each block keeps its float16 factors. Every other byte may hold anything.
_HALF_FIELDS = {
    WeightType.Q4_1: (0, 2),
    WeightType.Q5_1: (0, 2),
    WeightType.Q2_K: (80, 82),
    WeightType.Q3_K: (108,),
    WeightType.Q4_K: (0, 2),
    WeightType.Q5_K: (0, 2),
    WeightType.Q6_K: (208,),
}
# The second factor over the first, such that the weights' mean is near 0.
_OFFSET_RATIOS = {
    WeightType.Q4_1: -7.5,
    WeightType.Q5_1: -15.5,
    WeightType.Q2_K: 1.5,
    WeightType.Q4_K: 7.5,
    WeightType.Q5_K: 15.5,
}


def _blocks(rng: np.random.Generator, kind: WeightType, count: int, scale: float) -> NDArray[np.uint8]:
    blocks = np.frombuffer(rng.bytes(count * kind.block_bytes), np.uint8).reshape(count, -1).copy()
    factors = rng.uniform(0.5, 1.5, (count, 1)) * scale
    if kind is WeightType.MXFP4:
        blocks[:, :1] = np.round(np.log2(factors)) + 128
        return blocks
    for at, ratio in zip(_HALF_FIELDS.get(kind, (0,)), (1, _OFFSET_RATIOS.get(kind, 0)), strict=False):
        blocks[:, at : at + 2] = (factors * ratio).astype("<f2").view(np.uint8)
    return blocks


def random_weight(
    rng: np.random.Generator, kind: WeightType, rows: int, columns: int, experts: int | None = None
) -> Weight:
    """Its product with unit-sized inputs is about unit-sized."""
    shape, spread = (rows,) if experts is None else (experts, rows), columns**-0.5
    ggml_type = gguf.GGMLQuantizationType(kind)
    if kind.block_weights == 1:
        data = gguf.quantize(rng.standard_normal((*shape, columns), np.float32) * spread, ggml_type)
    else:
        unit_spread = gguf.dequantize(_blocks(rng, kind, 64, 1.0), ggml_type).std()
        data = _blocks(rng, kind, int(np.prod(shape)) * columns // kind.block_weights, spread / unit_spread)
    return Weight(f"random {kind.name}", kind, data.view(np.uint8).reshape(*shape, -1))
