"""A rank other than 0: it holds a shard and answers calls."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import msgspec

from tokend.kernels.backend import Interrupt, Shard, ShardStep, StepResult
from tokend.kernels.devices import open_shard
from tokend.kernels.errors import TokendError
from tokend.kernels.graph import Graph
from tokend.kernels.sampling import Logits
from tokend.kernels.split import messages
from tokend.kernels.split.link import Link
from tokend.kernels.split.meeting import Pair
from tokend.kernels.split.messages import Call, Failure, Frame, Greeting, Reply, StepRequest, TransferRequest
from tokend.kernels.split.values import on_host


class Worker:
    def __init__(self, pair: Pair, graph: Graph, greeting: Greeting, threads: int | None) -> None:
        self._graph, self._greeting, self._threads = graph, greeting, threads
        self._shard: Shard | None = None
        self._set_aside: dict[int, ShardStep] = {}
        self._logits: Logits | None = None
        self._interrupt = Interrupt()  # of the latest call
        self._calls: SimpleQueue[tuple[Call, Interrupt] | TokendError | None] = SimpleQueue()
        self._transfers = ThreadPoolExecutor(1)
        self._link = Link(0, pair, self._receive, self._end)

    def serve(self) -> None:
        """Returns when rank 0 says goodbye, and raises if it is lost."""
        self._link.start()
        while isinstance(item := self._calls.get(), tuple):
            self._answer(*item)
        self._transfers.shutdown()
        self._link.close()
        if self._shard is not None:
            self._shard.close()
        if item is not None:
            raise item

    def _receive(self, frame: Frame) -> None:
        if not isinstance(frame, Call):
            self._interrupt.set()
        elif isinstance(frame.request, TransferRequest):
            self._transfers.submit(self._answer, frame, Interrupt())
        else:
            self._interrupt = Interrupt()
            self._calls.put((frame, self._interrupt))

    def _end(self, cause: TokendError | None) -> None:
        self._interrupt.set()
        self._calls.put(cause)

    def _answer(self, call: Call, interrupt: Interrupt) -> None:
        result, failure = messages.encode(None), None
        try:
            result = messages.encode(self._perform(call.request, interrupt))
        except TokendError as error:
            failure = Failure(error.code, error.message)
        except Exception as error:
            traceback.print_exc()
            failure = Failure(TokendError.code, repr(error))
        counters = dict(self._shard.counters()) if self._shard else {}
        self._link.send(Reply(call.id, msgspec.Raw(result), failure, counters))

    def _perform(self, request: StepRequest | TransferRequest, interrupt: Interrupt) -> object:
        if isinstance(request, messages.Greet):
            return self._greeting
        if isinstance(request, messages.Load):
            layers = range(request.start, request.stop)
            self._shard = open_shard(self._graph, layers, self._greeting.device, self._threads)
            return messages.Loaded(self._shard.arithmetic, self._shard.chunk_tokens)
        assert self._shard is not None
        store = self._shard.state
        match request:
            case messages.Run():
                return self._run(self._shard, request, interrupt)
            case messages.Head(hidden):
                self._logits = self._shard.head(hidden)
            case messages.Sample(draws) if self._logits is not None:
                return self._logits.sample(draws)
            case messages.Score(rows, tokens) if self._logits is not None:
                return self._logits.score(rows, tokens)
            case messages.ReadLogits(row) if self._logits is not None:
                return self._logits.read(row)
            case messages.DefaultBudget():
                return store.default_budget()
            case messages.Reserve(budget):
                return store.reserve(budget)
            case messages.Copy(pool, source, target):
                store.copy(pool, source, target)
            case messages.Discard(pool, units):
                store.discard(pool, units)
            case messages.ReadKV(cache, pages, start, stop):
                return store.read_kv(cache, pages, start, stop)
            case messages.WriteKV(cache, pages, start, keys, values):
                store.write_kv(cache, pages, start, keys, values)
            case messages.ReadRecurrent(block, slot):
                return store.read_recurrent(block, slot)
            case messages.WriteRecurrent(block, slot, history, matrices):
                store.write_recurrent(block, slot, history, matrices)
            case _:
                raise TokendError("logits were asked for before there were any")
        return None

    def _run(self, shard: Shard, request: messages.Run, interrupt: Interrupt) -> messages.Ran:
        for number in request.dropped:
            self._set_aside.pop(number, None)
        step = self._set_aside.pop(request.step) if request.lanes is None else shard.start(request.lanes, request.taken)
        result = step.run(interrupt)
        if result is None:
            self._set_aside[request.step] = step
            return messages.Ran()
        if isinstance(result, StepResult):
            self._logits = result.logits
            return messages.Ran(hidden=result.hidden)
        return messages.Ran(gives=[on_host(value) for value in result])
