"""`tokenize` and `detokenize`, which need no model but keep their place among a session's commands."""

from functools import partial

from tokend.daemon.engine.request import Op, Request, Turn
from tokend.daemon.ops.prompts import accept_input, read_input
from tokend.daemon.ops.runtime import BaseRuntime, Runtime, off_thread, session_of
from tokend.daemon.protocol.commands import Detokenize, Tokenize


def tokenize(command: Tokenize, request: Request, runtime: Runtime) -> Op[None]:
    accept_input(command, request, runtime)
    yield Turn(session_of(command), light=True, reports_session=False)
    prompt = yield from read_input(command, request, runtime, limit=None)
    request.done.tokens = prompt.tokens.tolist()


def detokenize(command: Detokenize, request: Request, runtime: BaseRuntime) -> Op[None]:
    tokens = command.tokens
    if runtime.is_image_id(max(tokens, default=0)):  # like control tokens, they have no text
        tokens = [token for token in tokens if not runtime.is_image_id(token)]
    runtime.check_ids(tokens, "tokens")
    yield Turn(session_of(command), light=True, reports_session=False)
    request.done.text = yield from off_thread(partial(runtime.tokenizer.decode, tokens))
