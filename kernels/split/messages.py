"""All that crosses between hosts: typed MessagePack, with arrays of numbers inside. Nothing here can carry code."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from tokend.kernels.backend import Halves, Lane
from tokend.kernels.sampling import Draw
from tokend.kernels.state import KVCache, PageTables, Pool, Recurrent
from tokend.kernels.weights import Floats

VERSION = 2
_DTYPES = ("<f4", "<f2", "<u4", "<i4")


class _Message(Struct, frozen=True, tag=True):
    pass


class Greet(_Message, frozen=True):
    pass


class Greeting(Struct, frozen=True):
    version: int
    fingerprint: str
    device: str
    memory: str  # equal for ranks that draw on the same memory
    free_bytes: int


class Load(_Message, frozen=True):
    start: int
    stop: int


class Loaded(Struct, frozen=True):
    arithmetic: str
    chunk_tokens: int


class Run(_Message, frozen=True):
    step: int
    lanes: list[Lane] | None  # None goes on with a step that was set aside
    taken: list[Floats]
    dropped: list[int]  # steps that will not be gone on with


class Ran(Struct, frozen=True):
    """With neither field, the step was set aside."""

    gives: list[Floats] | None = None
    hidden: Floats | None = None


class Head(_Message, frozen=True):
    hidden: Floats


class Sample(_Message, frozen=True):
    draws: list[Draw]


class Score(_Message, frozen=True):
    rows: list[int]
    tokens: list[int]


class ReadLogits(_Message, frozen=True):
    row: int


class DefaultBudget(_Message, frozen=True):
    pass


class Reserve(_Message, frozen=True):
    budget: int


class Copy(_Message, frozen=True):
    pool: Pool
    source: int
    target: int


class Discard(_Message, frozen=True):
    pool: Pool
    units: list[int]


class ReadKV(_Message, frozen=True):
    cache: KVCache
    pages: PageTables
    start: int
    stop: int


class WriteKV(_Message, frozen=True):
    cache: KVCache
    pages: PageTables
    start: int
    keys: Halves
    values: Halves


class ReadRecurrent(_Message, frozen=True):
    block: Recurrent
    slot: int


class WriteRecurrent(_Message, frozen=True):
    block: Recurrent
    slot: int
    history: Floats
    matrices: Floats


# A worker serves the two kinds on two threads, so that saving a snapshot does not wait for a step.
StepRequest = Greet | Load | DefaultBudget | Reserve | Run | Head | Sample | Score | ReadLogits | Copy | Discard
TransferRequest = ReadKV | WriteKV | ReadRecurrent | WriteRecurrent


class Call(_Message, frozen=True):
    id: int
    request: StepRequest | TransferRequest


class Failure(Struct, frozen=True):
    code: str
    message: str


class Reply(_Message, frozen=True):
    id: int
    result: msgspec.Raw  # of the type that the request has for an answer
    failure: Failure | None
    counters: dict[str, int]  # the shard's, sent along so that `stats` never has to wait for a host


class Pause(_Message, frozen=True):
    """Interrupts the latest `Run`."""


class Heartbeat(_Message, frozen=True):
    pass


class Goodbye(_Message, frozen=True):
    """The last frame in each direction."""


Frame = Call | Reply | Pause | Heartbeat | Goodbye


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_other)


def decode(data: bytes | memoryview | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode_array)


def _encode_other(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.str in _DTYPES:
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise NotImplementedError(f"{type(value)} cannot be sent to another host")


def _decode_array(_: type, value: Any) -> object:
    dtype, shape, data = msgspec.convert(value, tuple[str, list[int], bytes])
    if dtype not in _DTYPES:
        raise ValueError(f"{dtype!r} is not a type of number that hosts exchange")
    return np.frombuffer(data, dtype).reshape(shape).copy()
