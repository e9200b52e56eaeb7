"""Readies a layer's attention in one launch: each head's norm, rope, and the write of keys and values to the cache."""

import torch
import triton
import triton.language as tl
from msgspec import Struct
from torch import Tensor

from tokend.kernels import state
from tokend.kernels.gpu.batch import Batch
from tokend.kernels.gpu.launch import Buffer, Launch, Value, operand
from tokend.kernels.gpu.ops.values import NARROW_ELEMENTS, launch_by_rows, read
from tokend.kernels.graph import Attention

PAGE_TOKENS = tl.constexpr(state.PAGE_TOKENS)


class Heads(Struct, frozen=True):
    """Queries, keys or values, and the RMS norm that each head of them still needs, if `eps` is given."""

    value: Value | None
    eps: float | None = None
    gain: Tensor | None = None

    def arguments(self, name: str) -> dict[str, object]:
        return {**operand(name, self.value), f"{name}_eps": self.eps, f"{name}_gain": self.gain}


def heads_at_once(heads: int, size: int) -> int:
    return int(min(triton.next_power_of_2(heads), max(1, NARROW_ELEMENTS // triton.next_power_of_2(size))))


def page_arguments(node: Attention, pages: Tensor, batch: Batch) -> dict[str, object]:
    """`pages` is the keys of `Pools.pages`. In each page, the values follow them."""
    return {
        "cache": pages,
        "positions": batch["positions"],
        "tables": batch["pages"],
        "table_at": batch["full_at" if node.cache.window is None else "window_at"],
        "PAGE_STRIDE": pages.stride(0),
        "CACHE_HEADS": node.cache.heads,
        "SIZE": node.cache.head_size,
        "VALUE_SIZE": node.cache.value_size,
    }


def rope_and_store(
    node: Attention,
    q: Heads,
    k: Heads,
    v: Heads,
    frequencies: Tensor | None,
    axes: Tensor | None,
    pages: Tensor,
    batch: Batch,
) -> tuple[Buffer, Launch]:
    """Returns the queries, as float16."""
    rows, heads = batch.shape.rows, node.q.width // node.cache.head_size
    queries = Buffer(torch.float16, rows * node.q.width)
    size = max(node.cache.head_size, node.cache.value_size)
    query_heads, key_heads = heads_at_once(heads, size), heads_at_once(node.cache.heads, size)
    return queries, launch_by_rows(
        _rope_and_store,
        rows,
        query_heads,
        size,
        triton.cdiv(heads, query_heads) + (0 if k.value is None else triton.cdiv(node.cache.heads, key_heads)),
        **q.arguments("q"),
        **k.arguments("k"),
        **v.arguments("v"),
        **page_arguments(node, pages, batch),
        queries=queries,
        frequencies=frequencies,
        axes=axes,
        rope_positions=batch.axis(0),
        axis_stride=batch.axis_stride,
        magnitude=float(node.rope.magnitude) if node.rope else 1.0,
        live_rows=batch["live"],
        QUERY_HEADS=heads,
        KEY_HEADS=key_heads,
        PAIRS=node.rope.frequencies.size if node.rope else 0,
        INTERLEAVED=bool(node.rope and node.rope.interleaved),
    )


@triton.jit(do_not_specialize=["count", "axis_stride"])
def _rope_and_store(
    q,
    q_eps,
    q_gain,
    k,
    k_eps,
    k_gain,
    v,
    v_eps,
    v_gain,
    cache,
    positions,
    tables,
    table_at,
    queries,
    frequencies,
    axes,
    rope_positions,
    axis_stride,
    magnitude,
    live_rows,
    count,
    Q_STRIDE: tl.constexpr,
    Q_PARTS: tl.constexpr,
    K_STRIDE: tl.constexpr,
    K_PARTS: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_PARTS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    CACHE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    element = tl.arange(0, COLUMNS)[None, None, :]
    live = row < tl.load(live_rows)
    position = tl.load(positions + row, mask=live, other=0)
    turn = None
    if PAIRS:
        first = element % 2 == 0 if INTERLEAVED else element < PAIRS
        pair = element // 2 if INTERLEAVED else element % PAIRS
        partner = element + tl.where(first, 1, -1) * (1 if INTERLEAVED else PAIRS)
        turned = element < 2 * PAIRS
        position_at = rope_positions + row
        if axes is not None:
            position_at += tl.load(axes + pair, mask=turned, other=0.0).to(tl.int32) * axis_stride
        angle = tl.load(position_at, mask=live, other=0).to(tl.float32) * tl.load(
            frequencies + pair, mask=turned, other=0.0
        )
        turn = (turned, partner, tl.cos(angle) * magnitude, tl.sin(angle) * tl.where(first, -magnitude, magnitude))

    QUERY_BLOCKS: tl.constexpr = (QUERY_HEADS + HEADS - 1) // HEADS
    if tl.program_id(1) < QUERY_BLOCKS:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :, None]
        mask = live & (head < QUERY_HEADS) & (element < SIZE)
        y = _heads(q, Q_STRIDE, Q_PARTS, q_eps, q_gain, SIZE, row, head, element, mask, turn)
        tl.store(queries + (row.to(tl.int64) * QUERY_HEADS + head) * SIZE + element, y, mask=mask)
    elif k is not None:
        key_head = (tl.program_id(1) - QUERY_BLOCKS) * KEY_HEADS + tl.arange(0, KEY_HEADS)[None, :, None]
        stored = live & (key_head < CACHE_HEADS)
        page = tl.load(tables + tl.load(table_at + row, mask=live, other=0) + position // PAGE_TOKENS, mask=live)
        page_at, slot = cache + page.to(tl.int64) * PAGE_STRIDE, key_head * PAGE_TOKENS + position % PAGE_TOKENS
        keys = _heads(
            k, K_STRIDE, K_PARTS, k_eps, k_gain, SIZE, row, key_head, element, stored & (element < SIZE), turn
        )
        # Earlier tokens of a tile weigh a value by 0, which would not stop a NaN. So a faulty value is stored as 0,
        # and spoils its key's first element instead, where it reaches only the tokens that see it.
        if v is None:
            faulty = (element >= SIZE - VALUE_SIZE) & ~(tl.abs(keys) < float("inf"))
            keys = tl.where(faulty, 0.0, keys).to(tl.float16)
        else:
            present = stored & (element < VALUE_SIZE)
            values = _heads(v, V_STRIDE, V_PARTS, v_eps, v_gain, VALUE_SIZE, row, key_head, element, present, None)
            faulty = ~(tl.abs(values) < float("inf"))
            values_at = page_at + CACHE_HEADS * PAGE_TOKENS * SIZE + slot * VALUE_SIZE
            tl.store(values_at + element, tl.where(faulty, 0.0, values), mask=present)
        spoiled = (element == 0) & (tl.max(faulty.to(tl.int32), axis=2, keep_dims=True) > 0)
        tl.store(page_at + slot * SIZE + element, tl.where(spoiled, float("nan"), keys), mask=stored & (element < SIZE))


@triton.jit
def _heads(x, STRIDE: tl.constexpr, PARTS: tl.constexpr, eps, gain, SIZE: tl.constexpr, row, head, element, mask, turn):
    y = read(x, STRIDE, PARTS, row, head * SIZE + element, mask)
    if eps is not None:
        factor = tl.rsqrt(tl.sum(y * y, axis=2, keep_dims=True) / SIZE + eps)
        y *= factor
    if gain is not None:
        y *= tl.load(gain + element, mask=element < SIZE, other=0.0)
    if turn is not None:
        turned, partner, cosine, sine = turn
        other = read(x, STRIDE, PARTS, row, head * SIZE + partner, mask & turned)
        if eps is not None:
            other *= factor
        if gain is not None:
            other *= tl.load(gain + partner, mask=turned, other=0.0)
        y = tl.where(turned, y * cosine + other * sine, y)
    return y.to(tl.float16)
