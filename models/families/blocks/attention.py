"""The sizes of a layer's attention, which layers see only a window, and the scale of far queries."""

from msgspec import Struct

from tokend.kernels.graph import Linear, Rows
from tokend.kernels.ops import MAX_HEAD_SIZE, Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.rope import original_context
from tokend.models.families.blocks.tensors import Tensors


class Heads(Struct, frozen=True):
    query: int
    kv: int
    size: int

    def qkv(self, w: Tensors, *, query_parts: int = 1) -> list[Linear]:
        query, kv = self.query * self.size * query_parts, self.kv * self.size
        return w.linears("attn_qkv", {"attn_q": query, "attn_k": kv, "attn_v": kv})

    def queries(self, w: Tensors) -> Linear:
        return self.qkv(w)[0] if "attn_qkv" in w else w.linear("attn_q", self.query * self.size)

    def cache(self, ops: Ops, window: int | None = None) -> KVCache:
        return ops.kv_cache(self.kv, self.size, window)


def read_head_size(metadata: Metadata, suffix: str = "") -> int:
    key, value = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    usual = None if key in metadata else metadata.count("embedding_length") // _query_heads(metadata, 0)
    size = metadata.count(key, usual, most=MAX_HEAD_SIZE)
    if metadata.count(value, size) != size:
        raise metadata.unsupported(value, f"values must be as long as keys, {size}")
    return size


def read_heads(metadata: Metadata, layer: int, size: int) -> Heads:
    query = _query_heads(metadata, layer)
    kv = metadata.count("attention.head_count_kv", query, layer=layer)
    if query % kv:
        raise metadata.invalid("attention.head_count_kv", f"a divisor of the {query} query heads")
    return Heads(query, kv, size)


def has_attention(metadata: Metadata, layer: int) -> bool:
    """A hybrid model's file marks its other layers by giving them no key heads."""
    return metadata.count("attention.head_count_kv", layer=layer, least=0) > 0


def read_windows(metadata: Metadata, period: int | None) -> list[int | None]:
    """Each layer's window. Unless the file says otherwise, the last of every `period` layers has none; 0 is never."""
    key, layers = "attention.sliding_window_pattern", range(metadata.layers)
    window = metadata.count("attention.sliding_window", 0, least=0)
    if not window:
        return [None for _ in layers]
    if metadata.is_list(key):
        return [window if metadata.flag(key, layer=index) else None for index in layers]
    period = metadata.count(key, period, least=0)
    return [None if period and (index + 1) % period == 0 else window for index in layers]


def scale_queries(ops: Ops, q: Rows, metadata: Metadata) -> Rows:
    """Mistral's queries grow by a step each time that the position passes a multiple of the original context."""
    if growth := metadata.number("attention.temperature_scale", 0.0):
        period = metadata.count("attention.temperature_length", original_context(metadata))
        return ops.scale_by_position(q, growth, period)
    return q


def _query_heads(metadata: Metadata, layer: int) -> int:
    return metadata.count("attention.head_count", layer=layer)
