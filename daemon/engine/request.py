"""A command on its way through the engine, and what its op may wait for."""

from collections import abc
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from tokend.daemon.protocol.commands import BaseCommand
from tokend.daemon.protocol.events import CommandEvent, Done, Token

if TYPE_CHECKING:
    from tokend.daemon.engine.scheduling.sequences import Sequence
    from tokend.daemon.engine.sessions import Session
    from tokend.kernels.encoder import Encoder, EncoderInput

Result = TypeVar("Result")
StopReason = Literal["cancelled", "deadline"]


class Priority(IntEnum):
    INTERACTIVE = 0
    NORMAL = 1
    BACKGROUND = 2


class Sink(Protocol):
    """Takes one command's events, and gives them its `id`. The last is `done` or `error`. No method may block."""

    def send(self, event: CommandEvent) -> None: ...

    def send_tokens(self, tokens: abc.Sequence[Token]) -> None:
        """Those of one step, together: each write wakes the client, which then takes a core from the engine."""

    def cork(self) -> None:
        """Until `uncork`, tokens may wait, so that those of one client's commands share a write."""

    def uncork(self) -> None: ...

    def congested(self) -> bool:
        """While true, the request is not advanced. Call `Engine.wake` when it stops being so."""


class Turn(Struct, frozen=True):
    """Wait for the earlier requests that name the same session or resource. Every op yields this first."""

    session: str | None  # None for a throw-away one
    resource: abc.Hashable = None  # a snapshot's name or file
    light: bool = False  # it needs neither the model nor a disk, so it does not wait for room among those that do
    reports_session: bool = True  # its `done` gets `position`, `state`, `replayed` and `ms`


class Offload(Struct, frozen=True):
    """Wait for a function to run off the engine's thread. The op gets its result, or its exception."""

    function: abc.Callable[[], object]
    cancellable: bool = True  # `check_cancelled` raises in it once the request is stopped


class Encode(Struct, frozen=True):
    """Wait for an encoder to run on some inputs, in order. The op gets a list with the rows of each."""

    encoder: "Encoder"
    inputs: "abc.Sequence[EncoderInput]"
    on_progress: abc.Callable[[int], None] | None = None  # after each step, with how many inputs are done
    key: abc.Hashable = None  # waits with one key have the same inputs, which run once for all of them


class EncoderTurn(Struct, frozen=True):
    """Wait until few enough requests of this priority hold large inputs for an encoder.

    The op counts among those until it next yields sequences, or ends.
    """


# An op may also wait for sequences to run. The last of them to end keeps its pages until the op yields others.
Op: TypeAlias = abc.Generator["Turn | Offload | Encode | EncoderTurn | abc.Sequence[Sequence]", Any, Result]


class Status(Enum):
    SUBMITTED = auto()  # the engine's thread has not seen it yet
    WAITING = auto()  # for its turn
    RUNNING = auto()  # its sequences are with the scheduler
    ENCODING = auto()  # it waits in the encoders' queue
    CALLING = auto()  # the executor is making its call
    RETURNED = auto()  # that call has ended, and left a `result`
    FINISHED = auto()


class Request:
    op: Op[None]
    turn: Turn
    order: int  # of arrival
    session: "Session"  # from its turn on

    def __init__(self, command: BaseCommand, sink: Sink, received: float) -> None:
        self.name = type(command).__name__
        self.expect, self.supersede = command.expect, command.supersede
        self.asked_priority = Priority[command.priority.upper()]
        self.priority = self.asked_priority  # raised when an interactive request waits behind it
        self.sink = sink
        self.done = Done(id=None)  # which the op fills in as it goes, so that it is ready whenever it is stopped
        self.status = Status.SUBMITTED
        self.stop_reason: StopReason | None = None  # any thread may set it
        self.sequences: set[Sequence] = set()
        self.result: object = None
        self.num_replayed_tokens = 0
        # Moments by time.monotonic().
        self.received = received
        self.deadline = None if command.deadline_ms is None else received + command.deadline_ms / 1000
        self.started: float | None = None
        self.decoding_since: float | None = None

    def __lt__(self, other: "Request") -> bool:
        return self.order < other.order

    def release(self) -> None:
        """A finished request may linger in a heap, so it lets go of all that can be large."""
        del self.op, self.session, self.sink, self.done
