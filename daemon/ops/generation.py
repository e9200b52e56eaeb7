"""`prefill`, `decode` and `generate`."""

import os
from array import array
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from tokend.daemon.decoding.decoder import Decoder
from tokend.daemon.engine.request import Op, Request, Turn
from tokend.daemon.engine.scheduling.sequences import DecodeSequence, Sequence
from tokend.daemon.ops.prompts import Prompt, accept_input, read_input
from tokend.daemon.ops.runtime import Runtime, off_thread, require_tokens, session_of
from tokend.daemon.ops.scoring import require_few_scores, score_prompt
from tokend.daemon.protocol.commands import Decode, Generate, Prefill, SamplingCommand
from tokend.daemon.protocol.events import Progress
from tokend.kernels.errors import BadRequest
from tokend.models.cancellation import Cancelled
from tokend.models.text.tokens import common_prefix


def prefill(command: Prefill, request: Request, runtime: Runtime) -> Op[None]:
    accept_input(command, request, runtime)
    request.done.cached = request.done.computed = 0
    yield Turn(session_of(command))
    prompt = yield from _read_prompt(command, request, runtime)
    sequence = _sequence(request, prompt, None)
    yield from _run_prompt(command, prompt, sequence, runtime)
    _keep(sequence, prompt, prompt.conversation)


def decode(command: Decode, request: Request, runtime: Runtime) -> Op[None]:
    _accept_sampling(command, request, runtime)
    yield Turn(session_of(command))
    require_tokens(request, "decode")
    session = request.session
    disk_cache = command.disk_cache and session.disk_cache
    prompt = Prompt(session.tokens, session.images, session.conversation, disk_cache=disk_cache)
    with closing((yield from _open_decoder(command, request, prompt, runtime))) as decoder:
        prompt = _with_lead(prompt, decoder, runtime)
        sequence = _sequence(request, prompt, decoder)
        yield from _run(sequence, runtime)
    yield from _keep_reply(sequence, decoder, prompt, runtime)


def generate(command: Generate, request: Request, runtime: Runtime) -> Op[None]:
    accept_input(command, request, runtime)
    _accept_sampling(command, request, runtime)
    request.done.cached = request.done.computed = 0
    yield Turn(session_of(command) if command.session or command.append else None)
    prompt = yield from _read_prompt(command, request, runtime)
    with closing((yield from _open_decoder(command, request, prompt, runtime))) as decoder:
        prompt = _with_lead(prompt, decoder, runtime)
        sequence = _sequence(request, prompt, decoder)
        if command.prompt_logprobs is not None:
            require_few_scores(prompt.tokens, command.prompt_logprobs)
        if command.announce:
            _announce(prompt, sequence)
        if command.prompt_logprobs is not None:
            num_seen = sequence.num_seen_tokens
            yield from score_prompt(prompt.tokens, prompt.images, num_seen, command.prompt_logprobs, request, runtime)
            sequence.num_cached_tokens = 0  # what it will find in the cache has just been computed
        yield from _run_prompt(command, prompt, sequence, runtime)
    yield from _keep_reply(sequence, decoder, prompt, runtime)


def _accept_sampling(command: SamplingCommand, request: Request, runtime: Runtime) -> None:
    """Also fills in the `done` of a decode that is stopped before its first token."""
    runtime.check_ids(map(int, command.logit_bias or ()), "logit_bias")
    runtime.check_ids(command.prediction if isinstance(command.prediction, list) else (), "prediction")
    done = request.done
    done.seed = int.from_bytes(os.urandom(7)) % 2**53 if command.seed is None else command.seed
    done.text, done.tokens, done.drafted, done.accepted = "", [], 0, 0
    done.healed = 0 if command.heal else None


def _read_prompt(command: Prefill | Generate, request: Request, runtime: Runtime) -> Op[Prompt]:
    prompt = yield from read_input(command, request, runtime, runtime.engine.context)
    runtime.require_room(len(prompt.tokens), "the input")
    if isinstance(command, Generate) and not prompt.tokens:
        raise BadRequest("the input is empty, so there is nothing to continue; give at least one token")
    runtime.engine.registry.reserve(request.turn.session, request.session)
    return replace(prompt, disk_cache=command.disk_cache and (request.session.disk_cache or not command.append))


def _open_decoder(command: SamplingCommand, request: Request, prompt: Prompt, runtime: Runtime) -> Op[Decoder]:
    seeded = replace(command, seed=request.done.seed, disk_cache=prompt.disk_cache)
    resumable = request.turn.session is not None

    def open_decoder() -> Decoder:
        setting = runtime.conversations.setting(command, prompt.conversation, resumable)
        return runtime.decoders.open(seeded, prompt.images.plain(prompt.tokens), runtime.engine.context, setting)

    return off_thread(open_decoder)


def _with_lead(prompt: Prompt, decoder: Decoder, runtime: Runtime) -> Prompt:
    """Adds what the daemon writes before a reply, such as the end of a thought that the template opened."""
    if not decoder.lead:
        return prompt
    runtime.require_room(len(prompt.tokens) + len(decoder.lead), "opening the answer")
    return replace(prompt, tokens=prompt.tokens + array("i", decoder.lead))


def _sequence(request: Request, prompt: Prompt, decoder: Decoder | None) -> Sequence:
    """One that decodes, if there is anything to decode."""
    tokens, images = prompt.tokens, prompt.images
    num_seen_tokens = min(common_prefix(request.session.tokens, tokens), request.session.num_computed_tokens)
    if decoder is None or decoder.finish is not None:
        return Sequence(request, tokens, images, num_seen_tokens)
    length = len(tokens) - decoder.healed
    return DecodeSequence(request, tokens[:length], images, min(num_seen_tokens, length), decoder)


def _announce(prompt: Prompt, sequence: Sequence) -> None:
    """Says now how long the input is, and when the sequence is admitted how much of it was cached."""
    request, total = sequence.request, len(prompt.tokens) - prompt.num_kept_tokens

    def admitted(sequence: Sequence) -> None:  # to close over it would make a cycle, which a cancel would leave behind
        cached = _num_reused_tokens(prompt, sequence) - prompt.num_kept_tokens
        request.sink.send(Progress(id=None, done=cached, total=total, cached=cached))

    request.sink.send(Progress(id=None, done=0, total=total, omitted=request.done.omitted))
    sequence.on_admission = admitted


def _num_reused_tokens(prompt: Prompt, sequence: Sequence) -> int:
    shared = common_prefix(sequence.request.session.tokens, prompt.tokens)
    return max(sequence.num_cached_tokens or 0, shared, prompt.num_kept_tokens)


def _run_prompt(command: Prefill | Generate, prompt: Prompt, sequence: Sequence, runtime: Runtime) -> Op[None]:
    """Runs a sequence that begins with a new prompt, and counts how much of that was cached."""
    request, kept, end = sequence.request, prompt.num_kept_tokens, len(prompt.tokens)
    sequence.progress_total = end - kept if command.progress else None
    sequence.disk = runtime.engine.disk if prompt.disk_cache else None
    sequence.forks.update(prompt.forks)
    try:
        yield from _run(sequence, runtime)
    except Cancelled:
        end = min(end, sequence.max_position)
        raise
    finally:
        start = _num_reused_tokens(prompt, sequence)
        request.done.cached, request.done.computed = counts = start - kept, max(0, end - start)
        runtime.engine.meter.prefilled(*counts)


def _run(sequence: Sequence, runtime: Runtime) -> Op[None]:
    """A decode that is stopped after its first token ends there as if by itself, and so keeps what it has sent."""
    if not isinstance(sequence, DecodeSequence):
        yield from runtime.run(sequence)
        return
    request, decoder = sequence.request, sequence.decoder
    try:
        yield from runtime.run(sequence)
        while decoder.blocked:
            sequence.take((yield from off_thread(decoder.unblock)))
            if decoder.finish is None:
                yield from runtime.go_on(sequence)
    except Cancelled:
        if request.decoding_since is None or request.stop_reason is None:
            raise
        if decoder.finish is None:
            sequence.take(decoder.end(request.stop_reason))


def _keep_reply(sequence: Sequence, decoder: Decoder, prompt: Prompt, runtime: Runtime) -> Op[None]:
    request, conversation = sequence.request, prompt.conversation
    decoder.report(request.done)
    runtime.engine.meter.counters.decoded_tokens += len(request.done.tokens or ())
    if conversation is not None and request.turn.session is not None:
        record = partial(runtime.conversations.record_reply, conversation, prompt.tokens, decoder.lead, request.done)
        conversation = yield from off_thread(record, cancellable=False)  # the client has the tokens already
    _keep(sequence, prompt, conversation)


def _keep(sequence: Sequence, prompt: Prompt, conversation: bytes | None) -> None:
    session = sequence.request.session
    session.set(sequence.tokens, sequence.images, conversation, sequence.num_seen_tokens, disk_cache=prompt.disk_cache)
