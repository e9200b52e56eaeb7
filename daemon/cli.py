"""The `tokend` command. Each subcommand imports its code only when it runs, since start-up time matters."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tokend.daemon import flags, quick_imports
from tokend.daemon.flags import examples
from tokend.daemon.shell import commands as shell_commands
from tokend.daemon.version import __version__
from tokend.kernels.errors import TokendError

_FAILED = 2
_INTERRUPTED = 130
_READER_GONE = 141
_SHIPPED = {"neovim": "editors/neovim", "vscode": "editors/vscode", "protocol": "protocol.md"}


def main() -> NoReturn:
    # numpy's BLAS starts a thread for each core as it loads, and nothing here gives it work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # argparse would spend 3 ms looking for translations of its phrases, and Python ships none.
    argparse._ = lambda phrase: phrase  # type: ignore[attr-defined]
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except TokendError as error:
        print(f"tokend: {error.message}", file=sys.stderr)
        status = _FAILED
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        os._exit(_READER_GONE)  # a normal exit would try the flush again, and complain
    sys.exit(status)


def _run(words: Sequence[str]) -> int:
    try:
        arguments = _parser(words[:1]).parse_args(words)
        if arguments.run is _serve:
            gc.disable()  # until the model is loaded: imports make many objects and no garbage
            quick_imports.import_msgspec()
            quick_imports.skip_numpy_docstrings()
            arguments = _configured(words, arguments)
    except TokendError as error:
        if words[:1] == ["serve"]:
            from tokend.daemon.serving.server import Server

            Server().abort(error)  # its client reads events, not stderr
        raise
    status: int = arguments.run(arguments)
    return status


def _parser(command: Sequence[str] = ()) -> argparse.ArgumentParser:
    """For `ask` and `serve`, whose starts are waited for, it leaves out the other commands."""
    parser: argparse.ArgumentParser = flags.Parser(
        prog="tokend",
        description="A local LLM daemon: GGUF in, JSON lines out, the same bits every time.",
        epilog=examples(
            'tokend ask "What is the capital of France?"',
            "tokend pull HuggingFaceTB/SmolLM2-135M-Instruct",
            "tokend chat -m SmolLM2-135M-Instruct",
            "tokend ask --help     # each command has its own",
        ),
    )
    parser.add_argument("--version", action="version", version=f"tokend {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    if command == ["serve"]:
        _add_serve(subparsers)
        return parser
    shell_commands.add_ask_parser(subparsers)
    if command == ["ask"]:
        return parser
    from tokend.daemon.http import command as http_command
    from tokend.daemon.lsp import command as lsp_command
    from tokend.daemon.shell import model_commands, vector_commands

    shell_commands.add_parsers(subparsers)
    vector_commands.add_parsers(subparsers)
    _add_serve(subparsers)
    model_commands.add_parsers(subparsers)
    lsp_command.add_parser(subparsers)
    http_command.add_parser(subparsers)
    _add_file_commands(subparsers)
    return parser


def _add_serve(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    serve = subparsers.add_parser(
        "serve",
        help="load a model, read commands and stream events, as JSON lines",
        description="Reads one JSON command a line, and writes one JSON event a line. protocol.md is the manual.",
        epilog=examples(
            """echo '{"op":"generate","text":"Once upon a time"}' | tokend serve""",
            "tokend serve -m model.gguf --ctx 8192 --listen llm.sock",
        ),
    )
    flags.add_serve_flags(serve)
    serve.set_defaults(run=_serve)


def _add_file_commands(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    convert = subparsers.add_parser(
        "convert",
        help="write a Hugging Face model as a GGUF file",
        epilog=examples("tokend convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quant Q4_0"),
    )
    convert.add_argument("source", metavar="SOURCE", help="a Hugging Face folder, or owner/repo")
    convert.add_argument("target", metavar="FILE", type=flags.path, help="the GGUF file to write")
    convert.add_argument("--quant", default="Q8_0", metavar="TYPE", help="the weights' type (default: %(default)s)")
    convert.set_defaults(run=_convert)

    inspect = subparsers.add_parser(
        "inspect",
        help="describe a model or a snapshot, without loading weights",
        description="Print one JSON object. Nothing is downloaded.",
        epilog=examples("tokend inspect SmolLM2-135M-Instruct | jq .context", "tokend inspect notes.snap"),
    )
    inspect.add_argument("name", metavar="M", help="a snapshot, or a model by any name that --model takes")
    inspect.set_defaults(run=_inspect)

    schema = subparsers.add_parser(
        "schema", help="print the protocol's JSON Schema", epilog=examples("tokend schema > protocol.schema.json")
    )
    schema.set_defaults(run=_schema)

    path = subparsers.add_parser(
        "path",
        help="print where an editor's plugin, or the protocol's manual, is installed",
        epilog=examples("tokend path neovim", 'less "$(tokend path protocol)"'),
    )
    path.add_argument("name", choices=_SHIPPED, help="the plugin's editor, or `protocol`")
    path.set_defaults(run=_print_path)

    completion = subparsers.add_parser(
        "completion",
        help="print a script that completes commands, flags and model names in a shell",
        epilog=examples(
            'eval "$(tokend completion bash)"   # in ~/.bashrc',
            'eval "$(tokend completion zsh)"    # in ~/.zshrc, after compinit',
            "tokend completion fish > ~/.config/fish/completions/tokend.fish",
        ),
    )
    completion.add_argument("shell", choices=["bash", "zsh", "fish"], help="the shell to write it for")
    completion.set_defaults(run=_completion)


def _configured(words: Sequence[str], given: argparse.Namespace) -> argparse.Namespace:
    """The flags of `serve` over those of the configuration file, and its models by their full names."""
    from tokend.daemon.selection import Selection, full_name
    from tokend.models.stored import locate

    selection = Selection(given.model)
    model = selection.full_name()
    # These two are for the daemons that other commands start.
    skipped: tuple[str, ...] = ("--idle-exit=",) if given.cache_dir else ("--idle-exit=", "--cache-dir-bytes=")
    skipped += ("--lora=",) if given.lora else ()  # or the two would add up
    configured = [word for word in selection.flags(locate(model)) if not word.startswith(skipped)]
    arguments = _parser(words[:1]).parse_args([words[0], *configured, *words[1:]]) if configured else given
    arguments.model = model
    if arguments.draft_model is not None:
        arguments.draft_model = full_name(arguments.draft_model)
    return arguments


def _serve(arguments: argparse.Namespace) -> int:
    from tokend.daemon.config import Config
    from tokend.daemon.serving.server import Server

    Server().run(Config(**{name: getattr(arguments, name) for name in Config.__struct_fields__}))


def _convert(arguments: argparse.Namespace) -> int:
    from tokend.daemon.log import log_to
    from tokend.models.convert.converter import convert

    log_to(sys.stderr)
    convert(arguments.source, arguments.target, arguments.quant)
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    from tokend.daemon.log import log_to
    from tokend.daemon.selection import full_name
    from tokend.daemon.shell.tables import print_json
    from tokend.daemon.storage.describe import describe
    from tokend.models.fetch import resolve_offline

    log_to(sys.stderr)
    print_json(describe(resolve_offline(full_name(arguments.name))))
    return 0


def _schema(_: argparse.Namespace) -> int:
    from tokend.daemon.protocol.schema import protocol_schema
    from tokend.daemon.shell.tables import print_json

    print_json(protocol_schema())
    return 0


def _print_path(arguments: argparse.Namespace) -> int:
    from pathlib import Path

    print(Path(__file__).resolve().parents[1] / _SHIPPED[arguments.name])
    return 0


def _completion(arguments: argparse.Namespace) -> int:
    from tokend.daemon.shell.completion import script

    print(script(_parser(), arguments.shell), end="")
    return 0
