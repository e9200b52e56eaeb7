"""The command lines of `ask`, `connect` and `stop`. Each imports its code only when it runs."""

from __future__ import annotations

import argparse
import gc
import sys

from tokend.daemon.defaults import MAX_TOKENS
from tokend.daemon.flags import add_model_options


def add_parsers(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Each parser sets `run`, which takes the parsed arguments and returns the exit status or raises TokendError."""
    ask = subparsers.add_parser(
        "ask",
        help="print the answer to a question, about the text on stdin if there is any",
        description="Print the answer as it streams. Text on stdin goes before the question. "
        "The model stays loaded in a background daemon, so later questions are quick.",
    )
    ask.add_argument("question", nargs="*", help="may be left out if stdin holds it")
    ask.add_argument("--system", metavar="TEXT", help="a system prompt")
    ask.add_argument("--max-tokens", type=int, default=MAX_TOKENS, metavar="N", help="default: %(default)s")
    ask.add_argument("--temperature", type=float, metavar="T", help="default: 0, always the likeliest token")
    ask.add_argument("--seed", type=int, metavar="N", help="makes a sampled answer repeatable")
    shape = ask.add_mutually_exclusive_group()
    shape.add_argument("--schema", metavar="JSON|FILE", help="answer with JSON that fits this JSON Schema")
    shape.add_argument(
        "--choices",
        action="append",
        metavar="A,B,...",
        help="answer with one of these; for labels that hold commas, repeat the option once for each",
    )
    mode = ask.add_mutually_exclusive_group()
    mode.add_argument("--session", metavar="NAME", help="continue the conversation of this name, which is kept on disk")
    mode.add_argument("--lines", action="store_true", help="ask about each line of stdin; print one line for each")
    add_model_options(ask)
    ask.set_defaults(run=_ask)

    connect = subparsers.add_parser(
        "connect",
        help="speak the protocol on stdin and stdout with the background daemon",
        description="Like `serve`, but the model, sessions and cache outlive the pipeline.",
    )
    add_model_options(connect)
    connect.set_defaults(run=_connect)

    stop = subparsers.add_parser(
        "stop",
        help="stop the background daemons",
        description="Let the background daemons finish what they have accepted, and wait until they are gone.",
    )
    stop.add_argument("-m", "--model", metavar="M", help="stop only this model's daemon")
    stop.set_defaults(run=_stop)


def _ask(arguments: argparse.Namespace) -> int:
    # Imports are most of a warm `ask`. A quarter of their time would go to typing_extensions, which msgspec takes if it
    # is installed and does not need, and more to collecting garbage that imports do not make.
    gc.disable()
    hidden = sys.modules.setdefault("typing_extensions", None) is None  # type: ignore[arg-type]
    from tokend.daemon.shell.ask import ask

    if hidden:
        del sys.modules["typing_extensions"]
    gc.freeze()
    gc.enable()
    return ask(arguments)


def _connect(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.connect import connect

    return connect(arguments)


def _stop(arguments: argparse.Namespace) -> int:
    from tokend.daemon.background import stop
    from tokend.daemon.shell.console import remark

    if not stop(arguments.model):
        remark("no daemon is running" + ("" if arguments.model is None else f" for {arguments.model}"))
    return 0
