"""The command line of `lsp`, which imports its code only when it runs."""

from __future__ import annotations

import argparse
from typing import NoReturn

from tokend.daemon.flags import add_model_options, daemon_options, examples
from tokend.kernels.errors import BadRequest

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    lsp = subparsers.add_parser(
        "lsp",
        help="a language server on stdio, with suggestions and rewrites for any editor",
        description=f"A language server, for an editor to start. The default model is {DEFAULT_MODEL}.",
        epilog=examples(
            "tokend lsp", "tokend lsp --rewrite-model big.gguf", "tokend lsp --daemon tokend serve -m x.gguf"
        ),
    )
    add_model_options(lsp)
    lsp.add_argument("--rewrite-model", metavar="M", help="another model for rewrites, loaded at the first one")
    lsp.add_argument("--stdio", action="store_true", help="changes nothing; some editors add it")
    lsp.add_argument(
        "--daemon",
        nargs=argparse.REMAINDER,
        help="the rest of the line: a command that speaks the protocol on stdio, in place of the background daemon",
    )
    lsp.set_defaults(run=_lsp)


def _lsp(arguments: argparse.Namespace) -> NoReturn:
    options = daemon_options(arguments)
    if arguments.daemon == []:
        raise BadRequest("--daemon needs a command, such as `--daemon tokend serve`")
    if arguments.daemon and (arguments.model or (options and not arguments.rewrite_model)):
        raise BadRequest("with --daemon, the model and its flags belong in that command")

    from tokend.daemon.lsp.server import Server

    Server(arguments.model, arguments.rewrite_model, options, arguments.daemon or ()).run()
