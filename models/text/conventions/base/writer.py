"""Where a convention's readers put what they find, and what turns it into pieces that are never taken back."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import msgspec

from tokend.models.text.conventions.base.reply import CallPiece, Delta, Opening, Reply
from tokend.models.text.conventions.base.scanner import NotACall, Scanner, Sink

Place = Literal["start", "thought", "answer", "call"]  # "start": a thought or the answer may come next
# The first character that the grammar takes. See `Grammar.lark`.
NATIVE, JSON_CALL, JSON_ARGUMENTS = "n", "c", "a"

_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class Text:
    """Holds back whitespace until more text follows it."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.space: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip():
            self.parts.append("".join(self.space) + body)
            self.space.clear()
        if len(body) < len(text):
            self.space.append(text[len(body) :])

    def keep_space(self) -> None:
        if self.space:
            self.parts.append("".join(self.space))
            self.space.clear()


class ReplyWriter:
    def __init__(self, scanner: Scanner, tools: Mapping[str, Any], tool_choice: str, seed: bytes) -> None:
        self.scanner = scanner
        self.tools = tools  # each one's schema, by its name
        self.tool_choice = tool_choice
        self.place: Place = "start"
        self.owed = ""  # what would have to be written for the answer to begin
        self.role_space = ""  # what a reply's first word begins with, and the template writes for an earlier reply
        self.opening: Opening | None = None
        self.num_tokens = 0
        self.content, self.reasoning = Text(), Text()
        self.calls: list[dict[str, Any]] = []
        self.doubtful: list[tuple[str, str]] = []  # names and arguments, which are calls if the reply ends with them
        self.doubting = False
        self._seed = seed
        self._name = ""
        self._arguments: list[str] = []
        self._streaming = False
        self._num_announced = 0
        self._pieces: list[CallPiece] = []
        self._sent = (0, 0)  # parts of the content and of the reasoning

    def say(self, text: str) -> None:
        if self.calls and not self.content.parts:
            self.content.space.clear()
            text = text.lstrip()
        self.content.add(text)
        if not self.tools:  # or it may be the whitespace before a call
            self.content.keep_space()

    def think(self, text: str) -> None:
        self.reasoning.add(text if self.reasoning.parts else text.lstrip())

    @property
    def at_line_start(self) -> bool:
        return not self.content.parts or bool(self.calls) or any("\n" in part for part in self.content.space)

    def hold(self, form: str = NATIVE) -> None:
        """From here on the grammar applies, unless it does already."""
        if self.tools and self.opening is None:
            self.opening = Opening(self.num_tokens, (form + self.scanner.rest).encode(errors="ignore"))

    def release(self) -> None:
        self.opening = None

    @contextmanager
    def attempt(self, otherwise: Sink, doubting: bool = False) -> Iterator[None]:
        """Reads calls. If that fails, what was taken since the last of them is text after all."""
        self.scanner.taken.clear()
        self.doubting = doubting
        try:
            yield
            for name, arguments in self.doubtful:
                self._add_call(name, arguments, self._announce(name, arguments))
        except NotACall:
            otherwise(self.scanner.markers.spelled("".join(self.scanner.taken)))
        self.opening, self.doubtful, self.doubting = None, [], False

    def begin_call(self, name: str) -> None:
        if not name or (self.doubting and name not in self.tools):
            raise NotACall
        self._name, self._arguments = name, []
        # A piece cannot be taken back, so a call streams only while the grammar keeps it from going wrong.
        self._streaming = self.opening is not None and not self.doubting and name in self.tools
        if self._streaming:
            self._announce(name, "")

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        if self._streaming and self._pieces:
            self._pieces[-1].arguments += text
        elif self._streaming and text:
            self._pieces.append(CallPiece(index=self._num_announced - 1, arguments=text))

    def end_call(self) -> None:
        arguments = "".join(self._arguments)
        if not isinstance(parse_json(arguments), dict):
            raise NotACall
        if self.doubting:
            self.doubtful.append((self._name, arguments))
        else:
            index = self._num_announced - 1 if self._streaming else self._announce(self._name, arguments)
            self._add_call(self._name, arguments, index)
            self.scanner.taken.clear()

    def forget(self) -> None:
        """Drops the text so far, which was the prompt's. What follows still continues it."""
        for text in (self.content, self.reasoning):
            text.parts[:] = [""] * len(text.parts)

    def delta(self) -> Delta:
        """What has been written since this was last called."""
        content, reasoning = self.content.parts, self.reasoning.parts
        delta = Delta("".join(content[self._sent[0] :]), "".join(reasoning[self._sent[1] :]), self._pieces)
        self._sent, self._pieces = (len(content), len(reasoning)), []
        return delta

    def reply(self) -> Reply:
        return Reply("".join(self.content.parts), "".join(self.reasoning.parts) or None, list(self.calls))

    def _announce(self, name: str, arguments: str) -> int:
        index = self._num_announced
        self._num_announced += 1
        self._pieces.append(CallPiece(index=index, id=self._id(index), name=name, arguments=arguments))
        return index

    def _add_call(self, name: str, arguments: str, index: int) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": self._id(index), "type": "function", "function": function})

    def _id(self, index: int) -> str:
        """The same reply always gets the same ids. Mistral's templates insist on nine letters and digits."""
        return f"c{zlib.crc32(self._seed + index.to_bytes(4)):08x}"


def parse_json(text: str) -> Any:
    """A fraction stays as it was written, for `compact_json`: as a float it might be rounded, or overflow."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise NotACall from None


def compact_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
