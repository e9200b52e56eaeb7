"""Attention over paged keys and values.

Every context is cut at multiples of SPAN positions. Each span's softmax is taken alone, and the spans are merged in
order. A small batch spreads the spans over programs and leaves their merging to a second kernel; in a large one a
program merges its spans itself. The arithmetic is the same, and a key that a row cannot see changes none of its bits.
The kernels read the batch's lanes and contexts from its array, so one grid serves any batch of its rows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Buffer, Card, Launch, launch
from tokend.kernels.gpu.ops.rope import PAGE_TOKENS, heads_at_once, page_arguments
from tokend.kernels.gpu.ops.values import Result, accumulate, launch_by_rows, write
from tokend.kernels.graph import Attention

SPAN = tl.constexpr(256)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0

_MAX_SPREAD_ROWS = 128
_MAX_SPREAD_SPANS = 4096
_MAX_PARTIAL_SUMS = 1 << 25
_PROGRAMS_PER_PROCESSOR = 4
_MAX_VALUE_COLUMNS = 128  # a wider head's sums would not fit the registers
_LATENT_QUERIES = 16  # few enough that the sums of a whole latent do


def _group(node: Attention) -> int:
    return node.q.width // (node.cache.heads * node.cache.head_size)


def _tile_queries(node: Attention) -> int:
    if node.cache.latent:
        return _LATENT_QUERIES
    return int(max(64 if node.cache.head_size <= 256 else 16, triton.next_power_of_2(_group(node))))


def tile_tokens(node: Attention) -> int:
    """How many tokens' queries for one cache head a program takes."""
    return max(1, _tile_queries(node) // _group(node))


def _dot_size(size: int) -> int:
    return int(max(16, triton.next_power_of_2(size)))


def _most_spans(node: Attention, batch: Batch) -> int:
    """That a row can have, and with a window that a tile can see."""
    if node.cache.window is None:
        return 1 << 30
    return int(min(1 << 30, triton.cdiv(node.cache.window + batch.tile_tokens + node.lookahead, SPAN.value) + 1))


def _room(node: Attention, batch: Batch) -> int:
    """The partial results that there is memory for in each row."""
    rows = batch.shape.rows
    most = min(_most_spans(node, batch), _MAX_SPREAD_SPANS, _MAX_PARTIAL_SUMS // (rows * node.out.width))
    return max(1, most) if rows <= _MAX_SPREAD_ROWS else 1


def attend(
    node: Attention, queries: Buffer, sinks: Tensor | None, pages: Tensor, batch: Batch, card: Card, result: Result
) -> list[Launch]:
    """Its results are averages of float16 values, so as halves they need no scale."""
    cache, size, room = node.cache, node.cache.value_size, _room(node, batch)
    heads = node.out.width // size
    # A latent key is read in two pieces, of which the second serves as the value too.
    lead = cache.head_size - size if cache.latent else 0
    columns = _dot_size(cache.head_size - lead)
    value_columns = columns if cache.latent else min(_dot_size(size), _MAX_VALUE_COLUMNS)
    blocks = triton.cdiv(size, value_columns) * triton.cdiv(_group(node), _tile_queries(node))
    partial_heads = batch.shape.rows * room * heads
    shared = {
        "peaks": Buffer(torch.float32, partial_heads),
        "masses": Buffer(torch.float32, partial_heads),
        "sums": Buffer(torch.float32, partial_heads * size),
        "longest": batch["longest"],
        "most_spans": _most_spans(node, batch),
        "room": room,
        "later": batch["later"],
        "WINDOW": node.cache.window or 0,
        "LOOKAHEAD": node.lookahead,
    }
    filling = _PROGRAMS_PER_PROCESSOR * card.processors // (cache.heads * blocks)
    programs = max(triton.cdiv(batch.shape.rows, batch.tile_tokens), min(filling, batch.shape.rows * room))
    spans = launch(
        _attend,
        (programs, cache.heads * blocks),
        queries=queries,
        **page_arguments(node, pages, batch),
        **shared,
        tiles=batch["tiles"],
        live_tiles=batch["live tiles"],
        scale=node.scale * LOG2_E.value,
        GROUP=_group(node),
        QUERIES=_tile_queries(node),
        KEYS=64 if columns <= 128 else 32,
        LEAD=lead,
        LEAD_COLUMNS=_dot_size(lead),
        COLUMNS=columns,
        VALUE_COLUMNS=value_columns,
        num_warps=8 if cache.latent else 4,
        num_stages=3 if columns <= 128 else 2,
    )
    merged_heads = heads_at_once(heads, size)
    merge = launch_by_rows(
        _finish,
        batch.shape.rows,
        merged_heads,
        size,
        triton.cdiv(heads, merged_heads),
        **shared,
        **result.arguments(),
        sinks=sinks,
        positions=batch["positions"],
        live_rows=batch["live"],
        SIZE=size,
    )
    return [spans, merge]


@triton.jit
def _merge(peak, mass, total, other_peak, other_mass, other_total):
    """Two partial softmaxes as one. Merging with an empty one changes nothing."""
    merged = tl.maximum(peak, other_peak)
    own, other = tl.exp2(peak - merged), tl.exp2(other_peak - merged)
    return merged, mass * own + other_mass * other, total * own + other_total * other


@triton.jit
def _last_seen(position, later, live, LOOKAHEAD: tl.constexpr):
    if LOOKAHEAD:
        position += tl.minimum(tl.load(later, mask=live, other=0), LOOKAHEAD)
    return position


@triton.jit
def _spread(longest, most_spans, room):
    """Among how many partial results a row's spans are shared: enough for one each, or else one for all."""
    spans = tl.minimum((tl.load(longest) - 1) // SPAN + 1, most_spans)
    return tl.where(spans <= room, spans, 1)


@triton.jit(do_not_specialize=["most_spans", "room"])
def _attend(
    queries,
    cache,
    positions,
    tables,
    table_at,
    peaks,
    masses,
    sums,
    tiles,
    live_tiles,
    later,
    scale,
    longest,
    most_spans,
    room,
    PAGE_STRIDE: tl.constexpr,
    CACHE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LEAD: tl.constexpr,
    LEAD_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
):
    spread = _spread(longest, most_spans, room)
    for task in range(tl.program_id(0), tl.load(live_tiles) * spread, tl.num_programs(0)):
        first_row, tokens = tl.load(tiles + task // spread * 2), tl.load(tiles + task // spread * 2 + 1)
        start = tl.load(positions + first_row)
        stop = _last_seen(start + tokens - 1, later + first_row + tokens - 1, tokens > 0, LOOKAHEAD) + 1
        oldest = tl.maximum(start - WINDOW + 1, 0) if WINDOW else 0
        first_span = oldest // SPAN + task % spread
        if first_span * SPAN < stop:
            cache_head = tl.program_id(1) % CACHE_HEADS
            # Programs divide a latent head's queries, and any other head's values.
            value_block = 0 if LEAD else tl.program_id(1) // CACHE_HEADS
            query = (tl.program_id(1) // CACHE_HEADS * QUERIES if LEAD else 0) + tl.arange(0, QUERIES)[:, None]
            token, head = query // GROUP, cache_head * GROUP + query % GROUP
            row, position, live = (first_row + token).to(tl.int64), start + token, token < tokens
            last = _last_seen(position, later + row, live, LOOKAHEAD)
            column, lead_column = LEAD + tl.arange(0, COLUMNS)[None, :], tl.arange(0, LEAD_COLUMNS)[None, :]
            value_column = value_block * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)[None, :]
            query_at = queries + (row * (CACHE_HEADS * GROUP) + head) * SIZE
            q = tl.load(query_at + column, mask=live & (column < SIZE), other=0.0)
            if LEAD:
                q_lead = tl.load(query_at + lead_column, mask=live & (lead_column < LEAD), other=0.0)
            table = tables + tl.load(table_at + first_row)

            all_peak = tl.full((QUERIES, 1), NO_SCORE, tl.float32)
            all_mass = tl.full((QUERIES, 1), 0.0, tl.float32)
            all_total = tl.full((QUERIES, VALUE_COLUMNS), 0.0, tl.float32)
            for span in range(first_span, (stop - 1) // SPAN + 1, spread):
                peak = tl.full((QUERIES, 1), NO_SCORE, tl.float32)
                mass = tl.full((QUERIES, 1), 0.0, tl.float32)
                total = tl.full((QUERIES, VALUE_COLUMNS), 0.0, tl.float32)
                for block in range(
                    tl.maximum(span * SPAN, oldest // KEYS * KEYS), tl.minimum((span + 1) * SPAN, stop), KEYS
                ):
                    key = block + tl.arange(0, KEYS)
                    # Other slots may hold anything, and even a weight of 0 would let a NaN through.
                    written = ((key >= oldest) & (key < stop))[:, None]
                    page = tl.load(table + key[:, None] // PAGE_TOKENS, mask=written, other=0).to(tl.int64)
                    page_at, slot = cache + page * PAGE_STRIDE, cache_head * PAGE_TOKENS + key[:, None] % PAGE_TOKENS
                    k = tl.load(page_at + slot * SIZE + column, mask=written & (column < SIZE), other=0.0)
                    products = tl.dot(q, tl.trans(k))
                    if LEAD:
                        k_lead = tl.load(
                            page_at + slot * SIZE + lead_column, mask=written & (lead_column < LEAD), other=0.0
                        )
                        products, v = tl.dot(q_lead, tl.trans(k_lead), products), k
                    else:
                        values = page_at + CACHE_HEADS * PAGE_TOKENS * SIZE + slot * VALUE_SIZE
                        v = tl.load(values + value_column, mask=written & (value_column < VALUE_SIZE), other=0.0)

                    seen = key[None, :] <= last
                    if WINDOW:
                        seen &= key[None, :] > position - WINDOW
                    scores = tl.where(seen, products * scale, -float("inf"))
                    new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
                    fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
                    peak = new_peak
                    mass = mass * fade + tl.sum(weights, axis=1, keep_dims=True)
                    total = accumulate(weights.to(tl.float16), v, total * fade)
                all_peak, all_mass, all_total = _merge(all_peak, all_mass, all_total, peak, mass, total)

            at = (row * spread + first_span % spread) * (CACHE_HEADS * GROUP) + head
            tl.store(sums + at * VALUE_SIZE + value_column, all_total, mask=live & (value_column < VALUE_SIZE))
            if value_block == 0:
                tl.store(peaks + at, all_peak, mask=live)
                tl.store(masses + at, all_mass, mask=live)


@triton.jit(do_not_specialize=["most_spans", "room", "count"])
def _finish(
    peaks,
    masses,
    sums,
    sinks,
    positions,
    later,
    live_rows,
    out,
    halves,
    scales,
    longest,
    most_spans,
    room,
    count,
    WINDOW: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :, None]
    element = tl.arange(0, COLUMNS)[None, None, :]
    live = row < tl.load(live_rows)
    position = tl.load(positions + row, mask=live, other=0)
    first_span = tl.maximum(position - WINDOW + 1, 0) // SPAN if WINDOW else 0
    last_span = _last_seen(position, later + row, live, LOOKAHEAD) // SPAN
    spread = _spread(longest, most_spans, room)
    partials = tl.where(live, tl.minimum(last_span - first_span + 1, spread), 0)

    peak = tl.full((ROWS, HEADS, 1), NO_SCORE, tl.float32)
    mass = tl.full((ROWS, HEADS, 1), 0.0, tl.float32)
    total = tl.full((ROWS, HEADS, COLUMNS), 0.0, tl.float32)
    for index in tl.range(0, tl.max(partials), num_stages=4):
        at = (row.to(tl.int64) * spread + (first_span + index) % spread) * (WIDTH // SIZE) + head
        present = (index < partials) & (head < WIDTH // SIZE)
        span_peak = tl.where(present, tl.load(peaks + at, mask=present, other=0.0), NO_SCORE)
        span_mass = tl.load(masses + at, mask=present, other=0.0)
        span_total = tl.load(sums + at * SIZE + element, mask=present & (element < SIZE), other=0.0)
        peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)
    if sinks is not None:
        sink = tl.load(sinks + head, mask=head < WIDTH // SIZE, other=0.0) * LOG2_E
        peak, mass, total = _merge(peak, mass, total, sink, 1.0, 0.0)
    inside = (head < WIDTH // SIZE) & (element < SIZE)
    y = tl.where(live, total / mass, 0.0)
    write(y, out, halves, scales, WIDTH, row, head * SIZE + element, 0, row < count, inside)
