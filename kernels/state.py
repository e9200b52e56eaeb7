"""The state that layers keep between steps, and the units in which a backend stores it."""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

PAGE_TOKENS = 32


# The disk cache names its files by a layout's repr, so a field that is not used must not show there.
class KVCache(Struct, frozen=True, repr_omit_defaults=True):
    """Float16 keys (after rope) and values. With a window, position p sees positions p - window + 1 to p."""

    index: int  # in StateLayout.caches
    heads: int
    head_size: int
    window: int | None
    unequal_value_size: int | None = None  # of a head's values, where that is not `head_size`
    latent: bool = False  # each head's values are the last elements of its keys, and are not stored again

    @property
    def value_size(self) -> int:
        return self.unequal_value_size or self.head_size

    @property
    def stored_value_size(self) -> int:
        return 0 if self.latent else self.value_size

    @property
    def pool(self) -> "Pool":
        return Pool.FULL if self.window is None else Pool.WINDOW

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.heads * (self.head_size + self.stored_value_size) * 2


class Recurrent(Struct, frozen=True):
    """A recurrent node's float32 state: a convolution's last inputs, and a matrix per value head.

    Either may be empty: a scan alone has one tap, and a convolution alone has a key size of 0.
    """

    index: int  # in StateLayout.blocks
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def history_shape(self) -> tuple[int, int]:
        """Oldest input first."""
        return self.taps - 1, self.channels

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size

    @property
    def slot_bytes(self) -> int:
        return 4 * ((self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size)


class Pool(IntEnum):
    """A kind of storage. One unit of it, named by its number, spans all the layers of that kind."""

    FULL = 0  # a page: PAGE_TOKENS positions of every cache without a window
    WINDOW = 1  # a page of every cache with one
    RECURRENT = 2  # a slot: every recurrent block's state at one position


class StateLayout(Struct, frozen=True):
    caches: tuple[KVCache, ...]
    blocks: tuple[Recurrent, ...]

    @property
    def window(self) -> int | None:
        """The widest window, if any layer has one."""
        return max((cache.window for cache in self.caches if cache.window), default=None)

    def stored(self, cache: KVCache) -> KVCache:
        """The one that holds the keys and values of `cache`, which may be borrowed with a narrower window."""
        return next(own for own in self.caches if own.index == cache.index)

    def unit_bytes(self, pool: Pool) -> int:
        """0 for a pool that the model does not use."""
        if pool is Pool.RECURRENT:
            return sum(block.slot_bytes for block in self.blocks)
        return sum(cache.page_bytes for cache in self.caches if cache.pool is pool)


class PageTables(Struct, frozen=True):
    """Where one context's keys and values lie. The table of a pool that the model does not use is empty."""

    full: Sequence[int] = ()  # position p is in full[p // PAGE_TOKENS]
    window: Sequence[int] = ()  # and in window[p // PAGE_TOKENS - window_skip]
    window_skip: int = 0  # leading pages that have left every window

    def page(self, pool: Pool, position: int) -> int:
        index = position // PAGE_TOKENS
        return self.full[index] if pool is Pool.FULL else self.window[index - self.window_skip]
