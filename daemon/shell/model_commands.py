"""The command lines of `pull`, `models`, `rm` and `ps`. Each imports its code only when it runs."""

from __future__ import annotations

import argparse

from tokend.daemon.flags import MODEL_HELP, examples


def add_parsers(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    pull = subparsers.add_parser(
        "pull",
        help="fetch a model, so that it is ready to run",
        description="Download a model, convert it if need be, and print the path of its GGUF file.",
        epilog=examples(
            "tokend pull HuggingFaceTB/SmolLM2-135M-Instruct",
            "tokend pull SmolLM2-135M-Instruct:Q4_0   # another quantization of it",
            "tokend pull                              # the default model",
        ),
    )
    pull.add_argument("names", nargs="*", metavar="M", help=MODEL_HELP)
    pull.set_defaults(run=_pull)

    models = subparsers.add_parser(
        "models",
        help="list the models on this machine, and all else that tokend keeps on disk",
        epilog=examples("tokend models", "tokend models --json | jq 'map(.bytes) | add'"),
    )
    form = models.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a list of {name, kind, bytes, ...}")
    form.add_argument("--names", action="store_true", help="print only the names that -m takes, one a line")
    models.set_defaults(run=_models)

    rm = subparsers.add_parser(
        "rm",
        help="delete a model, or a cache",
        description="Delete what tokend fetched or made for a model, and stop its daemon. "
        "Your own files, and other programs' downloads, are never deleted.",
        epilog=examples(
            "tokend rm SmolLM2-135M-Instruct", "tokend rm SmolLM2-135M-Instruct:Q4_0", "tokend rm --prompt-cache"
        ),
    )
    rm.add_argument("names", nargs="*", metavar="M", help="a model that `tokend models` lists")
    rm.add_argument("--prompt-cache", action="store_true", help="delete the prompts that daemons saved on disk")
    rm.add_argument("--weight-cache", action="store_true", help="delete the packed weights that speed up a start")
    rm.add_argument("--leftovers", action="store_true", help="delete unfinished downloads, and unused ones")
    rm.set_defaults(run=_rm)

    ps = subparsers.add_parser(
        "ps",
        help="list the background daemons",
        epilog=examples("tokend ps", "tokend ps --json | jq -r '.[].socket'"),
    )
    ps.add_argument("--json", action="store_true", help="print a list of {model, pid, socket, ...}")
    ps.set_defaults(run=_ps)


def _pull(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.pull import pull

    return pull(arguments.names)


def _models(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell import disk_use

    return disk_use.print_names() if arguments.names else disk_use.print_use(arguments.json)


def _rm(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.remove import remove

    return remove(
        arguments.names,
        prompt_cache=arguments.prompt_cache,
        weight_cache=arguments.weight_cache,
        leftovers=arguments.leftovers,
    )


def _ps(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.ps import ps

    return ps(arguments.json)
