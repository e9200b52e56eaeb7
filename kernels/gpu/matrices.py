"""Weights in GPU memory: every GGUF type repacked into the same planes of 32-bit words.

A matrix is a run of tiles, each [rows, a few words], so a program that reads 64 rows of one reads adjacent bytes.

    codes    a word's halves are two neighbouring columns; each half holds that column of several groups
    high     the same, for the bits of a code that do not fit a power of two
    scales   a float16 scale for each group, and maybe an offset; or a byte, in a nested form
    supers   in a nested form, the float16 scale and offset of each 256 columns
    gains    a float32 power of two for each row, which brings its scales into float16's range

Read as a float16, a code c is the subnormal c / 2**24. So a weight takes a shift, a mask and one multiply-add, two at
a time, and no conversion from integers, which is slower than memory.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from tokend.kernels.gpu.blocks import split_blocks
from tokend.kernels.weights import Weight, WeightType

ROW_TILE = 64
STEP_COLUMNS = 128  # the columns that a product takes at a time
SUPER_COLUMNS = 256
_SLICE_WEIGHTS = 1 << 25  # repacked at a time


# Dataclasses, because Triton keys its compiled kernels by their constants' hash and repr.
@dataclass(frozen=True)
class Form:
    bits: int  # of a code, in the codes plane; 16 is a plain float16
    high_bits: int = 0
    group: int = 32  # the columns that share a scale
    zero: int = 0  # the code that means 0
    offsets: bool = False
    nested: bool = False
    values: str = "linear"  # or "e2m1", or "iq4" for IQ4_NL's table

    @property
    def scale_bits(self) -> int:
        if self.bits == 16:
            return 0
        return 8 if self.nested else 32 if self.offsets else 16


_DENSE = Form(16, group=STEP_COLUMNS)
_DENSE_TYPES = {WeightType.F32: torch.float32, WeightType.F16: torch.float16, WeightType.BF16: torch.bfloat16}
FORMS = {
    **dict.fromkeys(_DENSE_TYPES, _DENSE),
    WeightType.Q8_0: Form(8, zero=128),
    WeightType.Q6_K: Form(4, 2, group=16, zero=32),
    WeightType.Q5_0: Form(4, 1, zero=16),
    WeightType.Q5_1: Form(4, 1, offsets=True),
    WeightType.Q5_K: Form(4, 1, offsets=True),
    WeightType.Q4_0: Form(4, zero=8),
    WeightType.Q4_1: Form(4, offsets=True),
    WeightType.Q4_K: Form(4, offsets=True),
    WeightType.IQ4_NL: Form(4, zero=128, values="iq4"),
    WeightType.IQ4_XS: Form(4, zero=128, values="iq4"),
    WeightType.MXFP4: Form(4, values="e2m1"),
    # Multiplying the two levels of scales out, as for the other K types, would make these much larger.
    WeightType.Q3_K: Form(2, 1, group=16, zero=4, nested=True),
    WeightType.Q2_K: Form(2, group=16, offsets=True, nested=True),
}


@dataclass(frozen=True)
class Layout:
    """One expert's matrix. Planes start at these multiples of `rows` words."""

    form: Form
    rows: int  # padded to ROW_TILE
    steps: int
    high_at: int
    scales_at: int
    supers_at: int
    gains_at: int


def lay_out(weights: Sequence[Weight]) -> Layout:
    """For weights of one form and width, stacked by rows."""
    form = FORMS[weights[0].type]
    steps = cdiv(weights[0].columns, STEP_COLUMNS)
    groups = steps * STEP_COLUMNS // form.group
    planes = [cdiv(groups * bits, 16) * form.group // 2 for bits in (form.bits, form.high_bits)]
    planes += [cdiv(groups * form.scale_bits, 32), form.nested * weights[0].columns // SUPER_COLUMNS]
    return Layout(form, cdiv(sum(weight.rows for weight in weights), ROW_TILE) * ROW_TILE, steps, *accumulate(planes))


def packed_shape(weights: Sequence[Weight]) -> tuple[int, int]:
    """Experts, and the words of each."""
    layout = lay_out(weights)
    return weights[0].experts or 1, (layout.gains_at + 1) * layout.rows


def pack(weights: Sequence[Weight], words: Tensor) -> None:
    """Fill `words`, of `packed_shape`."""
    layout = lay_out(weights)
    words.zero_()
    first = 0
    for weight in weights:
        stack = weight.data.reshape(-1, *weight.data.shape[-2:])
        rows = min(weight.rows, cdiv(_SLICE_WEIGHTS, weight.columns))
        experts = cdiv(_SLICE_WEIGHTS, weight.rows * weight.columns)
        for expert in range(0, len(stack), experts):
            for row in range(0, weight.rows, rows):
                with warnings.catch_warnings(action="ignore"):  # that a mapped file is not writable
                    data = torch.from_numpy(stack[expert : expert + experts, row : row + rows])
                planes = _planes(weight, layout, data.to(words.device).flatten(0, 1))
                _place(planes, words[expert : expert + experts], layout.rows, first + row)
        first += weight.rows


def _place(planes: Sequence[Tensor], words: Tensor, rows: int, first: int) -> None:
    """Each plane is [experts * some rows, tiles, words of a tile's row]."""
    targets = torch.split(words, [plane[0].numel() * rows for plane in planes], dim=1)
    for plane, target in zip(planes, targets, strict=True):
        source = torch.unflatten(plane, 0, (len(words), -1)).transpose(1, 2)
        _, tiles, count, width = source.shape
        torch.unflatten(target, 1, (tiles, rows, width))[:, :, first : first + count] = source


def _planes(weight: Weight, layout: Layout, data: Tensor) -> list[Tensor]:
    form, rows = layout.form, len(data)
    padding = layout.steps * STEP_COLUMNS - weight.columns
    if form is _DENSE:
        values = data.view(_DENSE_TYPES[weight.type]).float()
        gains = _gains(values.abs())
        halves = pad((values / gains).half(), (0, padding))
        return [halves.view(torch.int32).view(rows, layout.steps, -1), gains.view(torch.int32)[:, None]]

    blocks = split_blocks(weight.type, data)
    codes = pad(blocks.codes.reshape(rows, -1), (0, padding)).view(rows, -1, form.group)
    planes = [_code_plane(codes & (1 << form.bits) - 1, form.bits)]
    if form.high_bits:
        planes.append(_code_plane(codes >> form.bits, form.high_bits))

    # A code reads as its value times `unit`, so offsets are stored that much smaller, and the gain makes up for it.
    unit = 2.0 ** (-14 if form.values == "e2m1" else -24)
    scales = blocks.scale
    offsets = torch.zeros_like(scales) if blocks.offset is None else blocks.offset * unit
    group_scales = scales if blocks.sub_scales is None else scales * blocks.sub_scales
    group_offsets = offsets if blocks.sub_offsets is None else offsets * blocks.sub_offsets
    gains = _gains(torch.cat([group_scales, group_offsets, scales, offsets], dim=1).abs().view(rows, -1))

    def halves_of(*fields: Tensor) -> Tensor:
        return (torch.stack(fields, dim=2).view(rows, -1) / gains).half()

    if blocks.sub_scales is not None and form.nested:
        fields = blocks.sub_scales + 32 if blocks.sub_offsets is None else blocks.sub_scales | blocks.sub_offsets << 4
        planes.append(fields.to(torch.uint8).view(rows, -1).view(torch.int32)[..., None])
        planes.append(halves_of(scales, offsets).view(torch.int32)[..., None])
    else:
        halves = halves_of(group_scales, group_offsets) if form.offsets else halves_of(group_scales)
        halves = pad(halves, (0, padding // form.group * form.scale_bits // 16))
        planes.append(halves.view(torch.int32)[..., None])
    return [*planes, (gains / unit).view(torch.int32)[:, None]]


def _code_plane(codes: Tensor, bits: int) -> Tensor:
    """From [rows, groups, columns of a group]."""
    per_half = 16 // bits
    codes = torch.unflatten(pad(codes, (0, 0, 0, -codes.shape[1] % per_half)), 1, (-1, per_half))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)
    return (codes.short() << shifts[:, None]).sum(2, dtype=torch.int16).view(torch.int32)


def _gains(magnitudes: Tensor) -> Tensor:
    """For each row, the power of two that divides its largest number into [2**14, 2**15)."""
    exponents = magnitudes.amax(1, keepdim=True).view(torch.int32) >> 23
    return ((exponents - 14).clamp(min=1) << 23).view(torch.float32)
