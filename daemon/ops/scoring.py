"""`logits` and `score`, which read a session and leave it as it is, and the scores of a prompt."""

import binascii
import math
from functools import partial

import numpy as np

from tokend.daemon.decoding.text import alternatives, split_characters
from tokend.daemon.engine.images import PromptImages
from tokend.daemon.engine.memory.tree import Tokens
from tokend.daemon.engine.request import Op, Request, Turn
from tokend.daemon.engine.scheduling.sequences import (
    PromptScoreSequence,
    ScoreSequence,
    checked_scores,
    likeliest_tokens,
    not_finite,
)
from tokend.daemon.ops.runtime import Runtime, off_thread, require_tokens, session_of
from tokend.daemon.protocol import commands, limits
from tokend.daemon.protocol.events import PromptToken, Scored
from tokend.kernels.errors import BadRequest, TooLarge
from tokend.kernels.sampling import Draw, Logits, Sampling
from tokend.models.cancellation import check_cancelled
from tokend.models.text.tokenizer import Tokenizer

DEFAULT_TOP = 10
# So many are scored between two yields, at which other requests get the engine's thread.
FIRST_TOKENS_AT_ONCE = 256
CONTINUATIONS_AT_ONCE = 64


def logits(command: commands.Logits, request: Request, runtime: Runtime) -> Op[None]:
    yield Turn(session_of(command))
    require_tokens(request, "logits")
    top = DEFAULT_TOP if command.top is None and not command.full else command.top
    rows = yield from _next_logits(request, runtime)
    (pick,) = rows.sample([Draw(0, len(request.session.tokens), Sampling(), alternatives=top or 0)])
    if pick.token is None:
        raise not_finite()
    full = binascii.b2a_base64(rows.read(0).astype("<f4").tobytes(), newline=False).decode() if command.full else None
    if top is not None:
        request.done.top = yield from off_thread(partial(alternatives, runtime.tokenizer, pick))
    request.done.logits = full


def score(command: commands.Score, request: Request, runtime: Runtime) -> Op[None]:
    for index, given in enumerate(command.continuations):
        _require_content(given, index)
        runtime.check_ids(() if isinstance(given, str) else given, f"continuations[{index}]")
    yield Turn(session_of(command))
    continuations = yield from off_thread(partial(_tokenize, command, runtime))
    context = request.session.tokens
    require_tokens(request, "score")
    runtime.require_room(len(context) + max(map(len, continuations)), "the longest of `continuations`")

    firsts = list(dict.fromkeys(tokens[0] for tokens in continuations))
    first_scores: dict[int, float] = {}
    for start in range(0, len(firsts), FIRST_TOKENS_AT_ONCE):
        tokens = firsts[start : start + FIRST_TOKENS_AT_ONCE]
        rows = yield from _next_logits(request, runtime)
        first_scores.update(zip(tokens, checked_scores(rows, [0] * len(tokens), tokens), strict=True))
        (likeliest,) = likeliest_tokens(rows, [0])
    scores = [
        Scored(first_scores[tokens[0]], tokens, [first_scores[tokens[0]]], tokens[0] == likeliest)
        for tokens in continuations
    ]

    longer = [scored for scored in scores if len(scored.tokens) > 1]
    for start in range(0, len(longer), CONTINUATIONS_AT_ONCE):
        batch = longer[start : start + CONTINUATIONS_AT_ONCE]
        sequences = [ScoreSequence(request, context, request.session.images, scored.tokens) for scored in batch]
        yield sequences
        for sequence in sequences:
            yield from runtime.pass_images(sequence)  # if the context was evicted meanwhile
        for scored, sequence in zip(batch, sequences, strict=True):
            scored.logprobs += sequence.scores
            scored.logprob = math.fsum(scored.logprobs)  # `sum` rounds differently from Python 3.12 on
            scored.greedy = scored.greedy and sequence.greedy
    request.done.scores = scores


def require_few_scores(prompt: Tokens, num_alternatives: int) -> None:
    if len(prompt) * (1 + num_alternatives) > limits.PROMPT_LOGPROBS:
        raise TooLarge(f"`prompt_logprobs` would give over {limits.PROMPT_LOGPROBS:,} scores; ask for fewer at once")


def score_prompt(
    prompt: Tokens, images: PromptImages, num_seen: int, num_alternatives: int, request: Request, runtime: Runtime
) -> Op[None]:
    """The cache holds no logits, so this runs the whole prompt. Tokens that the session has run count as replayed."""
    sequence = PromptScoreSequence(request, prompt, images, num_alternatives)
    sequence.num_seen_tokens = num_seen
    if len(prompt) > 1:
        yield from runtime.go_on(sequence)
    request.done.prompt_logprobs = yield from off_thread(partial(_describe, prompt, sequence, runtime.tokenizer))


def _describe(prompt: Tokens, sequence: PromptScoreSequence, tokenizer: Tokenizer) -> list[PromptToken]:
    described, fragment = [], b""
    for position, token in enumerate(prompt):
        check_cancelled()
        if token >= limits.FIRST_IMAGE_ID:
            described.append(PromptToken(token, ""))
            continue
        piece = tokenizer.piece(token) or tokenizer.vocabulary.spellings[token].encode()
        text, fragment = split_characters(fragment + piece)
        described.append(entry := PromptToken(token, text, None if text.encode() == piece else list(piece)))
        if position:
            entry.logprob = sequence.scores[position - 1]
            entry.top = alternatives(tokenizer, sequence.picks[position - 1])
    return described


def _next_logits(request: Request, runtime: Runtime) -> Op[Logits]:
    """They are valid only until the op's next yield."""
    hidden = yield from runtime.last_hidden_row(request)
    return runtime.engine.backend.head(hidden[np.newaxis])


def _tokenize(command: commands.Score, runtime: Runtime) -> list[list[int]]:
    continuations, total = [], 0
    encode = partial(runtime.tokenizer.encode, continuation=True, limit=runtime.engine.context)
    for index, given in enumerate(command.continuations):
        tokens = encode(given) if isinstance(given, str) else given
        _require_content(tokens, index)
        if (total := total + len(tokens)) > limits.LINE_VALUES:
            raise TooLarge(f"`continuations` come to more than {limits.LINE_VALUES:,} tokens; send fewer at once")
        continuations.append(tokens)
    return continuations


def _require_content(continuation: str | list[int], index: int) -> None:
    if not continuation:
        raise BadRequest(f"`continuations[{index}]` is empty, so it has no score; leave it out")
