"""What a client may send. These declarations are the validator and the source of the JSON Schema."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokend.daemon.protocol import limits

_EXACT = 2**53  # the integers that every JSON library keeps
_SCALE = 1e6  # with the bound on a bias, keeps an adjusted logit finite in float32

Count = Annotated[int, Meta(ge=0, le=_EXACT)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-_SCALE, le=_SCALE)]
Bias = Annotated[float, Meta(ge=-1e30, le=1e30)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
Hint = Annotated[str, Meta(max_length=limits.HINT_CHARS)]
Id = int | Annotated[str, Meta(max_length=limits.NAME_CHARS)]
TokenIds = list[Annotated[int, Meta(ge=0)]]
JsonObject = dict[str, Any]
Priority = Literal["interactive", "normal", "background"]

_SOME = Meta(min_length=1, max_length=limits.LIST_ITEMS)
_ANY = Meta(max_length=limits.LIST_ITEMS)


class InfillFile(Struct, forbid_unknown_fields=True):
    """Another file that the model should see."""

    name: str
    text: str


class Infill(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The text before and after the cursor. What was `typed` since the end of `prefix` begins the answer."""

    prefix: str = ""
    suffix: str = ""
    files: Annotated[list[InfillFile], _ANY] = []
    typed: str = ""
    name: Name | None = None  # of the file that is being edited


class FunctionName(Struct, forbid_unknown_fields=True):
    name: Name


class NamedToolChoice(Struct, forbid_unknown_fields=True):
    """The one tool that the reply must call."""

    type: Literal["function"]
    function: FunctionName


class BaseCommand(Struct, tag_field="op", kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    id: Id | None = None
    session: Name | None = None
    expect: Name | None = None
    priority: Priority = "normal"
    supersede: bool = False
    deadline_ms: Annotated[float, Meta(ge=0, le=_EXACT)] | None = None


class InputCommand(BaseCommand, kw_only=True):
    """Exactly one of `text`, `tokens`, `messages` and `infill`."""

    text: str | None = None
    special: bool = False
    tokens: TokenIds | None = None
    messages: Annotated[list[JsonObject], _SOME] | None = None
    tools: Annotated[list[JsonObject], _ANY] | None = None
    template_args: JsonObject | None = None
    infill: Infill | None = None
    append: bool = False


class SamplingCommand(BaseCommand, kw_only=True):
    """At most one of `json_schema`, `regex`, `grammar` and `choices`."""

    max_tokens: Count = 256
    temperature: Annotated[float, Meta(ge=0, le=_SCALE)] = 0.0
    top_k: Count = 0
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    seed: Annotated[int, Meta(ge=0, extra_json_schema={"maximum": 2**64 - 1})] | None = None
    repeat_penalty: Annotated[float, Meta(ge=1 / _SCALE, le=_SCALE)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    penalty_window: Count = 64
    logit_bias: dict[Annotated[str, Meta(pattern="^[0-9]{1,10}$")], Bias] | None = None
    stop: Name | Annotated[list[Name], Meta(max_length=limits.STOPS)] | None = None
    max_lines: Annotated[int, Meta(ge=1, le=_EXACT)] | None = None
    min_indent: Count | None = None
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=limits.LOGPROBS)] | None = None
    heal: bool = False
    speculate: bool = True
    prediction: Hint | TokenIds | None = None
    json_schema: JsonObject | bool | None = None
    regex: Hint | None = None
    grammar: Hint | None = None
    choices: Annotated[list[str], _SOME] | None = None
    constraint_from: Count | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_budget: Count | None = None
    disk_cache: bool = True


class Prefill(InputCommand, tag="prefill", kw_only=True):
    """Set the session's context to an input, or append the input to it."""

    progress: bool = False
    disk_cache: bool = True


class Decode(SamplingCommand, tag="decode"):
    """Continue the session's context."""


class Generate(SamplingCommand, tag="generate", kw_only=True):
    """A prefill and a decode that succeed or fail together."""

    # A Struct cannot inherit fields from two bases, so Prefill's are repeated.
    text: str | None = None
    special: bool = False
    tokens: TokenIds | None = None
    messages: Annotated[list[JsonObject], _SOME] | None = None
    tools: Annotated[list[JsonObject], _ANY] | None = None
    template_args: JsonObject | None = None
    infill: Infill | None = None
    append: bool = False
    progress: bool = False
    announce: bool = False
    prompt_logprobs: Annotated[int, Meta(ge=0, le=limits.LOGPROBS)] | None = None


class Snapshot(BaseCommand, tag="snapshot", kw_only=True):
    """Save the session under a name in memory, or to a file."""

    name: Name | None = None
    path: Name | None = None
    ttl_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None


class Restore(BaseCommand, tag="restore", kw_only=True):
    """Replace the session with a snapshot."""

    name: Name | None = None
    path: Name | None = None


class Rewind(BaseCommand, tag="rewind", kw_only=True):
    """Keep the session's first `position` tokens."""

    position: Count


class Logits(BaseCommand, tag="logits", kw_only=True):
    """Read the distribution of the session's next token."""

    top: Count | None = None
    full: bool = False


class Score(BaseCommand, tag="score", kw_only=True):
    """Give the log-probability of each continuation, and leave the session as it is."""

    continuations: Annotated[list[str | TokenIds], _SOME]


class Embed(BaseCommand, tag="embed", kw_only=True):
    """Give a unit vector for each input. A string gets the model's special tokens, and ids are taken as they are."""

    inputs: Annotated[list[str | TokenIds], _ANY]
    truncate: bool = False


class Rerank(BaseCommand, tag="rerank", kw_only=True):
    """Score how well each document answers the query."""

    query: str
    documents: Annotated[list[str], _ANY]
    truncate: bool = False


class Tokenize(InputCommand, tag="tokenize"):
    """Give the tokens that a prefill of this input would set."""


class Detokenize(BaseCommand, tag="detokenize", kw_only=True):
    """Give the text of some tokens."""

    tokens: TokenIds


class Drop(BaseCommand, tag="drop", kw_only=True):
    """Forget a session, or the snapshot called `name`."""

    name: Name | None = None


class Cancel(BaseCommand, tag="cancel", kw_only=True):
    """End this client's command whose id is `target`."""

    target: Id


class Stats(BaseCommand, tag="stats"):
    """Report sessions, snapshots, memory, counters and timings."""


class Shutdown(BaseCommand, tag="shutdown"):
    """Admit nothing more, finish the rest, answer and exit."""


Command = (
    Prefill
    | Decode
    | Generate
    | Snapshot
    | Restore
    | Rewind
    | Logits
    | Score
    | Embed
    | Rerank
    | Tokenize
    | Detokenize
    | Drop
    | Cancel
    | Stats
    | Shutdown
)
WithInput = Prefill | Generate | Tokenize
