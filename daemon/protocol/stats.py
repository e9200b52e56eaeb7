"""The parts of the answer to `stats`."""

from msgspec import Struct


class SessionStats(Struct):
    position: int
    priority: str


class SnapshotStats(Struct):
    position: int
    bytes: int
    ttl_s: float | None = None  # what is left of it


class MemoryStats(Struct):
    """Bytes of model state. What is used is either pinned, by named snapshots and running commands, or evictable."""

    budget: int
    used: int
    pinned: int
    evictable: int


class Counters(Struct):
    """Since the start."""

    commands: int = 0
    errors: int = 0
    cache_hits: int = 0  # prompts that reused some tokens
    cache_misses: int = 0
    disk_hits: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    replayed_tokens: int = 0
    decoded_tokens: int = 0
    encoded_rows: int = 0  # that encoders have read: patches of images, or tokens
    evictions: int = 0  # pages and checkpoints
    evicted_sessions: int = 0
    preemptions: int = 0  # running commands that gave up their memory for a while
    deferred_prefills: int = 0  # times that a tick had no room for one
    interrupted_ticks: int = 0
    dropped_ticks: int = 0
    plan_hits: int = 0
    plan_misses: int = 0


class TickStats(Struct):
    """The times are those of recent ticks."""

    count: int
    tokens: int
    mean_ms: float
    p50_ms: float
    p95_ms: float
    max_ms: float
