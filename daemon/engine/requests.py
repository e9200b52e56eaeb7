"""What the engine can be asked, and how it answers. Nothing here knows JSON."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from tokend.daemon.decoding.options import Decoded, DecodeOptions, Emitted
from tokend.kernels.errors import TokendError
from tokend.kernels.weights import Floats


class Priority(IntEnum):
    INTERACTIVE = 0
    NORMAL = 1
    BACKGROUND = 2


class Context(Struct, frozen=True):
    """All that a session is. Its model state is only a cache of this."""

    tokens: Sequence[int] = ()
    conversation: bytes | None = None  # JSON that the engine stores unread; a rewind drops it


class Prompt(Struct, frozen=True):
    context: Context  # the session's whole new context
    num_kept_tokens: int = 0  # leading tokens that an append left in place, which count as neither cached nor computed


class Prefill(Struct, frozen=True):
    # Called once, when the request's turn comes, with what the session then holds. It may raise a TokendError.
    prompt: Callable[[Context], Prompt]
    progress: bool = False


class Decode(Struct, frozen=True):
    options: DecodeOptions
    # Called as the decode ends, with the context that now includes it. It returns the conversation to store.
    record: Callable[[Context, Decoded], bytes | None] | None = None


class Generate(Struct, frozen=True):
    prefill: Prefill
    decode: Decode


class Snapshot(Struct, frozen=True):
    target: str | Path  # a name in memory, or a file
    ttl_s: float | None = None


class Restore(Struct, frozen=True):
    source: str | Path


class Rewind(Struct, frozen=True):
    position: int


class ReadLogits(Struct, frozen=True):
    top: int
    full: bool


class Score(Struct, frozen=True):
    continuations: Sequence[Sequence[int]]


class Inspect(Struct, frozen=True):
    """Wait for the session's turn and change nothing, to learn its context."""


class DropSession(Struct, frozen=True):
    pass


class DropSnapshot(Struct, frozen=True):
    name: str


Action = (
    Prefill
    | Decode
    | Generate
    | Snapshot
    | Restore
    | Rewind
    | ReadLogits
    | Score
    | Inspect
    | DropSession
    | DropSnapshot
)


class Outcome(Struct):
    """What a request came to. Fields that its action does not set stay None."""

    context: Context = Context()  # the session afterwards
    state: str = ""  # a digest of its tokens
    replayed: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    cut_short: Literal["cancelled", "deadline"] | None = None
    cached: int | None = None
    computed: int | None = None
    decoded: Decoded | None = None
    snapshot_bytes: int | None = None
    top: Sequence[tuple[int, float]] | None = None
    logits: Floats | None = None
    scores: Sequence[Sequence[float]] | None = None  # a log-probability for each token of each continuation


class Listener(Protocol):
    """Called on the engine's thread, so none of these may block. The last call is `finished` or `failed`."""

    def progress(self, done: int, total: int) -> None: ...

    def token(self, emitted: Emitted) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def failed(self, error: TokendError) -> None: ...

    def congested(self) -> bool:
        """While true, the request is not advanced. Call `Engine.wake` when it stops being so."""


class Request(Struct, frozen=True, eq=False):
    action: Action
    session: str | None  # None for a throw-away one
    listener: Listener
    received: float  # time.monotonic()
    priority: Priority = Priority.NORMAL
    expect: str | None = None
    supersede: bool = False
    deadline: float | None = None  # on the same clock
