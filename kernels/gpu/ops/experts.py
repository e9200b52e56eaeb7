"""Routing to experts and mixing their results, with nothing read back by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.launch import Buffer, Launch, Value, View, launch, operand
from tokend.kernels.gpu.ops.matmul import Routes, token_tile
from tokend.kernels.gpu.ops.values import TILE_ELEMENTS, launch_by_rows, read

_GROUP_BLOCK = 1024


def route(scores: Value, used: int, scales: Tensor | None, live: View) -> tuple[Routes, Buffer, list[Launch]]:
    """Returns the routes, and each pair's share. Rows of padding go to no expert."""
    experts, pairs = scores.width, scores.rows * used
    tile_size = token_tile(triton.cdiv(pairs, experts))
    tiles = min(pairs, experts + pairs // tile_size)
    chosen, shares = Buffer(torch.int32, pairs), Buffer(torch.float32, pairs)
    routes = Routes(Buffer(torch.int32, tiles * tile_size), Buffer(torch.int32, tiles * 2), tile_size, pairs, used)
    choose = launch(
        _choose,
        (triton.cdiv(scores.rows, 16),),
        **operand("scores", scores),
        scales=scales,
        chosen=chosen,
        shares=shares,
        count=scores.rows,
        EXPERTS=experts,
        USED=used,
        ROWS=16,
        COLUMNS=triton.next_power_of_2(experts),
        RANKS=triton.next_power_of_2(used),
        num_warps=16,
    )
    group = launch(
        _group,
        (experts,),
        chosen=chosen,
        live_rows=live,
        members=routes.members,
        tile_experts=routes.tiles,
        tiles=tiles,
        tile_size=tile_size,
        EXPERTS=experts,
        USED=used,
        BINS=max(32, triton.next_power_of_2(experts + 1)),
        BLOCK=_GROUP_BLOCK,
    )
    return routes, shares, [choose, group]


def mix(results: Value, shares: Buffer, used: int) -> tuple[Value, Launch]:
    out = Value.new(results.rows // used, results.width)
    columns = min(out.width, TILE_ELEMENTS)
    arguments = {**operand("x", results), "shares": shares, "out": out.view, "WIDTH": out.width, "USED": used}
    return out, launch_by_rows(_mix, out.rows, 1, columns, triton.cdiv(out.width, columns), **arguments)


@triton.jit(do_not_specialize=["count"])
def _choose(
    scores,
    scales,
    chosen,
    shares,
    count,
    SCORES_STRIDE: tl.constexpr,
    SCORES_PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    rank = tl.arange(0, RANKS)[None, :]
    free = (row < count) & (expert < EXPERTS)
    score = read(scores, SCORES_STRIDE, SCORES_PARTS, row, expert, free)
    # A NaN must still choose real experts. As infinity it does, and makes the row's shares NaN.
    score = tl.where(score != score, float("inf"), score)

    best_experts = tl.full((ROWS, RANKS), 0, tl.int32)
    best_scores = tl.full((ROWS, RANKS), -float("inf"), tl.float32)
    for place in range(USED):
        best = tl.max(tl.where(free, score, -float("inf")), axis=1, keep_dims=True)
        winner = tl.min(tl.where(free & (score == best), expert, EXPERTS - 1), axis=1, keep_dims=True)
        free &= expert != winner
        best_experts = tl.where(rank == place, winner, best_experts)
        best_scores = tl.where(rank == place, best, best_scores)
    share = tl.exp(best_scores - tl.max(best_scores, axis=1, keep_dims=True))
    share /= tl.sum(share, axis=1, keep_dims=True)
    if scales is not None:
        share *= tl.load(scales + best_experts)
    tl.store(chosen + row * USED + rank, best_experts, mask=(row < count) & (rank < USED))
    tl.store(shares + row * USED + rank, share, mask=(row < count) & (rank < USED))


@triton.jit(do_not_specialize=["tiles", "tile_size"])
def _group(
    chosen,
    live_rows,
    members,
    tile_experts,
    tiles,
    tile_size,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program lists one expert's pairs. It counts every expert's, to learn where its own tiles begin."""
    expert = tl.program_id(0)
    pairs = tl.load(live_rows) * USED
    counts = tl.full((BINS,), 0, tl.int32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(chosen + pair, mask=pair < pairs, other=EXPERTS), BINS)
    every = tl.arange(0, BINS)
    tile_counts = tl.where(every < EXPERTS, (counts + tile_size - 1) // tile_size, 0)
    first_tile = tl.sum(tl.where(every < expert, tile_counts, 0))

    found = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = tl.load(chosen + pair, mask=pair < pairs, other=EXPERTS) == expert
        tl.store(members + first_tile * tile_size + found + tl.cumsum(own.to(tl.int32), 0) - 1, pair, mask=own)
        found += tl.sum(own.to(tl.int32))
    for listed in range(0, found, tile_size):
        tile = first_tile + listed // tile_size
        tl.store(tile_experts + 2 * tile, expert)
        tl.store(tile_experts + 2 * tile + 1, tl.minimum(found - listed, tile_size))
    for unused in range(tl.sum(tile_counts) + expert, tiles, EXPERTS):
        tl.store(tile_experts + 2 * unused + 1, 0)


@triton.jit(do_not_specialize=["count"])
def _mix(
    x,
    shares,
    out,
    count,
    X_STRIDE: tl.constexpr,
    X_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(USED):
        share = tl.load(shares + row * USED + rank, mask=row < count, other=0.0)
        total += share * read(x, X_STRIDE, X_PARTS, row * USED + rank, column, mask)
    tl.store(out + row.to(tl.int64) * WIDTH + column, total, mask=mask)
