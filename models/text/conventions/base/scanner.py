"""Text that arrives a token at a time, for readers that are written as if it were all there.

A reader is a generator: it yields to wait for more text, and calls another reader with `yield from`. No text is read
twice, so a token costs the same however long the reply is.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from tokend.models.text.tokenizer import Tokenizer

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_FIRST_MARK = 0xD800  # surrogates, which no decoded text holds


class NotACall(Exception):
    """What began like a call is not one."""


class Markers:
    """A marker may be plain text, a token with text, or a control token, depending on the file.

    A control token has no text, so it is scanned as a character of its own: its mark. Text that only spells it is text.
    """

    def __init__(self, tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
        ids = tokenizer.vocabulary.ids
        self.controls = {each: ids[each] for each in spellings if each in ids and not tokenizer.piece(ids[each])}
        self.marks = {token: chr(_FIRST_MARK + at) for at, token in enumerate(self.controls.values())}
        self._spellings = {ord(self.marks[token]): spelling for spelling, token in self.controls.items()}
        self._any_control = re.compile(f"({'|'.join(map(re.escape, self.controls)) or '(?!)'})")
        self.marked = lru_cache(256)(self._marked)

    def split(self, text: str) -> list[str | int]:
        return [self.controls.get(part, part) for part in self._any_control.split(text) if part]

    def spelled(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def _marked(self, texts: tuple[str, ...]) -> dict[str, str]:
        """Each text by how it is scanned, with the longest first."""
        scanned = {self._any_control.sub(lambda found: self.marks[self.controls[found[0]]], t): t for t in texts}
        return dict(sorted(scanned.items(), key=lambda item: -len(item[0])))


class Scanner:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.rest = ""  # has arrived, and is not yet taken
        self.ended = False
        self.taken: list[str] = []  # kept so that what turns out to be no call can be given as text

    def advance(self, count: int) -> str:
        text, self.rest = self.rest[:count], self.rest[count:]
        self.taken.append(text)
        return text

    def next_character(self) -> Reading[str]:
        """Which is not taken. Empty at the end."""
        while not self.rest and not self.ended:
            yield
        return self.rest[:1]

    def peek(self, *options: str) -> Reading[str | None]:
        """The longest of the options that comes next."""
        for scanned, option in self.markers.marked(options).items():
            while not self.ended and len(self.rest) < len(scanned) and scanned.startswith(self.rest):
                yield
            if self.rest.startswith(scanned):
                return option
        return None

    def take(self, *options: str) -> Reading[str | None]:
        if option := (yield from self.peek(*options)):
            [scanned] = self.markers.marked((option,))
            self.advance(len(scanned))
        return option

    def accept(self, *options: str) -> Reading[str | None]:
        """As `take`, after any whitespace."""
        yield from self.space()
        return (yield from self.take(*options))

    def expect(self, *options: str) -> Reading[str]:
        if option := (yield from self.accept(*options)):
            return option
        raise NotACall

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """A run of characters, given as a pattern of the form `[...]*`."""
        parts = []
        while True:
            found = characters.match(self.rest)
            parts.append(self.advance(found.end() if found else 0))
            if self.rest or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, options: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Gives the sink the text before the first of the options, which is returned but not taken. None at the end."""
        options = tuple(options)
        begins = _beginnings(tuple(self.markers.marked(options)))
        while True:
            found = begins.search(self.rest)
            if text := self.advance(found.start() if found else len(self.rest)):
                sink(self.markers.spelled(text))
            if found:
                if option := (yield from self.peek(*options)):
                    return option
                sink(self.markers.spelled(self.advance(1)))
            elif self.ended:
                return None
            else:
                yield

    def enclosed(self, closing: str, sink: Sink) -> Reading[None]:
        """Gives the sink the text before a closing marker, and takes that too."""
        yield from self.until([closing], sink)
        yield from self.expect(closing)


@lru_cache(256)
def _beginnings(texts: tuple[str, ...]) -> re.Pattern[str]:
    """Matches any of the texts, or as much of one as has arrived."""
    begun = {re.escape(text[:end]) + r"\Z" for text in texts for end in range(1, len(text))}
    return re.compile("|".join([*map(re.escape, texts), *sorted(begun)]) or "(?!)")
