"""`tokend ask`: plain text in, plain text out."""

import argparse
import contextlib
import sys

from tokend.daemon.background import daemon_lost
from tokend.daemon.client import Disconnected
from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.shell import console
from tokend.daemon.shell.advice import reworded
from tokend.daemon.shell.answers import Printer, answer_in, is_broken, shortfall
from tokend.daemon.shell.inputs import STDIN, Document, files_named_in, read_documents, stdin_is_piped
from tokend.daemon.shell.questions import Content, Question, content_of, prompt
from tokend.daemon.shell.reconnecting import ReconnectingClient
from tokend.kernels.errors import BadRequest, TokendError

# Each option, and those that it cannot go with.
_CONFLICTS = {"raw": ("system", "session", "reasoning_budget", "in_parts"), "lines": ("in_parts",)}
_MOST_HINTS = 3


def ask(arguments: argparse.Namespace) -> int:
    try:
        with ReconnectingClient(arguments.model, daemon_options(arguments)) as client:
            return _ask(arguments, client)
    except Disconnected:
        raise daemon_lost() from None
    except TokendError as error:
        raise reworded(error, arguments.flags, _if_too_long(arguments)) from None


def _ask(arguments: argparse.Namespace, client: ReconnectingClient) -> int:
    _check_combination(arguments)
    question = Question(arguments)
    _hint_at_slips(arguments)
    paths: list[str] = arguments.file
    if arguments.lines:
        from tokend.daemon.shell.lines import answer_lines

        files = read_documents(paths, images=True)
        return answer_lines(client, question, files, arguments.flags)

    # Read before the session is locked: the program that writes it may be an `ask` on the same session.
    documents = read_documents([*paths, STDIN] if stdin_is_piped() and STDIN not in paths else paths, images=True)
    shows_image = any(document.image for document in documents)
    if shows_image and arguments.in_parts:
        raise BadRequest("--in-parts cuts up a text, and takes no image; leave it out")
    if not shows_image and not prompt(documents, question.words).strip():
        raise BadRequest('there is nothing to answer; try: tokend ask "What is this about?" < notes.txt')
    with _history(arguments.session) as messages:
        return _answer(arguments, client, question, documents, messages)


def _answer(
    arguments: argparse.Namespace,
    client: ReconnectingClient,
    question: Question,
    documents: list[Document],
    messages: list[JsonObject],
) -> int:
    """Adds the question and its answer to `messages`, unless it fails."""
    content: Content
    if arguments.in_parts:
        from tokend.daemon.shell.parts import condense

        content = condense(client, question, documents, messages)
    else:
        content = content_of(documents, question.words)
    # Half a label or object is of no use to a program, and one write is not mixed up with others under `xargs -P`.
    whole = question.is_constrained and not sys.stdout.isatty()
    printer = Printer(whole, question.raw)
    done = client.stream(question.command(content, client.ready, messages), printer.add, resumes=whole)
    printer.finish(done)
    if problem := shortfall(done, question.is_constrained):
        console.remark(problem)
    if is_broken(done, question.is_constrained):
        return 1
    messages[:] = [*question.messages(content, messages), {"role": "assistant", "content": answer_in(done)}]
    return 0


def _check_combination(arguments: argparse.Namespace) -> None:
    for name, others in _CONFLICTS.items():
        for other in others if getattr(arguments, name) else ():
            if (value := getattr(arguments, other)) is not None and value is not False:
                raise BadRequest(f"--{name} and --{other.replace('_', '-')} cannot be used together; give only one")
    if arguments.special and not arguments.raw:
        raise BadRequest("--special applies only with --raw; leave it out")
    if arguments.lines and STDIN in arguments.file:
        raise BadRequest("with --lines, stdin holds the lines, so `-f -` cannot read it too")


def _hint_at_slips(arguments: argparse.Namespace) -> None:
    for name in files_named_in(arguments.question, arguments.file)[:_MOST_HINTS]:
        import shlex

        # A shell would not expand a tilde within quotes.
        home, path = ("~/", name[2:]) if name.startswith("~/") else ("", name)
        console.remark(f"the model sees only the name of {name}; to send it, add: -f {home}{shlex.quote(path)}")
    if arguments.temperature is None and (arguments.top_k, arguments.top_p, arguments.min_p) != (None, None, None):
        console.remark("--top-k, --top-p and --min-p change nothing without --temperature")


def _if_too_long(arguments: argparse.Namespace) -> str:
    if arguments.raw or arguments.in_parts:
        return "send less text"
    session = "" if arguments.session is None else "begin another --session, "
    return f"send less text, {session}or add --in-parts to have it read a part at a time"


def _history(session: str | None) -> contextlib.AbstractContextManager[list[JsonObject]]:
    if session is None:
        return contextlib.nullcontext([])
    from tokend.daemon.shell.conversations import conversation

    return conversation(session)
