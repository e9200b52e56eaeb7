"""Weight matrices as GGUF stores them: each row a run of quantized blocks."""

from enum import IntEnum

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class WeightType(IntEnum):
    """The types that every backend runs, by GGML's numbers. Importing `gguf` for them would slow start-up."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42

    @property
    def block_weights(self) -> int:
        return _BLOCKS[self][0]

    @property
    def block_bytes(self) -> int:
        return _BLOCKS[self][1]


_BLOCKS = {
    WeightType.F32: (1, 4),
    WeightType.F16: (1, 2),
    WeightType.BF16: (1, 2),
    WeightType.Q4_0: (32, 18),
    WeightType.Q4_1: (32, 20),
    WeightType.Q5_0: (32, 22),
    WeightType.Q5_1: (32, 24),
    WeightType.Q8_0: (32, 34),
    WeightType.IQ4_NL: (32, 18),
    WeightType.MXFP4: (32, 17),
    WeightType.Q2_K: (256, 84),
    WeightType.Q3_K: (256, 110),
    WeightType.Q4_K: (256, 144),
    WeightType.Q5_K: (256, 176),
    WeightType.Q6_K: (256, 210),
    WeightType.IQ4_XS: (256, 136),
    WeightType.IQ3_S: (256, 110),
    WeightType.IQ3_XXS: (256, 98),
    WeightType.IQ2_S: (256, 82),
    WeightType.IQ2_XS: (256, 74),
    WeightType.IQ2_XXS: (256, 66),
    WeightType.IQ1_M: (256, 56),
    WeightType.IQ1_S: (256, 50),
    WeightType.TQ2_0: (256, 66),
    WeightType.TQ1_0: (256, 54),
    WeightType.Q2_0: (64, 18),
    WeightType.Q1_0: (128, 18),
    WeightType.NVFP4: (64, 36),
}


class Weight(Struct, frozen=True, eq=False):
    """A matrix, or a stack of them with one per expert. Backends load each object once, however often it is used."""

    name: str
    type: WeightType
    data: NDArray[np.uint8]  # [rows, row bytes] or [experts, rows, row bytes]; each matrix is contiguous
    mapped: bool = False  # `data` views a read-only file mapping, whose pages a backend may drop once it has a copy
    scale: Floats | None = None  # [experts or 1]: a factor of all of a matrix's values, as NVFP4 files have

    @property
    def experts(self) -> int | None:
        return int(self.data.shape[0]) if self.data.ndim == 3 else None

    @property
    def rows(self) -> int:
        return int(self.data.shape[-2])

    @property
    def columns(self) -> int:
        return int(self.data.shape[-1]) // self.type.block_bytes * self.type.block_weights

    def row_range(self, start: int, stop: int) -> "Weight":
        """Part of a fused tensor, without a copy."""
        return replace(self, name=f"{self.name}[{start}:{stop}]", data=self.data[..., start:stop, :])

    def floats(self, expert: int | None = None, rows: list[int] | slice = slice(None)) -> Floats:
        """Some rows of the matrix, or of one expert's, dequantized and scaled."""
        values = dequantize(self.type, (self.data if expert is None else self.data[expert])[rows])
        return values if self.scale is None else values * self.scale[expert or 0]


def dequantize(kind: WeightType, data: NDArray[np.uint8]) -> Floats:
    """Along the last axis, which holds whole blocks."""
    if kind in (WeightType.Q1_0, WeightType.Q2_0):
        # The gguf package lacks these. A block is a float16 scale, then its columns' codes from the lowest bit up.
        blocks = np.ascontiguousarray(data).reshape(-1, kind.block_bytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        values = 2 * bits - 1 if kind is WeightType.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return np.asarray(values * blocks[:, :2].view("<f2"), np.float32).reshape(*data.shape[:-1], -1)

    import gguf

    return gguf.dequantize(data, gguf.GGMLQuantizationType(kind))
