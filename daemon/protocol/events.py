"""What the daemon sends. Fields left at their defaults stay off the wire.

`line` is the number of the command's input line, given where its `id` cannot identify it.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tokend.daemon.protocol.stats import Counters, MemoryStats, SessionStats, SnapshotStats, TickStats

PROTOCOL = 1

Finish = Literal["eos", "stop", "length", "context", "deadline", "cancelled"]


class ModelInfo(Struct, omit_defaults=True):
    name: str
    family: str
    vocab: int
    context: int
    sampling: dict[str, int | float] = {}  # what the model's file advises, under the names of a decode's fields
    width: int | None = None  # of the vectors that `embed` gives
    prompts: dict[str, str] = {}  # what an embedder's makers put before each kind of text, such as a "query"


class Alternative(Struct, omit_defaults=True):
    token: int
    text: str
    logprob: float
    bytes: list[int] | None = None  # if they are not whole characters


class PromptToken(Struct, omit_defaults=True):
    """A token of the input. The first has no log-probability, as nothing comes before it."""

    token: int
    text: str  # the characters that it completes, or a control token's spelling
    bytes: list[int] | None = None  # if they are not those of `text`
    logprob: float | None = None
    top: list[Alternative] | None = None


class Scored(Struct):
    """One continuation: its total log-probability, its tokens, and the log-probability of each."""

    logprob: float
    tokens: list[int]
    logprobs: list[float]
    greedy: bool | None = None  # whether each token was the likeliest. Only an older daemon leaves it out


class ToolCallPiece(Struct, kw_only=True, omit_defaults=True):
    """A part of the reply's call number `index`. Its first has `id` and `name`, and the `arguments` join to JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str


class Timings(Struct):
    """Milliseconds."""

    queue: float
    prefill: float
    decode: float


class BaseEvent(Struct, tag_field="event", kw_only=True, omit_defaults=True):
    pass


class Ready(BaseEvent, tag="ready", kw_only=True):
    """The first event that each client gets."""

    protocol: int
    version: str
    features: list[str]
    device: str
    model: ModelInfo
    pid: int


class CommandEvent(BaseEvent, kw_only=True):
    id: int | str | None
    line: int | None = None


class Progress(CommandEvent, tag="progress", kw_only=True):
    """How many of a prefill's tokens are in place."""

    done: int
    total: int
    # For `announce`.
    omitted: list[str] | None = None
    cached: int | None = None
    # While an image is being encoded: how many tiles of the prompt's images are ready, and how many they have.
    tiles_done: int | None = None
    tiles: int | None = None


class Token(CommandEvent, tag="token", kw_only=True):
    """A decoded token, with whatever text it settles."""

    token: int
    text: str
    logprob: float | None = None
    top: list[Alternative] | None = None
    bytes: list[int] | None = None  # its own, beside `logprob`
    # In a conversation, what it adds to each part of the reply.
    content: str | None = None
    reasoning: str | None = None
    tool_call: ToolCallPiece | None = None
    more_tool_calls: list[ToolCallPiece] | None = None  # where a reply's last token settles several


class Done(CommandEvent, tag="done", kw_only=True):
    """A command's last event, unless it failed. Which fields it has depends on the command."""

    text: str | None = None
    tokens: list[int] | None = None
    finish: Finish | None = None
    # A chat reply, taken apart. Tool calls are in the OpenAI shape.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    seed: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    healed: int | None = None
    cached: int | None = None
    computed: int | None = None
    infill: Literal["prefix_only"] | None = None
    bytes: int | None = None
    top: list[Alternative] | None = None
    logits: str | None = None  # base64 of little-endian float32
    scores: list[Scored] | None = None
    found: bool | None = None
    sessions: dict[str, SessionStats] | None = None
    snapshots: dict[str, SnapshotStats] | None = None
    memory: MemoryStats | None = None
    running: int | None = None
    queued: int | None = None
    counters: Counters | None = None
    ticks: TickStats | None = None
    position: int | None = None
    state: str | None = None
    replayed: int | None = None
    ms: Timings | None = None
    omitted: list[str] | None = None  # what of a conversation its template shows in no form
    unenforced_tools: list[str] | None = None  # those whose calls were held to a syntax, and not to their schemas
    stop: str | None = None  # the stop string that ended the decode
    prompt_logprobs: list[PromptToken] | None = None
    # Of `embed` and `rerank`, with an entry for each input or document.
    embeddings: list[list[float]] | None = None
    relevance: list[float] | None = None
    token_counts: list[int] | None = None
    truncated: list[int] | None = None  # the indices of those that were cut to fit


class Error(CommandEvent, tag="error", kw_only=True):
    """The last event of a command that failed and changed nothing, or of a daemon that could not start."""

    code: str
    message: str
    needed: int | None = None
    available: int | None = None


Event = Ready | Progress | Token | Done | Error

_encode = msgspec.json.Encoder().encode


def encode_line(event: object) -> bytes:
    """One line of JSON, which readers that also split at U+0085, U+2028 and U+2029 still see as one."""
    line = _encode(event)
    if not line.isascii():
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line + b"\n"
