"""One reply, parsed as it is decoded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokend.models.text.conventions.base.reply import Delta, Opening, Reply
from tokend.models.text.conventions.base.scanner import Reading, Scanner
from tokend.models.text.conventions.base.schemas import parameters_by_name
from tokend.models.text.conventions.base.writer import Place, ReplyWriter
from tokend.models.text.messages import JsonObject

if TYPE_CHECKING:
    from tokend.models.text.conventions.base.convention import Convention

_PROMPT_TAIL = 32  # tokens, enough to hold the opening of the assistant's turn


class ReplyParser:
    """Its deltas join to its `reply`, however the text is cut into tokens. To resume a reply, feed it all again.

    A call that is cut short is no call: `finish` gives its text as content, and any pieces of it are void.
    """

    def __init__(
        self, convention: "Convention", prompt: Sequence[int], tools: Sequence[JsonObject] | None, tool_choice: str
    ) -> None:
        self._convention = convention
        self._prompt_tail = prompt[-_PROMPT_TAIL:]
        self._marks = convention.markers.marks
        self._scanner = Scanner(convention.markers)
        self._scanner.rest = convention.lead_in(prompt)
        offered = {} if tool_choice == "none" else parameters_by_name(tools or ())
        seed = repr([len(prompt), *map(int, self._prompt_tail)]).encode()
        self._writer = ReplyWriter(self._scanner, offered, tool_choice, seed)
        self._writer.role_space = convention.role_space(self._prompt_tail)
        self._reading: Reading[None] | None = convention.read_reply(self._writer)
        next(self._reading, None)
        self._writer.forget()

    def feed(self, token: int, text: str) -> Delta:
        """`text` is what the client is shown of the token: whole characters, and nothing past a stop string."""
        self._writer.num_tokens += 1
        if self._reading is None:
            self._writer.content.parts.append(text)
        elif scanned := text + self._marks.get(token, ""):
            self._scanner.rest += scanned
            next(self._reading, None)
        return self._writer.delta()

    def finish(self) -> Delta:
        """The reply has ended: settles all that was held back. Any text that is fed later is content, as it is."""
        if self._reading is not None:
            self._scanner.ended = True
            next(self._reading, None)
            self._reading, self._writer.place, self._writer.owed = None, "answer", ""
            if not self._writer.calls:
                self._writer.content.keep_space()
        return self._writer.delta()

    def reply(self) -> Reply:
        """All that is settled."""
        return self._writer.reply()

    @property
    def place(self) -> Place:
        return "call" if self.opening else self._writer.place

    @property
    def opening(self) -> Opening | None:
        """Set for as long as the grammar for calls must hold. Each time that it starts afresh, this is another."""
        return self._writer.opening

    @property
    def num_calls(self) -> int:
        """The calls that are whole, with those that only the end of the reply can confirm."""
        return len(self._writer.calls) + len(self._writer.doubtful)

    def to_thought(self) -> list[int]:
        """The tokens that open a thought, if the reply is at its start and the prompt leaves the model to think."""
        unthought = self.place == "start" and not self._writer.num_tokens
        return self._convention.encode(self._convention.to_thought(self._prompt_tail) if unthought else "")

    def to_close(self) -> list[int]:
        """The tokens that close an open thought, and leave the model free to answer or to call."""
        return self._convention.encode(self._convention.to_close(self._writer) if self.place == "thought" else "")

    def to_answer(self) -> list[int]:
        """The tokens that close an open thought and write the answer's header. None are needed in the answer."""
        return self._convention.encode(self._writer.owed)

    def to_call(self) -> list[int]:
        """The tokens that close an open thought and open a call, for a parser whose `tool_choice` is "required"."""
        return [] if self.opening else self._convention.encode(self._convention.to_call(self._writer))
