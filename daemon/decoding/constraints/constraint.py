"""One decode's way through a constraint, whose masks come from a worker process."""

import math
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import get_args

import msgspec
import numpy as np
import xxhash

from tokend.daemon.decoding.constraints.messages import Answer, Begin, Consume, Validate
from tokend.daemon.decoding.masks import Mask, allows, mask_of
from tokend.daemon.lazy import shared_property
from tokend.daemon.protocol.commands import Priority, SamplingCommand
from tokend.kernels.errors import BadRequest
from tokend.models.cancellation import check_cancelled
from tokend.models.sandbox.fork_server import CPU_SECONDS, MEMORY_MIB
from tokend.models.sandbox.pool import Worker, WorkerDied, WorkerPool
from tokend.models.text.tokenizer import Tokenizer

# The engine's thread waits for masks for at most this long at a stretch, and for half as long as it does other work.
PATIENCE_SECONDS = 0.02
COMPILES_AT_ONCE = 2  # of each priority, since each may take a core and much memory

_REASON_CHARS = 600  # llguidance quotes the grammar
_TOO_COSTLY = (
    f"it nests too deeply, or takes over {CPU_SECONDS} seconds or {MEMORY_MIB} MiB to compile or to allow one token"
)
# llguidance's advice for these is to change settings that a command does not have.
_OUT_OF_FUEL = "lexer precomputation failed", "fuel exhausted"
_TOO_INTRICATE = "a pattern in it is too intricate; use smaller counts, fewer optional parts, or fewer patterns at once"
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Answer).decode


class ConstraintWorkers:
    """What all the constraints on one vocabulary share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.ends = mask_of(list(tokenizer.end_tokens), tokenizer.size)
        self._compiles = {priority: threading.Semaphore(COMPILES_AT_ONCE) for priority in get_args(Priority)}
        self._patience, self._last_wait = 0.0, -math.inf

    @shared_property
    def pool(self) -> WorkerPool:
        return WorkerPool("tokend.daemon.decoding.constraints.worker", partial(pickle.dumps, self._tokenizer))

    @contextmanager
    def compiling(self, priority: Priority) -> Iterator[None]:
        while not self._compiles[priority].acquire(timeout=0.01):
            check_cancelled()
        try:
            yield
        finally:
            self._compiles[priority].release()

    def wait_briefly(self, worker: Worker) -> bytes | None:
        """All decodes share one store of patience, so that many slow ones hold up a tick no longer than one does."""
        began = time.monotonic()
        patience = min(PATIENCE_SECONDS, self._patience + (began - self._last_wait) / 2)
        try:
            return worker.poll(patience)
        except WorkerDied:
            return None
        finally:
            self._last_wait = time.monotonic()
            self._patience = max(0.0, patience - (self._last_wait - began))

    def spell(self, text: bytes) -> list[int]:
        """A token for each byte that has one."""
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @shared_property
    def _byte_tokens(self) -> dict[int, int]:
        tokenizer, spellings = self._tokenizer, enumerate(self._tokenizer.vocabulary.spellings)
        short = (token for token, spelling in spellings if len(spelling) == 1 or spelling.startswith("<0x"))
        pieces = ((tokenizer.piece(token), token) for token in short if token not in tokenizer.end_tokens)
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}


class Constraint:
    """A `Steering`. To begin may be slow, as `may_begin` and `wait` are. The rest wait only briefly."""

    def __init__(self, workers: ConstraintWorkers, field: str, value: object, command: SamplingCommand) -> None:
        self._workers, self._field = workers, field
        self._ignore_eos, self._priority = command.ignore_eos, command.priority
        self._pool = workers.pool
        self._source = msgspec.json.encode(value)
        self._worker: Worker | None = None
        self._taken: list[int] = []
        self._num_sent = 0  # of those, that the worker has been told of
        self._draft: list[int] = []  # tokens beyond those, whose masks are known too
        self._masks: list[Mask | None] = []  # after none of the draft, after one token, and so on; None once complete
        self._deferred = False  # the next mask has been asked for, and nobody has needed it yet
        self._refused = False
        self._may_look_ahead = True

    @property
    def pending(self) -> bool:
        return not self._masks and not self._deferred

    @property
    def complete(self) -> bool:
        return self.mask() is None

    def mask(self, draft: Sequence[int] = ()) -> Mask | None:
        return self._masks[len(draft)]

    def begin(self, tokens: Sequence[int], position: int = 0) -> None:
        """Starts after `tokens`, which the context holds from `position` on."""
        answer = self.try_begin(tokens)
        rest = tokens[answer.num_consumed :]
        if len(rest) == 1 and allows(self._workers.ends, rest[0]) and answer.may_end:
            self._masks = [None]
        elif rest:
            raise BadRequest(
                f"`constraint_from`: the token at position {position + answer.num_consumed} does not fit "
                f"`{self._field}`; give the position at which the constrained text began"
            )

    def try_begin(self, tokens: Sequence[int], *, reuse: bool = True) -> Answer:
        """It has begun only if the answer counts all the tokens as consumed."""
        self._worker = self._pool.take((self._field, xxhash.xxh3_128_digest(self._source)), reuse=reuse)
        try:
            with self._workers.compiling(self._priority) if self._worker.is_new else nullcontext():
                answer = self._call(Begin(self._field, self._source, list(tokens)))
        except BadRequest:
            if self._worker.is_new:
                raise
            # Its lexer holds the states of earlier decodes, which count against the limits. They must not decide.
            self.close()
            self._refused = False
            return self.try_begin(tokens, reuse=False)
        self._taken = list(tokens[: answer.num_consumed])
        self._num_sent = len(self._taken)
        if answer.num_consumed == len(tokens):
            self._masks = [self._mask_in(answer)]
        return answer

    def may_begin(self, texts: Sequence[bytes]) -> list[bool]:
        runs = [self._workers.spell(text) for text in texts]
        valid = self._call(Validate(runs)).valid
        return [fits and len(run) == len(text) for fits, run, text in zip(valid, runs, texts, strict=True)]

    def take(self, token: int, *, defer: bool = False) -> None:
        """With `defer`, the worker finds the next mask while the engine goes on. `collect` must then come first."""
        if self._draft[:1] == [token]:
            del self._draft[0], self._masks[0]
            self._taken.append(token)
        else:
            self._take_undrafted([token], defer)

    def take_bytes(self, text: bytes) -> None:
        if text:
            self._take_undrafted(self._workers.spell(text))

    def collect(self) -> None:
        self._deferred = False
        if not self._masks and (answer := self._poll()):
            self._masks = [self._mask_in(answer)]

    def look_ahead(self, draft: Sequence[int], token: int) -> bool:
        """A fault or a delay on the way only ends the draft: the decode might never go there."""
        depth, mask = len(draft), self.mask(draft)
        if self._draft[depth : depth + 1] != [token]:
            if mask is None or not allows(mask, token) or not self._may_look_ahead or self._is_behind:
                return False
            del self._draft[depth:], self._masks[depth + 1 :]
            self._ask([*draft, token])
            if (answer := self._poll()) is None:
                return False
            self._draft.append(token)
            self._masks.append(self._mask_in(answer))
        return self._masks[depth + 1] is not None

    def wait(self) -> None:
        assert self._worker
        try:
            self._masks = [self._mask_in(_decode(self._worker.wait()))]
        except WorkerDied:
            # A draft may have been the cause. If the tokens taken were, the next worker fails too, and says why.
            self._may_look_ahead = False
            self.close()
            self.begin(self._taken)

    def close(self) -> None:
        if self._deferred:
            self.collect()  # or the worker would be still at work, and so be killed
        if self._worker:
            self._pool.give_back(self._worker, keep=not self._refused)  # it may have grown large, for nothing
            self._worker = None

    @property
    def _is_behind(self) -> bool:
        """Whether the worker is still on a draft that was given up."""
        return self._worker is None or self._worker.num_unanswered > 0

    def _take_undrafted(self, tokens: list[int], defer: bool = False) -> None:
        self._taken += tokens
        self._draft, self._masks, self._deferred = [], [], defer
        self._ask([])
        if not defer:
            self.collect()

    def _ask(self, draft: list[int]) -> None:
        assert self._worker
        self._worker.send(_encode(Consume(self._taken[self._num_sent :], draft)))
        self._num_sent = len(self._taken)

    def _poll(self) -> Answer | None:
        """None if the worker is slow, or dead."""
        assert self._worker
        answer = self._workers.wait_briefly(self._worker)
        return None if answer is None else _decode(answer)

    def _call(self, request: Begin | Validate) -> Answer:
        assert self._worker
        self._worker.send(_encode(request))
        try:
            answer = _decode(self._worker.wait())
        except WorkerDied:
            raise self._refusal(_TOO_COSTLY) from None
        if answer.error:
            reason = answer.error.removesuffix("<non-verbose/>").partition("<backtrace>")[0].strip()[:_REASON_CHARS]
            raise self._refusal(_TOO_INTRICATE if reason.startswith(_OUT_OF_FUEL) else reason)
        return answer

    def _mask_in(self, answer: Answer) -> Mask | None:
        if not answer.mask:
            return None
        mask = np.frombuffer(answer.mask, np.uint32)
        return mask | self._workers.ends if answer.may_end and not self._ignore_eos else mask

    def _refusal(self, reason: str) -> BadRequest:
        self._refused = True
        return BadRequest(f"`{self._field}` cannot be enforced. Correct or simplify it: {reason}")
