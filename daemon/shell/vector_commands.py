"""The command lines of `search` and `embed`. Each imports its code only when it runs."""

from __future__ import annotations

import argparse

from tokend.daemon.flags import add_model_options, count, examples
from tokend.models.default import DEFAULT_EMBEDDER

_DEFAULT = f"The default model is {DEFAULT_EMBEDDER}."


def add_parsers(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    search = subparsers.add_parser(
        "search",
        scattered="paths",
        help="find the passages of some files that are nearest in meaning to a query",
        description="Print the best passages first, as path:line: text. Hidden files, and what .gitignore names, are "
        f"left out. A later search embeds only what has changed. {_DEFAULT}",
        epilog=examples(
            'tokend search "where are retries handled" src/',
            'vim -q <(tokend search "parsing dates")',
            """tokend search --json -n 3 "refund policy" notes/ | jq -r '.[].text' | tokend ask "How long is it?\"""",
        ),
    )
    search.add_argument("query", help="what to look for, in words")
    search.add_argument("paths", nargs="*", metavar="PATH", help="files and folders (default: this folder)")
    search.add_argument("-n", "--count", type=count, default=10, metavar="N", help="passages to print (default: 10)")
    search.add_argument("--json", action="store_true", help="print a list of {path, line, last_line, text, score}")
    add_model_options(search)
    search.set_defaults(run=_search)

    embed = subparsers.add_parser(
        "embed",
        help="print a vector for each line of a file, or of stdin",
        description=f"Print a unit vector for each line, as a JSON array on a line of its own. {_DEFAULT}",
        epilog=examples("tokend embed titles.txt > vectors.jsonl", "echo 'cheap flights' | tokend embed --as query"),
    )
    add = embed.add_argument
    add("file", nargs="?", metavar="FILE", help="the lines (default: stdin)")
    add("--as", dest="kind", choices=["query", "document"], help="put the model's prompt for that, if any, before each")
    add("--truncate", action="store_true", help="cut a line that is too long for the model, in place of printing null")
    add_model_options(embed)
    embed.set_defaults(run=_embed)


def _search(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.search.search import search

    return search(arguments)


def _embed(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.embed import embed

    return embed(arguments)
