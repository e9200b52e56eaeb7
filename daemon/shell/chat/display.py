"""What a chat shows: replies on stdout, and all else on stderr."""

import os
import sys

from tokend.daemon.protocol.events import Token
from tokend.daemon.shell import console


def note(text: str) -> None:
    """A line of the chat's own."""
    _aside(f"{text}\n")


def _aside(text: str) -> None:
    """Each piece ends its own style, so that none is left on however the program ends."""
    plain = console.harmless(text)
    styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\x1b[2m{plain}\x1b[0m" if styled else plain, end="", file=sys.stderr, flush=True)


class ReplyDisplay:
    """Streams one reply. Its reasoning is shown only on a terminal: dimmed, and between two labels."""

    def __init__(self) -> None:
        self.answer = ""
        self._thought: str | None = None  # the last piece of a thought that is open
        self._finished = False

    def add(self, token: Token) -> None:
        if token.reasoning and sys.stderr.isatty():
            if self._thought is None:
                note("\n" * bool(self.answer) + "[thinking]")
            self._thought = token.reasoning
            _aside(token.reasoning)
        if token.content:
            self._write(token.content)

    def finish(self, answer: str) -> None:
        """With whatever did not come in pieces."""
        self._write(answer[len(self.answer) :])
        self._finished = True

    def close(self) -> None:
        """Ends the line, even of an empty reply, so that a program that reads the replies can count on one."""
        self._end_thought()
        if (self.answer or self._finished) and not self.answer.endswith("\n"):
            console.write("\n")

    def _write(self, text: str) -> None:
        self._end_thought()
        self.answer += text
        console.write(text)

    def _end_thought(self) -> None:
        if self._thought is not None:
            note("\n" * (not self._thought.endswith("\n")) + "[done thinking]\n")
            self._thought = None
