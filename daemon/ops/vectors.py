"""An encoder's ops: `embed` or `rerank`, and `tokenize`. They change no session, but keep their order within one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from tokend.daemon.engine.request import Encode, Op, Request, Turn
from tokend.daemon.ops import OpTable
from tokend.daemon.ops.runtime import BaseRuntime, off_thread, session_of
from tokend.daemon.ops.text import detokenize
from tokend.daemon.protocol import commands, limits
from tokend.kernels.encoder import Encoder
from tokend.kernels.errors import TokendError, TooLarge, Unsupported
from tokend.kernels.weights import Floats
from tokend.models.cancellation import check_cancelled
from tokend.models.encoders import pooling
from tokend.models.encoders.inputs import InputBuilder, Prepared
from tokend.models.encoders.load import TextEncoder
from tokend.models.text.tokenizer import Tokenizer


class EncoderRuntime(BaseRuntime):
    def __init__(self, model: TextEncoder, tokenizer: Tokenizer, encoder: Encoder) -> None:
        super().__init__(tokenizer)
        self.model, self.encoder = model, encoder
        self.inputs = InputBuilder(model, tokenizer)


def encoder_ops(model: TextEncoder) -> OpTable:
    own: OpTable = {commands.Rerank: rerank} if model.readout.reranks else {commands.Embed: embed}
    return {**own, commands.Tokenize: tokenize, commands.Detokenize: detokenize}


def embed(command: commands.Embed, request: Request, runtime: EncoderRuntime) -> Op[None]:
    width = runtime.model.readout.width
    if len(command.inputs) > (most := limits.VECTOR_NUMBERS // width):
        raise TooLarge(f"`inputs` has {len(command.inputs):,} items, and one `embed` gives {most:,} vectors of {width}")
    for index, given in enumerate(command.inputs):
        if not isinstance(given, str):
            runtime.check_ids(given, f"inputs[{index}]")

    def prepare() -> Iterator[Prepared]:
        for index, given in enumerate(command.inputs):
            if isinstance(given, str):
                yield runtime.inputs.from_text(given, command.truncate, f"`inputs[{index}]`")
            else:
                yield runtime.inputs.from_ids(given, command.truncate, f"`inputs[{index}]`")

    request.done.embeddings = yield from _encode(command, request, runtime, prepare(), _unit_vectors)


def rerank(command: commands.Rerank, request: Request, runtime: EncoderRuntime) -> Op[None]:
    def prepare() -> Iterator[Prepared]:
        query = runtime.inputs.read_query(command.query, command.truncate)
        for index, text in enumerate(command.documents):
            yield runtime.inputs.from_pair(query, text, command.truncate, f"`documents[{index}]`, with the query,")

    request.done.relevance = yield from _encode(command, request, runtime, prepare(), _scores)


def tokenize(command: commands.Tokenize, request: Request, runtime: EncoderRuntime) -> Op[None]:
    """The tokens that `embed` would read."""
    if command.append or (command.text is None and command.tokens is None):
        raise Unsupported("an encoder has no chat, infill or session to append to; give `text` or `tokens` alone")
    runtime.check_ids(command.tokens or (), "tokens")
    yield Turn(session_of(command), light=True, reports_session=False)
    if command.text is None:
        request.done.tokens = command.tokens
    else:
        request.done.tokens = yield from off_thread(partial(runtime.inputs.tokenize, command.text, command.special))


def _encode(
    command: commands.BaseCommand,
    request: Request,
    runtime: EncoderRuntime,
    pending: Iterator[Prepared],
    describe: Callable[[Floats], list[Any]],
) -> Op[list[Any]]:
    """All inputs are checked before any runs, so a refusal comes at once."""
    yield Turn(command.session, reports_session=False)
    prepared = yield from off_thread(partial(_within_limit, pending))
    rows = yield Encode(runtime.encoder, [each.input for each in prepared])
    answers = (yield from off_thread(lambda: describe(np.concatenate(rows)))) if rows else []
    request.done.token_counts = [len(each.input) for each in prepared]
    request.done.truncated = [index for index, each in enumerate(prepared) if each.truncated] or None
    return answers


def _within_limit(pending: Iterator[Prepared]) -> list[Prepared]:
    prepared: list[Prepared] = []
    total = 0
    for each in pending:
        check_cancelled()
        if (total := total + len(each.input)) > limits.ENCODED_TOKENS:
            raise TooLarge(f"the inputs pass {limits.ENCODED_TOKENS:,} tokens at index {len(prepared)}; send fewer")
        prepared.append(each)
    return prepared


def _unit_vectors(rows: Floats) -> list[list[float]]:
    """Written as JSON here, since the engine's thread sends `done`, and must not spend so long on it."""
    written = []
    for vector in _finite(pooling.unit_vectors(rows)):
        check_cancelled()
        written.append(msgspec.Raw(msgspec.json.encode(vector.tolist())))
    return cast(list[list[float]], written)


def _scores(rows: Floats) -> list[float]:
    return cast(list[float], _finite(pooling.relevance(rows)).tolist())


def _finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise TokendError("the model gave numbers that are not finite, or a vector of zeros; its file may be damaged")
    return values
