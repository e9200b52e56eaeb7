"""`tokend ask --lines`: one answer for each line of input, computed in batches and printed in order."""

import os
import queue
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence

from tokend.daemon.client import Reply
from tokend.daemon.protocol.commands import Detokenize
from tokend.daemon.shell import console
from tokend.daemon.shell.advice import about_images, reworded
from tokend.daemon.shell.answers import answer_in, is_broken, shortfall
from tokend.daemon.shell.inputs import Document, read_lines
from tokend.daemon.shell.questions import Question, content_of
from tokend.daemon.shell.reconnecting import ReconnectingClient
from tokend.kernels.errors import ContextOverflow, OutOfMemory, TokendError, TooLarge

_AHEAD = 256  # lines sent but not yet printed: enough to keep the daemon's batch full behind one slow answer
_FAULTS_OF_ONE_LINE = (ContextOverflow, TooLarge, OutOfMemory)


def answer_lines(
    client: ReconnectingClient, question: Question, files: Sequence[Document], flags: Collection[str]
) -> int:
    """A line that is blank, or has no usable answer, gets an empty line, so that the output stays in step."""

    def about_files(error: TokendError) -> TokendError:
        return about_images(error, question.messages(content_of([*files, Document("a line")], "")), ready)

    status = 0
    ready = client.ready  # so that the model loads, with its bar, before the count is shown
    if any(file.image for file in files):
        client.expect_images()
    progress = _Counter()
    try:
        for number, reply in enumerate(_send_lines(client, question, files), 1):
            answer, problem = "", None
            if reply is not None:
                try:
                    done = reply.result()
                    answer, problem = answer_in(done, question.raw), shortfall(done, question.is_constrained)
                    if is_broken(done, question.is_constrained):
                        answer, status = "", 1
                except _FAULTS_OF_ONE_LINE as error:
                    problem, status = reworded(about_files(error), flags).message, 1
                except TokendError as error:
                    raise about_files(error) from None
            progress.erase()
            console.write(" ".join(filter(None, map(str.strip, answer.splitlines()))) + "\n")
            if problem:
                console.remark(f"line {number}: {problem}")
            progress.show(number)
    finally:
        progress.erase()
    return status


def _send_lines(client: ReconnectingClient, question: Question, files: Sequence[Document]) -> Iterator[Reply | None]:
    """Each line's reply; None if it is blank. A thread reads ahead, so slow input holds no finished answer back."""
    sent: queue.Queue[Reply | Exception | None] = queue.Queue(_AHEAD)

    def send_all() -> None:
        try:
            for number, line in enumerate(read_lines()):
                if not number:  # a call that does nothing, but replaces a daemon that has left or is leaving
                    client.call(Detokenize(session=f"ask-{os.getpid()}", tokens=[]))
                command = question.command(content_of([*files, Document(line)], question.words), client.ready)
                sent.put(client.connect().submit(command) if line.strip() else None)
            sent.put(EOFError())
        except Exception as error:
            sent.put(error)

    threading.Thread(target=send_all, daemon=True).start()
    while not isinstance(item := sent.get(), EOFError):
        if isinstance(item, Exception):
            raise item
        yield item


class _Counter:
    """A count on stderr, if that is a terminal and nobody is typing the input there."""

    def __init__(self) -> None:
        self._wanted = sys.stderr.isatty() and not sys.stdin.isatty()
        self._began = time.monotonic()
        self.show(0)

    def show(self, lines: int) -> None:
        rate = f", {lines / (time.monotonic() - self._began):.1f} a second" if lines else ""
        self._write(f"tokend: lines answered: {lines}{rate}")

    def erase(self) -> None:
        self._write("\r\x1b[K")

    def _write(self, text: str) -> None:
        if self._wanted:
            print(text, end="", file=sys.stderr, flush=True)
