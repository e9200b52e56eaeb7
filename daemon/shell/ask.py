"""`tokend ask`: plain text in, plain text out."""

import argparse
import contextlib
import sys

from tokend.daemon.background import daemon_lost, open_connection
from tokend.daemon.client import Client, Disconnected
from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.shell import console
from tokend.daemon.shell.answers import Printer, answer_in, shortfall
from tokend.daemon.shell.questions import Question
from tokend.kernels.errors import BadRequest, ShuttingDown

_RETRIES = 3  # with a new daemon, when the last one left before it had begun to answer


def ask(arguments: argparse.Namespace) -> int:
    try:
        return _ask(arguments)
    except Disconnected:
        raise daemon_lost() from None


def _ask(arguments: argparse.Namespace) -> int:
    question = Question(arguments)
    if arguments.lines:
        from tokend.daemon.shell.lines import answer_lines

        with Client(open_connection(arguments.model, daemon_options(arguments))) as client:
            return answer_lines(client, question)

    # Read before the session is locked: the program that writes it may be an `ask` on the same session.
    text = console.read_text()
    if not (text + question.words).strip():
        raise BadRequest('there is nothing to answer; try: tokend ask "What is this about?" < notes.txt')
    with _history(arguments.session) as messages:
        messages[:] = question.messages(text, messages)
        answer = _print_answer(arguments, question, messages)
        messages.append({"role": "assistant", "content": answer})
    return 0


def _history(session: str | None) -> contextlib.AbstractContextManager[list[JsonObject]]:
    if session is None:
        return contextlib.nullcontext([])
    from tokend.daemon.shell.conversations import conversation

    return conversation(session)


def _print_answer(arguments: argparse.Namespace, question: Question, messages: list[JsonObject]) -> str:
    # Half a label or object is of no use to a program, and one write is not mixed up with others under `xargs -P`.
    whole = bool(arguments.choices or arguments.schema) and not sys.stdout.isatty()
    for retries_left in range(_RETRIES, -1, -1):
        with Client(open_connection(arguments.model, daemon_options(arguments))) as client:
            printer = Printer(whole)
            try:
                for token in (reply := client.submit(question.command(messages, client.ready))):
                    printer.add(token)
                done = reply.result()
                break
            except (ShuttingDown, Disconnected):
                if printer.has_printed or not retries_left:
                    raise
    printer.finish(done)
    if problem := shortfall(done):
        console.remark(problem)
    return answer_in(done)
