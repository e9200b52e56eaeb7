"""`tokend ask`: plain text in, plain text out."""

import argparse
import contextlib

from tokend.daemon.shell import console
from tokend.daemon.shell.background import open_connection
from tokend.daemon.shell.channel import Channel, Json
from tokend.daemon.shell.questions import Question, answer_in, shortfall
from tokend.kernels.errors import BadRequest, ShuttingDown

_REASONING_TAGS = ("<think>", "[THINK]")


def ask(arguments: argparse.Namespace) -> int:
    question = Question(arguments)
    if arguments.lines:
        from tokend.daemon.shell.lines import answer_lines

        return answer_lines(Channel(open_connection(arguments)), question)

    # Read before the session is locked: the program that writes it may be an `ask` on the same session.
    text = console.read_text()
    if not (text + question.words).strip():
        raise BadRequest('there is nothing to answer; try: tokend ask "What is this about?" < notes.txt')
    with _history(arguments.session) as messages:
        messages[:] = question.messages(text, messages)
        answer = _print_answer(arguments, question.command(messages))
        messages.append({"role": "assistant", "content": answer})
    return 0


def _history(session: str | None) -> contextlib.AbstractContextManager[list[Json]]:
    if session is None:
        return contextlib.nullcontext([])
    from tokend.daemon.shell.conversations import conversation

    return conversation(session)


def _print_answer(arguments: argparse.Namespace, command: Json) -> str:
    while True:
        # A daemon that has begun to leave refuses the command whole, so the next one can take it.
        with contextlib.suppress(ShuttingDown), contextlib.closing(Channel(open_connection(arguments))) as channel:
            printer = _Printer(always_reasons=channel.ready["model"]["family"] == "gpt-oss")
            done = channel.wait(channel.send(command), printer.add)
            break
    printer.finish(done)
    if problem := shortfall(done):
        console.remark(problem)
    return answer_in(done)


class _Printer:
    """Streams the answer, unless reasoning comes first: only the finished reply tells the two apart."""

    def __init__(self, always_reasons: bool) -> None:
        self._always_reasons = always_reasons
        self._held: str | None = ""  # None once it streams

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held += text
            start = self._held.lstrip()
            if self._always_reasons or any(tag.startswith(start[: len(tag)]) for tag in _REASONING_TAGS):
                return
            text, self._held = self._held, None
        console.write(text)

    def finish(self, done: Json) -> None:
        answer = done["text"] if self._held is None else answer_in(done)
        console.write(("" if self._held is None else answer) + ("" if answer.endswith("\n") else "\n"))
