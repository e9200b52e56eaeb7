"""Takes GGUF's quantized blocks apart, with torch operations that run on the GPU."""

from collections.abc import Callable

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tokend.kernels.codebooks import codebook
from tokend.kernels.weights import WeightType


class Blocks(Struct, frozen=True):
    """A weight is (value of its code) * scale * sub-scale + offset * sub-offset. Each tensor has a row per block."""

    codes: Tensor  # unsigned bytes
    scale: Tensor  # float32, one per block
    offset: Tensor | None = None
    sub_scales: Tensor | None = None  # integers, one per group; in NVFP4, E4M3 bytes
    sub_offsets: Tensor | None = None
    indexes: Tensor | None = None  # into the type's codebook, which gives the values; a code is then just a sign bit


def split_blocks(kind: WeightType, data: Tensor) -> Blocks:
    blocks = _SPLITTERS[kind](data.reshape(-1, kind.block_bytes))
    return blocks if blocks.indexes is None else replace(blocks, scale=blocks.scale * codebook(kind).unit)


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


def _nvfp4(data: Tensor) -> Blocks:
    sub_scales = torch.where(data[:, :4] == 0x7F, 0, data[:, :4] & 0x7F)  # E4M3's NaN counts as zero
    return Blocks(_fields(data[:, 4:], 4, 8), torch.ones(len(data), 1, device=data.device), sub_scales=sub_scales)


def _q1_0(data: Tensor) -> Blocks:
    return Blocks(_fields(~data[:, 2:], 1, 1), _half(data, 0))  # as sign bits


def _q2_0(data: Tensor) -> Blocks:
    return Blocks(_fields(data[:, 2:], 2, 1), _half(data, 0))


def _tq1_0(data: Tensor) -> Blocks:
    """A byte is a fraction, and its first base-3 digits are codes."""
    runs = (data[:, :32], 5), (data[:, 32:48], 5), (data[:, 48:52], 4)
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], dim=1)
    return Blocks((fractions.short() * 3 >> 8).to(torch.uint8), _half(data, 52))


def _tq2_0(data: Tensor) -> Blocks:
    return Blocks(_fields(data[:, :64], 2, 32), _half(data, 64))


def _integers(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Wider integers from the bytes along the last axis. They are signed, so mask what is shifted out of them."""
    return data.clone(memory_format=torch.contiguous_format).flatten().view(dtype).view(len(data), -1).int()


def _split_bits(words: Tensor, bits: int) -> Tensor:
    """The lowest four fields of each word."""
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=words.device)
    return torch.flatten(words[..., None] >> shifts & (1 << bits) - 1, 1)


def _with_parity(sevens: Tensor) -> Tensor:
    """Eight sign bits from each seven: the count of negatives is even."""
    signs = _fields(sevens.to(torch.uint8), 1, 1).view(len(sevens), -1, 8)
    signs[..., 7] = signs.sum(2, dtype=torch.uint8) & 1
    return signs.flatten(1)


def _indexed(signs: Tensor, scale: Tensor, sub_scales: Tensor, low: Tensor, high: Tensor | None = None) -> Blocks:
    indexes = low.int() if high is None else low.int() | high.int() << 8
    return Blocks(signs, scale, sub_scales=2 * sub_scales + 1, indexes=indexes)


def _iq1_s(data: Tensor) -> Blocks:
    groups = _integers(data[:, 34:], torch.int16)
    high = _split_bits(groups, 3) | (groups >> 12 & 8).repeat_interleave(4, dim=1)
    return _indexed(data[:, :0], _half(data, 0), groups >> 12 & 7, data[:, 2:34], high)


def _iq1_m(data: Tensor) -> Blocks:
    nibbles = data[:, 49::2] >> 4  # of the float16 scale
    scale = _half(nibbles[:, ::2] | nibbles[:, 1::2] << 4, 0)
    sub_scales = _split_bits(_integers(data[:, 48:], torch.int16), 3)
    return _indexed(data[:, :0], scale, sub_scales, data[:, :32], _fields(data[:, 32:48], 4, 1))


def _xxs(data: Tensor, indexes: Tensor, rest: Tensor) -> Blocks:
    """`rest` has a word for each group: four times seven signs, then the sub-scale."""
    words = _integers(rest, torch.int32)
    return _indexed(_with_parity(_split_bits(words, 7)), _half(data, 0), words >> 28 & 15, indexes)


def _iq2_xxs(data: Tensor) -> Blocks:
    groups = torch.unflatten(data[:, 2:], 1, (8, 8))
    return _xxs(data, groups[..., :4].flatten(1), groups[..., 4:])


def _iq2_xs(data: Tensor) -> Blocks:
    low, rest = data[:, 2:66:2], data[:, 3:66:2]
    return _indexed(_with_parity(rest >> 1), _half(data, 0), _fields(data[:, 66:], 4, 1), low, rest & 1)


def _iq2_s(data: Tensor) -> Blocks:
    signs, high = _fields(data[:, 34:66], 1, 1), _fields(data[:, 66:74], 2, 1)
    return _indexed(signs, _half(data, 0), _fields(data[:, 74:], 4, 1), data[:, 2:34], high)


def _iq3_xxs(data: Tensor) -> Blocks:
    return _xxs(data, data[:, 2:66], data[:, 66:])


def _iq3_s(data: Tensor) -> Blocks:
    signs, high = _fields(data[:, 74:106], 1, 1), _fields(data[:, 66:74], 1, 1)
    return _indexed(signs, _half(data, 0), _fields(data[:, 106:], 4, 1), data[:, 2:66], high)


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
    WeightType.NVFP4: _nvfp4,
    WeightType.Q1_0: _q1_0,
    WeightType.Q2_0: _q2_0,
    WeightType.TQ1_0: _tq1_0,
    WeightType.TQ2_0: _tq2_0,
    WeightType.IQ1_S: _iq1_s,
    WeightType.IQ1_M: _iq1_m,
    WeightType.IQ2_XXS: _iq2_xxs,
    WeightType.IQ2_XS: _iq2_xs,
    WeightType.IQ2_S: _iq2_s,
    WeightType.IQ3_XXS: _iq3_xxs,
    WeightType.IQ3_S: _iq3_s,
}
