"""What a dialect gives the exchange: commands to run, and a way to write what comes back."""

import os
import time
from collections.abc import Sequence

from tokend.daemon.http.bodies import Body
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Done, Progress, Token, ToolCallPiece, encode_line

COMMENT = b": waiting\n\n"


class Choice:
    """One command, and what is known of its reply so far."""

    done: Done

    def __init__(self, index: int, command: Generate) -> None:
        self.index = index
        self.command = command
        self.num_prompt_tokens = self.num_cached_tokens = self.num_tokens = self.num_reasoning_tokens = 0
        self.scored_tokens: list[Token] = []  # kept only if they have log-probabilities
        self.wants_no_more = False  # a dialect sets this to end the decode
        self._admitted = False
        self._call_ids: list[str] = []  # of those that have begun
        self._num_content_chars = self._num_reasoning_chars = 0
        self._num_silent_tokens = 0  # since the last one with a piece, such as markers and held whitespace

    def admit(self, progress: Progress) -> None:
        """If the command runs twice, the second run finds what the first computed, which does not count."""
        if not self._admitted:
            self.num_cached_tokens, self._admitted = progress.cached or 0, True

    def add(self, token: Token) -> list[ToolCallPiece]:
        """Returns its pieces of calls. Text after a call's start is taken off it, so that none comes inside a call."""
        self.num_tokens += 1
        self._num_silent_tokens += 1
        if token.reasoning:
            self.num_reasoning_tokens += self._num_silent_tokens
        if token.reasoning or token.content or token.tool_call:
            self._num_silent_tokens = 0
        if token.logprob is not None:
            self.scored_tokens.append(token)
        if self._call_ids:
            token.content = token.reasoning = None
        self._num_content_chars += len(token.content or "")
        self._num_reasoning_chars += len(token.reasoning or "")
        pieces = [token.tool_call, *(token.more_tool_calls or ())] if token.tool_call else []
        self._call_ids += [piece.id for piece in pieces if piece.id is not None]
        return pieces

    def unsent_calls(self) -> list[ToolCallPiece]:
        """Those that only the end of the reply confirmed, when no token event was left to carry them."""
        unsent = [call for call in self.calls if call["id"] not in self._call_ids]
        return [
            ToolCallPiece(index=index, id=call["id"], **call["function"])
            for index, call in enumerate(unsent, len(self._call_ids))
        ]

    def unsent_text(self) -> Token:
        """The rest of a chat reply's text, as one more event."""
        content = (self.done.content or "")[self._num_content_chars :]
        reasoning = (self.done.reasoning or "")[self._num_reasoning_chars :]
        return Token(id=None, token=-1, text="", content=content or None, reasoning=reasoning or None)

    @property
    def cut_short(self) -> bool:
        return self.done.finish not in ("eos", "stop")

    @property
    def calls(self) -> list[JsonObject]:
        """Only whole ones. One that was cut short is in the text, though its pieces have been streamed."""
        return self.done.tool_calls or []


class Answer:
    """One request's answer. The methods that return bytes give server-sent events, and are called in this order.

    They are called for an answer that is not streamed too, so `whole` can be built from the state that they keep.
    """

    def __init__(self, body: Body, model: str, commands: Sequence[Generate]) -> None:
        self.model = model
        self.warnings, self.names = body.warnings, body.names
        self.choices = [Choice(index, command) for index, command in enumerate(commands)]
        self.id = os.urandom(12).hex()
        self.created = int(time.time())

    def opening(self) -> bytes:
        """Once the first commands have been accepted, so that their prompts' lengths are known."""
        return b""

    def admitted(self, choice: Choice) -> bytes:
        """Once it is known how much of the prompt was cached."""
        return b""

    def piece(self, choice: Choice, token: Token) -> bytes:
        raise NotImplementedError

    def call_piece(self, choice: Choice, piece: ToolCallPiece) -> bytes:
        """A call's pieces come together, and the first has its `id`. Only a conversation has any."""
        raise NotImplementedError

    def ending(self, choice: Choice) -> bytes:
        """Once the choice has its `done`."""
        raise NotImplementedError

    def closing(self) -> bytes:
        """Once all of them have."""
        return b""

    def whole(self) -> object:
        raise NotImplementedError

    def heartbeat(self) -> bytes:
        """At any time, when there has been nothing to send for a while."""
        return COMMENT

    def failure(self, refusal: Refusal, error: JsonObject) -> bytes:
        """In place of the rest of a stream. `error` is the refusal in the dialect's shape."""
        return data_event(error)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def remarks(self) -> JsonObject:
        """Fields for the answer's last object."""
        return {"warnings": self.warnings} if self.warnings else {}


class WholeAnswer(Answer):
    """One that generates nothing, and is ready when it is made."""

    def __init__(self, body: Body, fields: JsonObject) -> None:
        super().__init__(body, "", [])
        self._fields = fields

    def whole(self) -> object:
        return self._fields | self.remarks()


def data_event(value: object) -> bytes:
    return b"data: %b\n" % encode_line(value)


def named_event(value: JsonObject) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n" % (value["type"].encode(), encode_line(value))
