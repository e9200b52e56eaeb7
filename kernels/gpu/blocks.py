"""Takes GGUF's quantized blocks apart, with torch operations that run on the GPU."""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from tokend.kernels.weights import WeightType


class Blocks(Struct, frozen=True):
    """A weight is (value of its code) * scale * sub-scale + offset * sub-offset. Each tensor has a row per block."""

    codes: Tensor  # unsigned bytes
    scale: Tensor  # float32, one per block
    offset: Tensor | None = None
    sub_scales: Tensor | None = None  # integers, one per group of a block of 256
    sub_offsets: Tensor | None = None


def split_blocks(kind: WeightType, data: Tensor) -> Blocks:
    return _SPLITTERS[kind](data.reshape(-1, kind.block_bytes))


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Of each `run` bytes: the lowest `bits` of all of them, then the next `bits`, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return torch.flatten(data.reshape(len(data), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1, 1)


def _half(data: Tensor, at: int) -> Tensor:
    return data[:, at : at + 2].flatten().view(torch.float16).float()[:, None]


def _q4_0(data: Tensor) -> Blocks:
    return Blocks(_fields(data[:, 2:], 4, 16), _half(data, 0))


def _q4_1(data: Tensor) -> Blocks:
    return Blocks(_fields(data[:, 4:], 4, 16), _half(data, 0), _half(data, 2))


def _five_bit_codes(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q5_0(data: Tensor) -> Blocks:
    return Blocks(_five_bit_codes(data[:, 2:]), _half(data, 0))


def _q5_1(data: Tensor) -> Blocks:
    return Blocks(_five_bit_codes(data[:, 4:]), _half(data, 0), _half(data, 2))


def _q8_0(data: Tensor) -> Blocks:
    return Blocks(data[:, 2:] ^ 0x80, _half(data, 0))


def _mxfp4(data: Tensor) -> Blocks:
    return Blocks(_fields(data[:, 1:], 4, 16), torch.exp2(data[:, :1].double() - 127).float())


def _q2_k(data: Tensor) -> Blocks:
    return Blocks(
        _fields(data[:, 16:80], 2, 32), _half(data, 80), -_half(data, 82), data[:, :16] & 15, data[:, :16] >> 4
    )


def _q3_k(data: Tensor) -> Blocks:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32) << 2
    sub_scales = _fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4) << 4
    return Blocks(codes, _half(data, 108), sub_scales=sub_scales.int() - 32)


def _with_six_bit_scales(data: Tensor, codes: Tensor) -> Blocks:
    scales, offsets, rest = data[:, 4:8], data[:, 8:12], data[:, 12:16]
    sub_scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1)
    sub_offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], dim=1)
    return Blocks(codes, _half(data, 0), -_half(data, 2), sub_scales, sub_offsets)


def _q4_k(data: Tensor) -> Blocks:
    return _with_six_bit_scales(data, _fields(data[:, 16:], 4, 32))


def _q5_k(data: Tensor) -> Blocks:
    return _with_six_bit_scales(data, _fields(data[:, 48:], 4, 32) | _fields(data[:, 16:48], 1, 32) << 4)


def _q6_k(data: Tensor) -> Blocks:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) << 4
    return Blocks(codes, _half(data, 208), sub_scales=data[:, 192:208].view(torch.int8))


def _iq4_xs(data: Tensor) -> Blocks:
    sub_scales = _fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1) << 4
    return Blocks(_fields(data[:, 8:], 4, 16), _half(data, 0), sub_scales=sub_scales.int() - 32)


_SPLITTERS: dict[WeightType, Callable[[Tensor], Blocks]] = {
    WeightType.Q4_0: _q4_0,
    WeightType.Q4_1: _q4_1,
    WeightType.Q5_0: _q5_0,
    WeightType.Q5_1: _q5_1,
    WeightType.Q8_0: _q8_0,
    WeightType.MXFP4: _mxfp4,
    WeightType.IQ4_NL: _q4_0,
    WeightType.IQ4_XS: _iq4_xs,
    WeightType.Q2_K: _q2_k,
    WeightType.Q3_K: _q3_k,
    WeightType.Q4_K: _q4_k,
    WeightType.Q5_K: _q5_k,
    WeightType.Q6_K: _q6_k,
}
