"""A decode in a conversation: the reply that it continues, and the pieces of that reply on its token events."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import asdict

from tokend.daemon.decoding.text import split_characters
from tokend.daemon.protocol.commands import JsonObject, SamplingCommand
from tokend.daemon.protocol.events import Done, Token, ToolCallPiece
from tokend.daemon.protocol.rules import forces_call
from tokend.models.cancellation import check_cancelled
from tokend.models.text.conventions import Convention, Delta, ReplyParser
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.guide import ReplyGuide


class ReplySetting(Struct, frozen=True):
    """What a decode needs to know of its conversation."""

    convention: Convention
    tools: Sequence[JsonObject]  # those that it may call
    start: int  # the position at which the reply begins
    overlap: int  # bytes of its first tokens that the prompt had already, where healing took that back
    resumable: bool  # its session is kept, so a later decode may go on with the reply

    def parser(self, context: Sequence[int], command: SamplingCommand) -> ReplyParser:
        choice = "required" if forces_call(command) else str(command.tool_choice)
        return self.convention.parser(context[: self.start], self.tools, choice)

    def pieces(self, context: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Each token of the reply so far, with the bytes that it added."""
        overlap = self.overlap
        for token in context[self.start :]:
            check_cancelled()
            piece = self.convention.tokenizer.piece(token)
            yield token, piece[overlap:]
            overlap = max(0, overlap - len(piece))

    def texts(self, context: Sequence[int]) -> Iterator[tuple[int, str]]:
        """Likewise, with the characters that it completed."""
        fragment = b""
        for token, piece in self.pieces(context):
            text, fragment = split_characters(fragment + piece)
            yield token, text

    def stream(
        self, command: SamplingCommand, context: Sequence[int], num_unsent: int, guide: "ReplyGuide | None"
    ) -> "ReplyStream":
        """Earlier decodes have sent the pieces of all but the context's last `num_unsent` tokens."""
        # A constraint may spell a call, which is parsed as one if there are tools to call.
        verbatim = not self.tools or command.tool_choice == "none"
        stream = ReplyStream(self.convention.tokenizer, self.parser(context, command), guide, verbatim, self.resumable)
        for position, (token, text) in enumerate(self.texts(context), self.start):
            stream.feed(token, text)
            if position < len(context) - num_unsent:
                stream.move_pieces_to(Token(id=None, token=token, text=text))
        return stream


class ReplyStream:
    """Parses what the client is sent. It therefore lags behind the context while a stop string may be under way."""

    def __init__(
        self, tokenizer: Tokenizer, parser: ReplyParser, guide: "ReplyGuide | None", verbatim: bool, resumable: bool
    ) -> None:
        self._tokenizer, self._parser, self._guide, self._resumable = tokenizer, parser, guide, resumable
        self._verbatim = verbatim  # a constrained answer is all content, whatever markers it spells
        self._num_tokens = 0
        self._fragment, self._orphaned = b"", False  # of a character, and whether a control token has cut it off
        self._content = self._reasoning = ""  # parsed, and not yet sent
        self._calls: deque[ToolCallPiece] = deque()  # likewise, as an event has room for one

    def annotate(self, events: Sequence[Token], finish: str | None) -> None:
        """Text that may yet prove to be a marker or a call is sent only once no decode can follow."""
        ended = finish in ("eos", "stop", "context") or (finish is not None and not self._resumable)
        for event in events:
            self.feed(event.token, event.text)
            if ended and event is events[-1]:
                self._keep(self._parser.finish())
            self.move_pieces_to(event)
        if ended and events and self._calls:  # calls in a thought or a code fence, which only the end confirms
            events[-1].more_tool_calls = list(self._calls)

    def report(self, done: Done) -> None:
        """The whole reply, as it is if nothing follows."""
        self._parser.finish()
        reply = self._parser.reply()
        done.content, done.reasoning, done.tool_calls = reply.content, reply.reasoning, reply.tool_calls or None
        done.unenforced_tools = None if self._guide is None else self._guide.unenforced_tools or None

    def feed(self, token: int, text: str) -> None:
        if self._verbatim and self._guide is not None and self._num_tokens == self._guide.answer_start:
            self._keep(self._parser.finish())
        self._num_tokens += 1
        self._keep(self._parser.feed(token, self._without_orphan(token, text)))

    def _without_orphan(self, token: int, text: str) -> str:
        """A budget may close a thought in mid-character. The U+FFFD for that is no part of what follows the marker."""
        if not (piece := self._tokenizer.piece(token)):
            self._fragment, self._orphaned = b"", self._orphaned or bool(self._fragment)
            return text
        text = text.removeprefix("\ufffd") if self._orphaned else text
        self._fragment, self._orphaned = split_characters(self._fragment + piece)[1], False
        return text

    def _keep(self, delta: Delta) -> None:
        self._content += delta.content
        self._reasoning += delta.reasoning
        for piece in delta.tool_calls:
            if self._calls and self._calls[-1].index == piece.index:
                self._calls[-1].arguments += piece.arguments
            else:
                self._calls.append(ToolCallPiece(**asdict(piece)))

    def move_pieces_to(self, event: Token) -> None:
        event.content, event.reasoning = self._content or None, self._reasoning or None
        self._content = self._reasoning = ""
        event.tool_call = self._calls.popleft() if self._calls else None
