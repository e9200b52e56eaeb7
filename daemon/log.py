"""The one log. Every module writes to `logging.getLogger(__name__)`, and a command sends that to stderr."""

import logging
from typing import Protocol


class TextSink(Protocol):
    def write(self, text: str, /) -> object: ...


def printable(text: str) -> str:
    """A user's text or a file's name, in a form that cannot move a terminal's cursor or forge another line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "tokend: " + printable(record.getMessage())


def log_to(stream: TextSink) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_OneLine())
    logger = logging.getLogger("tokend")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
