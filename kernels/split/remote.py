"""Rank 0's view of another rank: a shard whose every method is a call over the link."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

import msgspec

from tokend.kernels.backend import Backend, Halves, Interrupt, Lane, ShardStep, StepResult
from tokend.kernels.errors import IOFailure, TokendError, Unsupported
from tokend.kernels.graph import Graph
from tokend.kernels.sampling import Draw, Logits, Pick
from tokend.kernels.split import messages
from tokend.kernels.split.link import Link
from tokend.kernels.split.meeting import Pair
from tokend.kernels.split.messages import Call, Frame, Reply, StepRequest, TransferRequest
from tokend.kernels.split.values import on_host
from tokend.kernels.state import KVCache, PageTables, Pool, Recurrent, StateLayout
from tokend.kernels.weights import Floats

_T = TypeVar("_T")
_ERRORS = {kind.code: kind for kind in TokendError.__subclasses__()}
_INTERRUPT_POLL_S = 0.002


class Peer:
    """Calls to one worker, from any number of threads."""

    def __init__(self, rank: int, pair: Pair, on_lost: Callable[[TokendError], None]) -> None:
        self.rank = rank
        self.counters: Mapping[str, int] = {}
        self._on_lost = on_lost
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._pending: dict[int, Future[msgspec.Raw]] = {}
        self._ended: TokendError | None = None
        self._closed = False
        self.link = Link(rank, pair, self._receive, self._end)
        self.link.start()

    def submit(self, request: StepRequest | TransferRequest) -> Future[msgspec.Raw]:
        with self._lock:
            if self._ended is not None:
                raise self._ended
            call = Call(next(self._ids), request)
            answer = self._pending[call.id] = Future()
        self.link.send(call)
        return answer

    def ask(self, request: StepRequest | TransferRequest, kind: type[_T]) -> _T:
        return answer_of(self.submit(request), kind)

    def tell(self, request: StepRequest | TransferRequest) -> None:
        self.submit(request).result()

    def close(self) -> None:
        self._closed = True
        self.link.close()

    def _receive(self, frame: Frame) -> None:
        with self._lock:
            if not isinstance(frame, Reply) or frame.id not in self._pending:
                raise msgspec.DecodeError("it answers no call")
            answer = self._pending.pop(frame.id)
        self.counters = frame.counters
        if frame.failure is None:
            answer.set_result(frame.result)
        else:
            kind = _ERRORS.get(frame.failure.code, TokendError)
            answer.set_exception(kind(f"rank {self.rank}: {frame.failure.message}", rank=self.rank))

    def _end(self, cause: TokendError | None) -> None:
        error = cause or IOFailure(f"rank {self.rank} has left; start all the ranks again", rank=self.rank)
        with self._lock:
            self._ended = error
            pending, self._pending = self._pending, {}
        for answer in pending.values():
            answer.set_exception(error)
        if not self._closed:
            self._on_lost(error)


def answer_of(answer: Future[msgspec.Raw], kind: type[_T]) -> _T:
    result: _T = messages.decode(answer.result(), kind)
    return result


class RemoteShard:
    def __init__(self, peer: Peer, device: str, layout: StateLayout, loaded: messages.Loaded) -> None:
        self.device = device
        self.arithmetic = loaded.arithmetic
        self.chunk_tokens = loaded.chunk_tokens
        self.state = _RemoteStore(peer, layout)
        self._peer = peer
        self._steps = itertools.count()
        self._dropped: list[int] = []

    def start(self, lanes: Sequence[Lane], taken: Sequence[object] = ()) -> ShardStep:
        return _RemoteStep(self._peer, next(self._steps), lanes, taken, self._dropped)

    def head(self, hidden: Floats) -> Logits:
        self._peer.tell(messages.Head(hidden))
        return _RemoteLogits(self._peer)

    def beside(self, graph: Graph) -> Backend:
        raise Unsupported("this split puts the layers that it runs beside on another host")

    def counters(self) -> Mapping[str, int]:
        return self._peer.counters

    def close(self) -> None:
        self._peer.close()


class _RemoteStep:
    def __init__(
        self, peer: Peer, number: int, lanes: Sequence[Lane], taken: Sequence[object], dropped: list[int]
    ) -> None:
        self._peer, self._number, self._dropped = peer, number, dropped
        self._set_aside = False
        self._lanes = list(lanes)
        self._taken = [on_host(value) for value in taken]

    def run(self, interrupt: Interrupt | None = None) -> StepResult | Sequence[object] | None:
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        lanes, taken = (None, []) if self._set_aside else (self._lanes, self._taken)
        answer = self._peer.submit(messages.Run(self._number, lanes, taken, dropped))
        # The flag is made for native code to poll, so there is nothing to wait on.
        while interrupt is not None and not wait([answer], _INTERRUPT_POLL_S).done:
            if interrupt.is_set():
                self._peer.link.send(messages.Pause())
                break
        ran = answer_of(answer, messages.Ran)
        self._set_aside = ran.hidden is None and ran.gives is None
        return ran.gives if ran.hidden is None else StepResult(ran.hidden, _RemoteLogits(self._peer))

    def __del__(self) -> None:
        if self._set_aside:
            self._dropped.append(self._number)


class _RemoteLogits:
    """The logits stay where the head is, and only picks come back."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def sample(self, draws: Sequence[Draw]) -> list[Pick]:
        return self._peer.ask(messages.Sample(list(draws)), list[Pick])

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        return self._peer.ask(messages.Score(list(rows), list(tokens)), list[float])

    def read(self, row: int) -> Floats:
        return self._peer.ask(messages.ReadLogits(row), Floats)


class _RemoteStore:
    def __init__(self, peer: Peer, layout: StateLayout) -> None:
        self.layout = layout
        self._peer = peer

    def default_budget(self) -> int:
        return self._peer.ask(messages.DefaultBudget(), int)

    def reserve(self, budget: int) -> Mapping[Pool, int]:
        return self._peer.ask(messages.Reserve(budget), dict[Pool, int])

    def copy(self, pool: Pool, source: int, target: int) -> None:
        self._peer.tell(messages.Copy(pool, source, target))

    def touch(self, pool: Pool, unit: int) -> None:
        """Left to the step: the engine cannot tell when the other host is done, and so would not give way."""

    def discard(self, pool: Pool, units: Sequence[int]) -> None:
        self._peer.tell(messages.Discard(pool, list(units)))

    def read_kv(self, cache: KVCache, pages: PageTables, start: int, stop: int) -> tuple[Halves, Halves]:
        return self._peer.ask(messages.ReadKV(cache, pages, start, stop), tuple[Halves, Halves])

    def write_kv(self, cache: KVCache, pages: PageTables, start: int, keys: Halves, values: Halves) -> None:
        self._peer.tell(messages.WriteKV(cache, pages, start, keys, values))

    def read_recurrent(self, block: Recurrent, slot: int) -> tuple[Floats, Floats]:
        return self._peer.ask(messages.ReadRecurrent(block, slot), tuple[Floats, Floats])

    def write_recurrent(self, block: Recurrent, slot: int, history: Floats, matrices: Floats) -> None:
        self._peer.tell(messages.WriteRecurrent(block, slot, history, matrices))
