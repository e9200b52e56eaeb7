"""What a dialect gives the exchange: commands to run, and a way to write what comes back."""

import os
import time
from collections.abc import Sequence

from tokend.daemon.http.bodies import Body
from tokend.daemon.http.errors import Refusal
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Done, Token, encode_line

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
        self._num_content_chars = self._num_reasoning_chars = 0
        self._num_silent_tokens = 0  # since the last one with a piece, such as markers and held whitespace

    def add(self, token: Token) -> None:
        self.num_tokens += 1
        self._num_silent_tokens += 1
        if token.reasoning:
            self._num_reasoning_chars += len(token.reasoning)
            self.num_reasoning_tokens += self._num_silent_tokens
        if token.content:
            self._num_content_chars += len(token.content)
        if token.reasoning or token.content or token.tool_call:
            self._num_silent_tokens = 0
        if token.logprob is not None:
            self.scored_tokens.append(token)

    def unsent(self) -> Token:
        """The end of a chat reply that no token event carried, as one more event."""
        content = (self.done.content or "")[self._num_content_chars :]
        reasoning = (self.done.reasoning or "")[self._num_reasoning_chars :]
        return Token(id=None, token=-1, text="", content=content or None, reasoning=reasoning or None)

    @property
    def cut_short(self) -> bool:
        return self.done.finish not in ("eos", "stop")

    @property
    def calls(self) -> list[JsonObject]:
        """Only whole ones. Their pieces are never streamed: no dialect can take back a call that is cut short."""
        return self.done.tool_calls or []


class Answer:
    """One request's answer. The methods that return bytes give server-sent events, and are called in this order.

    They are called for an answer that is not streamed too, so `whole` can be built from the state that they keep.
    """

    def __init__(self, body: Body, model: str, commands: Sequence[Generate]) -> None:
        self.model = model
        self.warnings = body.warnings
        self.choices = [Choice(index, command) for index, command in enumerate(commands)]
        self.id = os.urandom(12).hex()
        self.created = int(time.time())

    def opening(self) -> bytes:
        """Once every command has been accepted, so that its prompt's length is known."""
        return b""

    def admitted(self, choice: Choice) -> bytes:
        """Once it is known how much of the prompt was cached."""
        return b""

    def piece(self, choice: Choice, token: Token) -> bytes:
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
        """At any time after `opening`, when there has been nothing to send for a while."""
        return COMMENT

    def failure(self, refusal: Refusal, error: JsonObject) -> bytes:
        """In place of the rest of a stream. `error` is the refusal in the dialect's shape."""
        return data_event(error)

    def remarks(self) -> JsonObject:
        """Fields for the answer's last object."""
        return {"warnings": self.warnings} if self.warnings else {}


def data_event(value: object) -> bytes:
    return b"data: %b\n" % encode_line(value)


def named_event(value: JsonObject) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n" % (value["type"].encode(), encode_line(value))
