"""A reply taken apart, and the pieces in which it streams."""

from typing import Any

from msgspec import Struct


class CallPiece(Struct, omit_defaults=True, kw_only=True):
    index: int
    id: str | None = None  # in a call's first piece, as `name` is
    name: str | None = None
    arguments: str


class Delta(Struct):
    """What one token adds to a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[CallPiece] = []  # one piece at most for each call


class Reply(Struct, frozen=True):
    content: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]  # in the OpenAI shape, with the arguments as a JSON string

    def message(self) -> dict[str, Any]:
        """The assistant's message, for a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}


class Opening(Struct, frozen=True):
    """A call has opened. Its grammar must take `text`, and then every token of the reply from `position` on."""

    position: int  # how many tokens the parser had been fed
    text: bytes  # not the model's own: it begins by telling the grammar which form of call this is
