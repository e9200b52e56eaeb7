"""The command line of `tokend http`. The server is imported only when it runs."""

from __future__ import annotations

import argparse

from tokend.daemon.flags import add_model_options, examples

KEY_VARIABLE = "TOKEND_API_KEY"
DEFAULT_PORT = 8012  # where llama.vim looks


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    http = subparsers.add_parser(
        "http",
        help="serve the OpenAI, Anthropic and llama.cpp APIs",
        description="Serve the OpenAI, Anthropic and llama.cpp APIs from the background daemons. With --model, that "
        "model answers whatever a request names. Without, a request may name any model that is on this machine.",
        epilog=examples(
            f"tokend http   # at http://127.0.0.1:{DEFAULT_PORT}/v1",
            "tokend http -m ibm-granite/granite-4.0-350m --port 8080",
            "tokend http --host 0.0.0.0 --api-key-file ~/.tokend-key",
        ),
        allow_abbrev=False,  # or `--api-key KEY`, which shows the key in `ps`, would pass for --api-key-file
    )
    add = http.add_argument
    add("--host", default="127.0.0.1", metavar="H", help="any but loopback needs an API key (default: %(default)s)")
    add("--port", type=_port, default=DEFAULT_PORT, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--api-key-file", metavar="FILE", help=f"require the key that this file holds (default: ${KEY_VARIABLE})")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="admit the web pages of this origin; may be repeated",
    )
    add_model_options(http)
    http.set_defaults(run=_http)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _http(arguments: argparse.Namespace) -> int:
    from tokend.daemon.http.server import serve

    serve(arguments)
