"""The command lines of `ask`, `chat`, `sessions`, `connect` and `stop`. Each imports its code only when it runs."""

from __future__ import annotations

import argparse
import atexit
import gc
import os

from tokend.daemon.defaults import CHAT_MAX_TOKENS, MAX_TOKENS
from tokend.daemon.flags import add_model_options, examples
from tokend.daemon.quick_imports import import_msgspec

_SESSION_HELP = "continue the conversation of this name, which is kept on disk"


def add_ask_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    ask = subparsers.add_parser(
        "ask",
        help="print the answer to a question, about files or the text on stdin",
        usage="%(prog)s [options] [question ...]",
        description="Print the answer as it streams. Files, then the text on stdin, go before the question. "
        "The model stays loaded in a background daemon, so later questions are quick.",
        epilog=examples(
            'tokend ask "What is the capital of France?"',
            'tokend ask -f old.py -f new.py "What has changed?"',
            'git diff | tokend ask "Write a commit subject for this."',
            'tokend ask --lines --choices yes,no "Is this spam?" < subjects.txt',
            'tokend ask --in-parts -f book.txt "Summarize this."',
            'tokend ask --raw --stop . "Once upon a time"',
        ),
    )
    _add_ask_options(ask)
    ask.set_defaults(run=_ask, flags=ask._option_string_actions.keys())


def add_parsers(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Each parser sets `run`, which takes the parsed arguments and returns the exit status or raises TokendError."""
    chat = subparsers.add_parser(
        "chat",
        help="hold a conversation",
        usage="%(prog)s [options]",
        description="At a terminal, /help lists the commands and keys. From a pipe, each line is a turn, and only "
        "replies reach stdout. Sampling follows the advice in the model's file, where no option says otherwise.",
        epilog=examples(
            "tokend chat",
            "tokend chat -m SmolLM2-135M-Instruct --session trip -f plan.txt",
            "printf 'Name a city.\\nWhere is it?\\n' | tokend chat",
        ),
    )
    _add_prompt_options(chat, "add a text file or an image to the first message; repeatable")
    chat.add_argument("--session", metavar="NAME", help=_SESSION_HELP)
    _add_sampling_options(chat, CHAT_MAX_TOKENS)
    add_model_options(chat)
    chat.set_defaults(run=_chat, flags=chat._option_string_actions.keys())

    sessions = subparsers.add_parser(
        "sessions",
        help="list the conversations that --session has kept",
        epilog=examples("tokend sessions", "tokend sessions --json | jq -r '.[].path'"),
    )
    sessions.add_argument("--json", action="store_true", help="print a list of {name, turns, modified, path, opening}")
    sessions.set_defaults(run=_sessions)

    connect = subparsers.add_parser(
        "connect",
        help="speak the protocol on stdin and stdout with the background daemon",
        description="Like `serve`, but the model, sessions and cache outlive the pipeline.",
        epilog=examples("""echo '{"op":"generate","text":"Once upon a time"}' | tokend connect"""),
    )
    add_model_options(connect)
    connect.set_defaults(run=_connect)

    stop = subparsers.add_parser(
        "stop",
        help="stop the background daemons",
        description="Let the background daemons finish what they have accepted, and wait until they are gone.",
        epilog=examples("tokend stop", "tokend stop -m SmolLM2-135M-Instruct"),
    )
    stop.add_argument("-m", "--model", metavar="M", help="stop only this model's daemon")
    stop.set_defaults(run=_stop)


def _add_ask_options(ask: argparse.ArgumentParser) -> None:
    add = ask.add_argument
    add("question", nargs="*", help="may be left out if stdin holds it")
    _add_prompt_options(ask, "add a text file or an image; repeatable")
    mode = ask.add_mutually_exclusive_group().add_argument
    mode("--session", metavar="NAME", help=_SESSION_HELP)
    mode("--lines", action="store_true", help="ask about each line of stdin; print one line for each")
    add(
        "--in-parts",
        action="store_true",
        help="answer a text beyond the context part by part, then combine the answers",
    )
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    add("--special", action="store_true", help="with --raw: read a control token's spelling as that token")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")

    shape = ask.add_argument_group("the answer's shape (at most one)").add_mutually_exclusive_group().add_argument
    shape("--schema", metavar="JSON|FILE", help="JSON that fits this JSON Schema")
    shape(
        "--choices",
        action="append",
        metavar="A,B,...",
        help="one of these; for labels that hold commas, repeat the option once for each",
    )
    shape("--regex", metavar="PATTERN", help="text that matches this regular expression")
    shape("--grammar", metavar="FILE", help="text that follows this grammar, in Lark or GBNF")
    _add_sampling_options(ask, MAX_TOKENS)
    add_model_options(ask)


def _add_prompt_options(parser: argparse.ArgumentParser, file_help: str) -> None:
    parser.add_argument("-f", "--file", action="append", default=[], metavar="FILE", help=file_help)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")


def _add_sampling_options(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    """Each sets the protocol's field of its name. `sampling` lists those names."""
    add = parser.add_argument_group("sampling").add_argument
    options = [
        add("--max-tokens", type=int, metavar="N", help=f"default: {max_tokens}, plus any reasoning budget"),
        add("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable"),
        add("--reasoning-budget", type=int, metavar="N", help="let the model think first, for N tokens at most"),
        add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token"),
        add("--seed", type=int, metavar="N", help="makes a sampled answer repeatable"),
        add("--top-k", type=int, metavar="N", help="draw from this many of the likeliest tokens"),
        add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens, up to this share"),
        add("--min-p", type=float, metavar="P", help="drop tokens less likely than this share of the best"),
        add("--repeat-penalty", type=float, metavar="X", help="above 1, makes recent tokens less likely"),
        add("--presence-penalty", type=float, metavar="X", help="taken once from each recent token's logit"),
        add("--frequency-penalty", type=float, metavar="X", help="taken from it for each recent use"),
        add("--penalty-window", type=int, metavar="N", help="how many tokens are recent (default: 64)"),
        add("--logit-bias", action="append", metavar="ID=X", help="add X to this token's logit; repeatable"),
    ]
    parser.set_defaults(sampling=[option.dest for option in options])


def _ask(arguments: argparse.Namespace) -> int:
    gc.disable()  # imports are most of a warm `ask`, and they make no garbage
    import_msgspec()
    from tokend.daemon.shell.ask import ask

    gc.freeze()
    gc.enable()
    status = ask(arguments)
    # All that it wrote is flushed, and taking the interpreter apart would add another twentieth.
    atexit._run_exitfuncs()
    os._exit(status)


def _chat(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.chat.loop import chat

    return chat(arguments)


def _sessions(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.sessions import list_sessions

    return list_sessions(arguments.json)


def _connect(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.connect import connect

    return connect(arguments)


def _stop(arguments: argparse.Namespace) -> int:
    from tokend.daemon.background import stop
    from tokend.daemon.shell.console import remark

    if not stop(arguments.model):
        remark("no daemon is running" + ("" if arguments.model is None else f" for {arguments.model}"))
    return 0
