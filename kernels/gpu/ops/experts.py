"""Routing to experts and mixing their results, with nothing read back by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import CHUNK_ROWS
from tokend.kernels.gpu.launch import Buffer, Launch, Value, View, launch, operand
from tokend.kernels.gpu.ops.matmul import Routes, token_tile
from tokend.kernels.gpu.ops.values import NARROW_ELEMENTS, launch_by_rows, read
from tokend.kernels.graph import Experts

_GROUP_BLOCK = 1024


def route(
    node: Experts, scores: Value, scales: Tensor | None, bias: Tensor | None, live: View
) -> tuple[Routes, Buffer, list[Launch]]:
    """Returns the routes, and each pair's share. Rows of padding go to no expert."""
    used, routing = node.used, node.routing
    experts, pairs = scores.width, scores.rows * used
    tile_size = token_tile(triton.cdiv(min(scores.rows, CHUNK_ROWS) * used, experts))
    tiles = min(pairs, experts + pairs // tile_size)
    chosen, shares = Buffer(torch.int32, pairs), Buffer(torch.float32, pairs)
    routes = Routes(Buffer(torch.int32, tiles * tile_size), Buffer(torch.int32, tiles * 2), tile_size, pairs, used)
    choose = launch(
        _choose,
        (triton.cdiv(scores.rows, 16),),
        **operand("scores", scores),
        scales=scales,
        bias=bias,
        scale=float(routing.scale),
        chosen=chosen,
        shares=shares,
        count=scores.rows,
        EXPERTS=experts,
        USED=used,
        SIGMOID=routing.sigmoid,
        NORMALIZED=routing.normalized,
        RANKS_BY_SCORE=routing.ranks_by_score,
        GROUPS=routing.groups,
        GROUPS_USED=routing.groups_used,
        GROUP_TOP=routing.group_top,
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


def route_heads(rows: int, heads: int, live: View) -> tuple[Routes, Launch]:
    """Routes by which every row goes to every matrix of a stack."""
    tile_size = token_tile(rows)
    grid = triton.cdiv(rows, tile_size), heads
    members, tiles = Buffer(torch.int32, grid[0] * heads * tile_size), Buffer(torch.int32, grid[0] * heads * 2)
    call = launch(_list_heads, grid, live_rows=live, members=members, tile_experts=tiles, HEADS=heads, TILE=tile_size)
    return Routes(members, tiles, tile_size, rows * heads, heads), call


def mix(results: Value, shares: Buffer, used: int) -> tuple[Value, Launch]:
    out = Value.new(results.rows // used, results.width)
    columns = min(out.width, NARROW_ELEMENTS)
    arguments = {**operand("x", results), "shares": shares, "out": out.view, "WIDTH": out.width, "USED": used}
    return out, launch_by_rows(_mix, out.rows, 1, columns, triton.cdiv(out.width, columns), **arguments)


@triton.jit
def _best(merit, free, expert, EXPERTS: tl.constexpr):
    """Each row's highest merit among the free experts, and the lowest expert that has it."""
    best = tl.max(tl.where(free, merit, -float("inf")), axis=1, keep_dims=True)
    return best, tl.min(tl.where(free & (merit == best), expert, EXPERTS - 1), axis=1, keep_dims=True)


@triton.jit
def _open_groups(
    merit, free, expert, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, USED: tl.constexpr, TOP: tl.constexpr
):
    """Which experts are in the best groups."""
    group = expert // (EXPERTS // GROUPS)
    totals = tl.full(merit.shape, 0.0, tl.float32)
    for index in range(GROUPS):
        total, winner = _best(merit, free & (group == index), expert, EXPERTS)
        if TOP == 2:
            second, _ = _best(merit, free & (group == index) & (expert != winner), expert, EXPERTS)
            total += second
        totals = tl.where(group == index, total, totals)
    closed = free
    for _place in range(USED):
        _total, member = _best(totals, closed, expert, EXPERTS)
        closed &= group != member // (EXPERTS // GROUPS)
    return free & ~closed


@triton.jit(do_not_specialize=["count"])
def _choose(
    scores,
    scales,
    bias,
    scale,
    chosen,
    shares,
    count,
    SCORES_STRIDE: tl.constexpr,
    SCORES_PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    RANKS_BY_SCORE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    rank = tl.arange(0, RANKS)[None, :]
    free = (row < count) & (expert < EXPERTS)
    score = read(scores, SCORES_STRIDE, SCORES_PARTS, row, expert, free)
    if SIGMOID:
        weight = tl.sigmoid(score)
    else:
        score = tl.where(expert < EXPERTS, score, -float("inf"))
        weight = tl.exp(score - tl.max(score, axis=1, keep_dims=True))
        weight /= tl.sum(weight, axis=1, keep_dims=True)
    merit = score if RANKS_BY_SCORE else weight
    if bias is not None:
        merit += tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    # A NaN must still choose real experts. As infinity it does, and makes the row's shares NaN.
    merit = tl.where(merit != merit, float("inf"), merit)
    if GROUPS_USED < GROUPS:
        free = _open_groups(merit, free, expert, EXPERTS, GROUPS, GROUPS_USED, GROUP_TOP)

    SOFTMAX_OF_CHOSEN: tl.constexpr = NORMALIZED and not SIGMOID
    best_experts = tl.full((ROWS, RANKS), 0, tl.int32)
    share = tl.full((ROWS, RANKS), -float("inf") if SOFTMAX_OF_CHOSEN else 0.0, tl.float32)
    for place in range(USED):
        own, winner = _best(merit, free, expert, EXPERTS)
        if not (SOFTMAX_OF_CHOSEN and RANKS_BY_SCORE):
            own = tl.sum(
                tl.where(expert == winner, score if SOFTMAX_OF_CHOSEN else weight, 0.0), axis=1, keep_dims=True
            )
        free &= expert != winner
        best_experts = tl.where(rank == place, winner, best_experts)
        share = tl.where(rank == place, own, share)
    if SOFTMAX_OF_CHOSEN:
        share = tl.exp(share - tl.max(share, axis=1, keep_dims=True))
    if NORMALIZED:
        share /= tl.sum(share, axis=1, keep_dims=True) + 1e-20
    share *= scale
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


@triton.jit
def _list_heads(live_rows, members, tile_experts, HEADS: tl.constexpr, TILE: tl.constexpr):
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    tile = head * tl.num_programs(0) + tl.program_id(0)
    tl.store(members + tile * TILE + tl.arange(0, TILE), (first + tl.arange(0, TILE)) * HEADS + head)
    tl.store(tile_experts + 2 * tile, head)
    tl.store(tile_experts + 2 * tile + 1, tl.minimum(tl.maximum(tl.load(live_rows) - first, 0), TILE))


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
