"""What each action does, as a script: a generator that yields what it must wait for.

A script changes its session only in its last lines, so one that fails or is cut short has changed nothing.
"""

from array import array
from collections import abc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, assert_never, cast

import numpy as np

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.engine import requests
from tokend.daemon.engine.disk import DiskWriter, locate
from tokend.daemon.engine.jobs import Job
from tokend.daemon.engine.memory.cache import BlockLock, Cache
from tokend.daemon.engine.memory.tree import RefKind, Tokens, common_prefix
from tokend.daemon.engine.requests import Context
from tokend.daemon.engine.scheduling.sequences import (
    DecodeSequence,
    LoadSequence,
    ScoreSequence,
    Sequence,
    checked_scores,
    not_finite,
)
from tokend.daemon.engine.sessions import Registry
from tokend.daemon.engine.stats import Counters
from tokend.daemon.storage.snapshots import open_snapshot, write_snapshot
from tokend.daemon.storage.state import Origin
from tokend.kernels.backend import Backend
from tokend.kernels.errors import BadRequest, ContextOverflow, StaleState
from tokend.kernels.sampling import Draw, Logits, Sampling
from tokend.kernels.weights import Floats

SCORED_AT_ONCE = 64  # continuations

Result = TypeVar("Result")
# Sequences to run, of which the last to end stays pinned until the next; or a call to make on a worker thread.
Wait = abc.Sequence[Sequence] | Callable[[], object]
Script = Generator[Wait, Any, Result]


class CutShort(Exception):
    """Thrown into a script that was cancelled or has passed its deadline."""


def _offload(call: Callable[[], Result]) -> Script[Result]:
    return cast(Result, (yield call))


class Actions:
    def __init__(
        self,
        origin: Origin,
        backend: Backend,
        cache: Cache,
        registry: Registry,
        decoders: Decoders,
        disk: DiskWriter | None,
        counters: Counters,
        context: int,
    ) -> None:
        self._origin, self._backend, self._tree, self._registry = origin, backend, cache.tree, registry
        self._cache, self._decoders, self._counters, self._context = cache, decoders, counters, context
        self._disk = disk

    def script(self, job: Job) -> Script[None]:
        request, session = job.request, job.session
        if request.expect is not None and request.expect != session.digest:
            raise StaleState(
                f"`expect` is {request.expect[:64]!r}, but the session has moved on to {session.digest!r}, at position "
                f"{len(session.tokens)}; set its context again with `prefill`"
            )
        match action := request.action:
            case requests.Prefill():
                yield from self._generate(job, action, None)
            case requests.Decode():
                yield from self._decode(job, action)
            case requests.Generate():
                yield from self._generate(job, action.prefill, action.decode)
            case requests.Snapshot():
                yield from self._snapshot(job, action)
            case requests.Restore():
                yield from self._restore(job, action.source)
            case requests.Rewind():
                self._rewind(job, action.position)
            case requests.ReadLogits():
                yield from self._read_logits(job, action)
            case requests.Score():
                yield from self._score(job, action.continuations)
            case requests.DropSession():
                self._registry.drop_session(request.session)
            case requests.DropSnapshot():
                self._registry.drop_snapshot(action.name)
            case requests.Inspect():
                pass
            case _:
                assert_never(action)

    def _generate(self, job: Job, prefill: requests.Prefill, decode: requests.Decode | None) -> Script[None]:
        session, outcome = job.session, job.outcome
        prompt = prefill.prompt(session.context)
        self._require_room(len(prompt.context.tokens), "the input")
        tokens = array("i", prompt.context.tokens)
        if decode and not tokens:
            raise BadRequest("the input is empty, so there is nothing to continue; give at least one token")
        self._registry.reserve(job.request.session, session)
        same, total = common_prefix(session.tokens, tokens), len(tokens) - prompt.num_kept_tokens

        def progress(remaining: int) -> None:
            if total > remaining:
                job.request.listener.progress(total - remaining, total)

        with self._sequence(job, tokens, min(same, session.num_computed_tokens), decode) as sequence:
            sequence.on_progress = progress if prefill.progress else None
            sequence.on_prompt_end = self._disk.offer if self._disk else None
            reached = len(tokens)
            try:
                yield from self._run(sequence, prompt.context.conversation, decode)
            except CutShort:
                reached = min(reached, sequence.max_position)
                raise
            finally:
                outcome.cached = (
                    max(sequence.num_cached_tokens or 0, same, prompt.num_kept_tokens) - prompt.num_kept_tokens
                )
                outcome.computed = max(0, reached - prompt.num_kept_tokens - outcome.cached)
                self._counters.count_prompt(outcome.cached, outcome.computed)

    def _decode(self, job: Job, decode: requests.Decode) -> Script[None]:
        self._require_tokens(job, "decode")
        with self._sequence(job, job.session.tokens, job.session.num_computed_tokens, decode) as sequence:
            yield from self._run(sequence, job.session.conversation, decode)

    @contextmanager
    def _sequence(self, job: Job, tokens: Tokens, held: int, decode: requests.Decode | None) -> Iterator[Sequence]:
        """One that decodes, if there is anything to decode."""
        if decode is None:
            yield Sequence(job, tokens, held)
            return
        with closing(self._decoders.open(decode.options, tokens, self._context)) as decoder:
            if decoder.finish is not None:
                job.outcome.decoded = decoder.result()
                yield Sequence(job, tokens, held)
                return
            kept = len(tokens) - decoder.healed
            longest = min(self._context, kept + decode.options.max_tokens)
            yield DecodeSequence(job, tokens[:kept], min(held, kept), decoder, longest)

    def _run(self, sequence: Sequence, conversation: bytes | None, decode: requests.Decode | None) -> Script[None]:
        """Runs a sequence and makes its tokens the session's. A decode that is cut short keeps what it has sent."""
        job = sequence.job
        try:
            yield from self._reach(sequence)
        except CutShort:
            if not isinstance(sequence, DecodeSequence) or job.decoding_since is None or job.cut is None:
                raise
            if not sequence.finished:
                job.outcome.cut_short = job.cut
                sequence.take(sequence.decoder.end(job.cut))
        if isinstance(sequence, DecodeSequence):
            job.outcome.decoded = sequence.decoder.result()
            self._counters.decoded_tokens += len(job.outcome.decoded.tokens)
        if decode and decode.record and job.outcome.decoded:
            conversation = decode.record(Context(sequence.tokens, conversation), job.outcome.decoded)
        job.session.set(sequence.tokens, conversation, sequence.num_seen_tokens)

    def _reach(self, sequence: Sequence) -> Script[None]:
        """Runs a sequence from the best that memory and the disk cache have."""
        if not sequence.tokens:
            return
        if self._disk and (hit := self._disk.files.find(sequence.tokens, self._tree.find(sequence.tokens).position)):
            loading = LoadSequence(sequence.job, sequence.tokens, hit.length, hit.window_start, partial=True)
            yield [loading]
            if target := loading.target():
                load = partial(self._disk.files.load, hit, *target, loading.block_table.position)
                if loaded := (yield from _offload(load)):
                    self._counters.disk_hits += 1
                    loading.filled(loaded.hidden)
        yield [sequence]

    def _rebuild(self, job: Job, op: str) -> Script[Floats]:
        """Makes sure of the session's state, and gives its last hidden row."""
        self._require_tokens(job, op)
        sequence = Sequence(job, job.session.tokens, job.session.num_computed_tokens)
        yield from self._reach(sequence)
        job.session.num_computed_tokens = len(sequence.tokens)
        assert sequence.block_table.checkpoint
        return sequence.block_table.checkpoint.hidden

    def _head(self, job: Job, op: str) -> Script[Logits]:
        hidden = yield from self._rebuild(job, op)
        return self._backend.head(hidden[np.newaxis])

    def _read_logits(self, job: Job, action: requests.ReadLogits) -> Script[None]:
        logits = yield from self._head(job, "logits")
        (pick,) = logits.sample([Draw(0, len(job.session.tokens), Sampling(), alternatives=action.top)])
        if pick.token is None:
            raise not_finite()
        job.outcome.top = pick.top
        job.outcome.logits = logits.read(0).copy() if action.full else None

    def _score(self, job: Job, continuations: abc.Sequence[abc.Sequence[int]]) -> Script[None]:
        context = job.session.tokens
        self._require_tokens(job, "score")
        self._require_room(len(context) + max(map(len, continuations), default=0), "the longest of `continuations`")
        logits = yield from self._head(job, "score")
        firsts = [tokens[0] for tokens in continuations if tokens]
        first_scores = iter(checked_scores(logits, [0] * len(firsts), firsts) if firsts else ())
        scores = [[next(first_scores)] if tokens else [] for tokens in continuations]
        longer = [index for index, tokens in enumerate(continuations) if len(tokens) > 1]
        for start in range(0, len(longer), SCORED_AT_ONCE):
            batch = {i: ScoreSequence(job, context, continuations[i]) for i in longer[start : start + SCORED_AT_ONCE]}
            yield list(batch.values())
            for index, sequence in batch.items():
                scores[index] += sequence.scores
        job.outcome.scores = scores

    def _snapshot(self, job: Job, action: requests.Snapshot) -> Script[None]:
        session = job.session
        yield from self._rebuild(job, "snapshot")
        if isinstance(action.target, str):
            job.outcome.snapshot_bytes = self._registry.pin(action.target, session, action.ttl_s).bytes
            return
        match = self._tree.find(session.tokens)
        lock = BlockLock(self._cache, match.blocks(), RefKind.RUNNING)
        try:
            state = locate(self._tree, match, match.checkpoint)
            write = partial(write_snapshot, self._origin, action.target, session.context, state)
            job.outcome.snapshot_bytes = yield from _offload(write)
        finally:
            lock.release()

    def _restore(self, job: Job, source: str | Path) -> Script[None]:
        self._registry.reserve(job.request.session, job.session)
        if isinstance(source, str):
            pinned = self._registry.snapshot(source)
            job.session.set(pinned.tokens, pinned.conversation)
            return
        with (yield from _offload(partial(open_snapshot, self._origin, source))) as snapshot:
            self._require_room(len(snapshot.context.tokens), f"the snapshot {source}")
            tokens = array("i", snapshot.context.tokens)
            if snapshot.hidden is None:
                yield from self._reach(Sequence(job, tokens, len(tokens)))
            else:
                loading = LoadSequence(job, tokens, len(tokens), snapshot.window_start, partial=False)
                yield [loading]
                if target := loading.target():
                    yield from _offload(partial(snapshot.fill, *target))
                    loading.filled(snapshot.hidden)
            job.session.set(tokens, snapshot.context.conversation)

    def _rewind(self, job: Job, position: int) -> None:
        session = job.session
        if not 0 <= position <= len(session.tokens):
            raise BadRequest(f"`position` is {position}, but the session holds {len(session.tokens)} tokens")
        session.set(session.tokens[:position], None, session.num_computed_tokens)

    def _require_room(self, needed: int, what: str) -> None:
        if needed > self._context:
            raise ContextOverflow(
                f"{what} takes the context to {needed} tokens, and a session holds {self._context}; shorten it, or "
                "raise --ctx and --cache-bytes",
                needed=needed,
                available=self._context,
            )

    def _require_tokens(self, job: Job, op: str) -> None:
        if not job.session.tokens:
            raise BadRequest(
                f"`{op}` needs a context, and the session {job.request.session!r} is empty; `prefill` it first "
                "(a `generate` that names no `session` leaves nothing behind)"
            )
