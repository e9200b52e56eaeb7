"""The one log. Every module writes to `logging.getLogger(__name__)`, and a command sends that to stderr."""

import logging
from typing import Protocol


class TextSink(Protocol):
    def write(self, text: str, /) -> object: ...


class _OneLine(logging.Formatter):
    """A message may quote a user's text, which must not move a terminal's cursor or forge another line."""

    def format(self, record: logging.LogRecord) -> str:
        return "tokend: " + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in record.getMessage())


def log_to(stream: TextSink) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_OneLine())
    logger = logging.getLogger("tokend")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
