"""What a `Constraint` and its worker send each other, as MessagePack."""

from typing import Any

from msgspec import Struct

CALLS_FIELD = "tools"


class Calls(Struct):
    """The source of the grammar for a reply's calls, where Begin's `field` is CALLS_FIELD."""

    template: str  # which shows the model's convention
    tools: dict[str, Any]  # each one's `parameters`, by its name
    parallel: bool


class Begin(Struct, tag=True):
    """Start a decode, after `tokens`. A worker compiles one grammar in its life, and is only ever sent that one."""

    field: str  # of the command
    source: bytes  # that field's value, as JSON
    tokens: list[int]


class Consume(Struct, tag=True):
    """Take `tokens` for good, and give the mask after them and `draft`."""

    tokens: list[int]
    draft: list[int]


class Validate(Struct, tag=True):
    """Say whether each run of tokens may come next."""

    runs: list[list[int]]


class Answer(Struct, omit_defaults=True):
    error: str = ""
    mask: bytes = b""  # of the tokens with text that may follow; empty if there are none
    may_end: bool = False
    num_consumed: int = 0  # of Begin's tokens. Unless that is all of them, there is no mask
    valid: list[bool] = []
    unenforced: list[str] = []  # to Begin: the tools whose schemas are not in the grammar
