"""Weights in GPU memory: every GGUF type repacked into the same planes of 32-bit words.

A matrix is a run of tiles, each [rows, a few words], so a program that reads 64 rows of one reads adjacent bytes.

    codes    a word's halves are two neighbouring columns; each half holds that column of several groups
    high     the same, for the bits of a code that do not fit a power of two
    indexes  for a type with a codebook, some bits of the index of each run of columns; its codes are then just signs
    scales   a float16 scale for each group, and maybe an offset; or a small sub-scale
    supers   the float16 scale, and maybe offset, that several groups share
    gains    a float32 for each row: the power of two that brings its scales into float16's range, times `Weight.scale`

Read as a float16, a code c is the subnormal c / 2**24. So a weight takes a shift, a mask and one multiply-add, two at
a time, and no conversion from integers, which is slower than memory.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from tokend.kernels.codebooks import codebook
from tokend.kernels.gpu.blocks import Blocks, split_blocks
from tokend.kernels.weights import Weight, WeightType

ROW_TILE = 64
STEP_COLUMNS = 128  # the columns that a product takes at a time
TERNARY_GROUPS = 10  # in each half of a word: five base-3 digits to a byte
_SLICE_WEIGHTS = 1 << 25  # repacked at a time


# Dataclasses, because Triton keys its compiled kernels by their constants' hash and repr.
@dataclass(frozen=True)
class Form:
    bits: int  # of a code, in the codes plane; 16 is a plain float16
    high_bits: int = 0
    group: int = 32  # the columns that share a scale
    zero: int = 0  # the code that means 0
    offsets: bool = False
    values: str = "linear"  # or "e2m1", "iq4" for IQ4_NL's table, "ternary" for codes in base 3, or "sign"
    scales: str = "half"  # or a key of _SUB_SCALE_BITS
    super_columns: int = 0  # the columns that share a super, if there are any
    codebook: WeightType | None = None
    run: int = 0  # the columns of an entry of the codebook
    index_bits: tuple[int, ...] = ()  # of an index in each of its planes, lowest first

    @property
    def scale_bits(self) -> int:
        return _SUB_SCALE_BITS.get(self.scales, self.half_bits)

    @property
    def half_bits(self) -> int:
        """Of a float16 scale with its offset."""
        return 32 if self.offsets else 16


# "byte" is as K-quants have it, and "odd" stands for 2n + 1.
_SUB_SCALE_BITS = {"none": 0, "odd": 4, "byte": 8, "e4m3": 8}


def _indexed(kind: WeightType, group: int, run: int, index_bits: tuple[int, ...], signs: bool = True) -> Form:
    return Form(int(signs), group=group, scales="odd", super_columns=256, codebook=kind, run=run, index_bits=index_bits)


_DENSE = Form(16, group=STEP_COLUMNS, scales="none")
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
    WeightType.Q3_K: Form(2, 1, group=16, zero=4, scales="byte", super_columns=256),
    WeightType.Q2_K: Form(2, group=16, offsets=True, scales="byte", super_columns=256),
    WeightType.NVFP4: Form(4, group=16, values="e2m1", scales="e4m3"),
    WeightType.Q2_0: Form(2, zero=1, scales="none", super_columns=64),
    WeightType.TQ2_0: Form(2, zero=1, scales="none", super_columns=256),
    WeightType.TQ1_0: Form(2, zero=1, values="ternary", scales="none", super_columns=256),
    WeightType.Q1_0: Form(1, values="sign", scales="none", super_columns=128),
    WeightType.IQ3_S: _indexed(WeightType.IQ3_S, group=32, run=4, index_bits=(4, 4, 1)),
    WeightType.IQ3_XXS: _indexed(WeightType.IQ3_XXS, group=32, run=4, index_bits=(4, 4)),
    WeightType.IQ2_S: _indexed(WeightType.IQ2_S, group=16, run=8, index_bits=(8, 2)),
    WeightType.IQ2_XS: _indexed(WeightType.IQ2_XS, group=16, run=8, index_bits=(8, 1)),
    WeightType.IQ2_XXS: _indexed(WeightType.IQ2_XXS, group=32, run=8, index_bits=(8,)),
    WeightType.IQ1_M: _indexed(WeightType.IQ1_M, group=16, run=8, index_bits=(8, 4), signs=False),
    WeightType.IQ1_S: _indexed(WeightType.IQ1_S, group=32, run=8, index_bits=(8, 4), signs=False),
}


@dataclass(frozen=True)
class Layout:
    """One expert's matrix. Planes start at these multiples of `rows` words."""

    form: Form
    rows: int  # padded to ROW_TILE
    steps: int
    high_at: int
    indexes_at: tuple[int, ...]
    scales_at: int
    supers_at: int
    gains_at: int


def lay_out(weights: Sequence[Weight]) -> Layout:
    """For weights of one form and width, stacked by rows."""
    form = FORMS[weights[0].type]
    steps = cdiv(weights[0].columns, STEP_COLUMNS)
    groups = steps * STEP_COLUMNS // form.group
    planes = [cdiv(groups * bits, 16) * form.group // 2 for bits in (form.bits, form.high_bits)]
    if form.values == "ternary":
        planes[0] = cdiv(groups, TERNARY_GROUPS) * form.group // 2
    planes += [cdiv(steps * STEP_COLUMNS // form.run * bits, 32) for bits in form.index_bits]
    supers = steps * STEP_COLUMNS // form.super_columns if form.super_columns else 0
    planes += [cdiv(groups * form.scale_bits, 32), cdiv(supers * form.half_bits, 32)]
    high_at, *indexes_at, scales_at, supers_at, gains_at = accumulate(planes)
    rows = cdiv(sum(weight.rows for weight in weights), ROW_TILE) * ROW_TILE
    return Layout(form, rows, steps, high_at, tuple(indexes_at), scales_at, supers_at, gains_at)


@functools.cache
def codebook_words(kind: WeightType, place: torch.device) -> Tensor:
    """A word for each two columns of each entry, whose halves are their values as signed subnormals."""
    entries = torch.from_numpy(codebook(kind).entries)
    return (entries * 2.0**-24).half().view(torch.int32).to(place)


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
                *planes, gains = _planes(weight.type, layout, data.to(words.device).flatten(0, 1))
                if weight.scale is not None:
                    scales = torch.tensor(weight.scale[expert : expert + experts], device=words.device)
                    gains = gains * scales.repeat_interleave(data.shape[1])[:, None]
                planes.append(gains.view(torch.int32)[:, None])
                _place(planes, words[expert : expert + experts], layout.rows, first + row)
        first += weight.rows


def _place(planes: Sequence[Tensor], words: Tensor, rows: int, first: int) -> None:
    """Each plane is [experts * some rows, tiles, words of a tile's row]."""
    targets = torch.split(words, [plane[0].numel() * rows for plane in planes], dim=1)
    for plane, target in zip(planes, targets, strict=True):
        source = torch.unflatten(plane, 0, (len(words), -1)).transpose(1, 2)
        _, tiles, count, width = source.shape
        torch.unflatten(target, 1, (tiles, rows, width))[:, :, first : first + count] = source


def _planes(kind: WeightType, layout: Layout, data: Tensor) -> list[Tensor]:
    """The last is the float32 gains."""
    form, rows = layout.form, len(data)
    data = pad(data, (0, layout.steps * STEP_COLUMNS // kind.block_weights * kind.block_bytes - data.shape[1]))
    if form is _DENSE:
        values = data.view(_DENSE_TYPES[kind]).float()
        gains = _gains(values.abs())
        return [(values / gains).half().view(torch.int32).view(rows, layout.steps, -1), gains]

    blocks, planes = split_blocks(kind, data), []
    if form.bits:
        codes = blocks.codes.reshape(rows, -1, form.group)
        low = codes & (1 << form.bits) - 1
        planes.append(_ternary_plane(low) if form.values == "ternary" else _code_plane(low, form.bits))
        if form.high_bits:
            planes.append(_code_plane(codes >> form.bits, form.high_bits))
    if blocks.indexes is not None:
        for bits, below in zip(form.index_bits, accumulate(form.index_bits, initial=0), strict=False):
            planes.append(_field_plane(blocks.indexes.reshape(rows, -1) >> below, bits))
    return planes + _scale_planes(form, blocks, rows)


def _scale_planes(form: Form, blocks: Blocks, rows: int) -> list[Tensor]:
    """Those of the scales and the supers, then the gains."""
    # A code reads as its value times `unit`, so offsets are stored that much smaller, and the gain makes up for it.
    unit = 2.0 ** (-14 if form.values == "e2m1" else -24)
    scales, sub_scales = blocks.scale, blocks.sub_scales
    if sub_scales is not None and form.scales == "e4m3":
        gains = torch.full((rows, 1), 1 / 64 / unit, device=scales.device)  # the kernel reads these 64 times too large
        return [_field_plane(sub_scales.reshape(rows, -1), 8), gains]

    offsets = torch.zeros_like(scales) if blocks.offset is None else blocks.offset * unit
    group_scales = scales if sub_scales is None else scales * sub_scales
    group_offsets = offsets if blocks.sub_offsets is None else offsets * blocks.sub_offsets
    gains = _gains(torch.cat([group_scales, group_offsets, scales, offsets], dim=1).abs().view(rows, -1))

    def halves_plane(scales: Tensor, offsets: Tensor) -> Tensor:
        fields = torch.stack([scales, offsets], dim=2) if form.offsets else scales
        return _field_plane((fields.reshape(rows, -1) / gains).half().view(torch.int16), 16)

    if sub_scales is None or form.scales == "half":
        return [halves_plane(group_scales, group_offsets), gains / unit]
    if form.scales == "odd":
        fields = sub_scales >> 1
    else:
        fields = sub_scales + 32 if blocks.sub_offsets is None else sub_scales | blocks.sub_offsets << 4
    return [_field_plane(fields.reshape(rows, -1), form.scale_bits), halves_plane(scales, offsets), gains / unit]


def _field_plane(fields: Tensor, bits: int) -> Tensor:
    """From the lowest `bits` of [rows, fields], in order. A tile is one word."""
    fields = pad(fields.int() & (1 << bits) - 1, (0, -fields.shape[1] % (32 // bits)))
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=fields.device)
    return (torch.unflatten(fields, 1, (-1, len(shifts))) << shifts).sum(2, keepdim=True, dtype=torch.int32)


def _ternary_plane(codes: Tensor) -> Tensor:
    """As `_code_plane`. A byte is the least fraction of 256 whose base-3 digits are five groups' codes."""
    digits = torch.unflatten(pad(codes, (0, 0, 0, -codes.shape[1] % TERNARY_GROUPS)), 1, (-1, 5))
    powers = torch.tensor([81, 27, 9, 3, 1], dtype=torch.uint8, device=codes.device)
    numbers = (digits * powers[:, None]).sum(2, dtype=torch.int32)
    return _code_plane((numbers * 256 + 242) // 243, 8)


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
