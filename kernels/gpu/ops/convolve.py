"""A short causal convolution of all tokens at once, whose last inputs are kept in recurrent slots."""

import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Launch, Value, operand
from tokend.kernels.gpu.ops.rows import activate
from tokend.kernels.gpu.ops.values import TILE_ELEMENTS, launch_by_rows, read
from tokend.kernels.graph import Activation


def convolve(
    x: Value, taps: Tensor | None, bias: Tensor | None, activation: Activation | None, histories: Tensor, batch: Batch
) -> tuple[Value, Launch]:
    """`histories` is [slots, taps - 1, channels]."""
    out, channels, remembered = Value.new(x.rows, x.width), min(x.width, TILE_ELEMENTS // 4), histories.shape[1]
    return out, launch_by_rows(
        _convolve,
        x.rows,
        1,
        channels,
        triton.cdiv(x.width, channels),
        **operand("x", x),
        taps=taps,
        bias=bias,
        histories=histories if remembered else None,
        offsets=batch["offsets"],
        resumes=batch["resumes"],
        saves=batch["saves"],
        live_rows=batch["live"],
        out=out.view,
        SLOT_STRIDE=histories.stride(0),
        CHANNELS=x.width,
        TAPS=remembered + 1,
        ACTIVATION="" if activation is None else activation.name,
    )


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x,
    taps,
    bias,
    histories,
    offsets,
    resumes,
    saves,
    live_rows,
    out,
    count,
    X_STRIDE: tl.constexpr,
    X_PARTS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < tl.load(live_rows)
    mask = live & (channel < CHANNELS)
    offset = tl.load(offsets + row, mask=live, other=0)
    resume = tl.load(resumes + row, mask=live, other=0).to(tl.int64)
    save = tl.load(saves + row, mask=live, other=0).to(tl.int64)

    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        in_lane = offset >= TAPS - 1 - tap
        value = read(x, X_STRIDE, X_PARTS, row - (TAPS - 1 - tap), channel, mask & in_lane)
        if tap < TAPS - 1:
            earlier = histories + resume * SLOT_STRIDE + (offset + tap) * CHANNELS + channel
            value = tl.where(in_lane, value, tl.load(earlier, mask=mask & ~in_lane & (resume >= 0), other=0.0))
        if tap > 0:
            tl.store(histories + save * SLOT_STRIDE + (tap - 1) * CHANNELS + channel, value, mask=mask & (save >= 0))
        total += value * tl.load(taps + channel * TAPS + tap, mask=channel < CHANNELS, other=0.0)
    if bias is not None:
        total += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, activate(total, ACTIVATION), mask=mask)
