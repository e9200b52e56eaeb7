"""The `tokend` command. Each subcommand imports its code only when it runs, since start-up time matters."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from tokend.daemon.shell import commands as shell_commands
from tokend.daemon.version import __version__
from tokend.kernels.errors import BadRequest, TokendError

if TYPE_CHECKING:
    from pathlib import Path

_FAILED = 2
_INTERRUPTED = 130
_READER_GONE = 141
_MODEL_HELP = "a GGUF file, a Hugging Face folder, or owner/repo[:QUANT]"


def main() -> NoReturn:
    # numpy's BLAS starts a thread for each core as it loads, and nothing here gives it work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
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
        arguments = _parser().parse_args(words)
    except BadRequest as error:
        if words[:1] == ["serve"]:
            from tokend.daemon.serving.server import Server

            Server().abort(error)  # its client reads events, not stderr
        raise
    status: int = arguments.run(arguments)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="tokend", description="A local LLM daemon: GGUF in, JSON lines out, the same bits every time."
    )
    parser.add_argument("--version", action="version", version=f"tokend {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_serve(subparsers.add_parser("serve", help="load a model, read commands and stream events, as JSON lines"))
    shell_commands.add_parsers(subparsers)

    convert = subparsers.add_parser("convert", help="write a Hugging Face model as a GGUF file")
    convert.add_argument("source", help="a Hugging Face folder, or owner/repo")
    convert.add_argument("target", type=_path, help="the GGUF file to write")
    convert.add_argument("--quant", default="Q8_0", metavar="TYPE", help="the weights' type (default: %(default)s)")
    convert.set_defaults(run=_convert)

    inspect = subparsers.add_parser("inspect", help="describe a model or a snapshot, without loading weights")
    inspect.add_argument("file", help="a GGUF file or a snapshot")
    inspect.set_defaults(run=_inspect)

    subparsers.add_parser("schema", help="print the protocol's JSON Schema").set_defaults(run=_schema)
    return parser


def _add_serve(serve: argparse.ArgumentParser) -> None:
    serve.description = "Reads one JSON command a line, and writes one JSON event a line. protocol.md is the manual."
    serve.set_defaults(run=_serve)

    add = serve.add_argument_group("model").add_argument
    add("--model", metavar="M", help=f"{_MODEL_HELP} (default: SmolLM2-360M-Instruct, fetched once)")
    add("--draft-model", metavar="M", help="a smaller model with the same vocabulary, to draft tokens")

    add = serve.add_argument_group("devices").add_argument
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda[:N], reference, or a list such as cuda:0,cpu")
    add("--threads", type=_count, metavar="N", help="default: the cores that this process may use")
    add("--split", type=_shares, metavar="A,B", help="each device's share of the layers (default: by free memory)")
    add("--no-peer-copy", dest="peer_copy", action="store_false", help="copy between GPUs through the host")

    add = serve.add_argument_group("memory and disk (sizes may end in K, M, G or T)").add_argument
    add("--ctx", type=_count, metavar="N", help="the most tokens in one session (default: as trained, if that fits)")
    add("--cache-bytes", type=_size, metavar="N", help="memory for all model state (default: what fits the device)")
    add("--cache-dir", type=_path, metavar="DIR", help="keep computed prefixes on disk, here")
    add("--cache-dir-bytes", type=_size, metavar="N", help="the cap on that folder's size (default: 8G)")

    add = serve.add_argument_group("process").add_argument
    add("--fail-fast", action="store_true", help="after an error, run nothing that was queued behind it, and exit")
    add("--listen", type=_path, metavar="SOCKET", help="serve several clients on a Unix socket, not one on stdio")
    add("--idle-exit", type=_seconds, metavar="SECONDS", help="with --listen: exit after this long with no client")
    add("--trace", type=_path, metavar="FILE", help="write a timeline that Perfetto opens")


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
    from tokend.daemon.storage.describe import describe

    return _print_json(describe(arguments.file))


def _schema(_: argparse.Namespace) -> int:
    from tokend.daemon.protocol.schema import protocol_schema

    return _print_json(protocol_schema())


def _print_json(value: object) -> int:
    import json

    print(json.dumps(value, indent=2))
    return 0


def _path(text: str) -> Path:
    from pathlib import Path

    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return Path(os.path.expanduser(text))


def _number(text: str) -> float:
    """NaN, which fails every range check, for what is no number."""
    with contextlib.suppress(ValueError):
        return float(text)
    return math.nan


def _count(text: str) -> int:
    number, most = _number(text), 2**31 - 1
    if not (1 <= number <= most and number.is_integer()):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most}, got {text!r}")
    return int(number)


def _size(text: str) -> int:
    digits = text.upper().removesuffix("B").removesuffix("I")
    power = "KMGT".index(digits[-1]) + 1 if digits.endswith(tuple("KMGT")) else 0
    size: float = _number(digits[:-1] if power else digits) * 1024**power
    if not 1 <= size <= 2**53:
        raise argparse.ArgumentTypeError(f"expected a size in bytes, such as 500000000 or 2G, got {text!r}")
    return int(size)


def _seconds(text: str) -> float:
    if not 0 < (seconds := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return seconds


def _shares(text: str) -> list[float]:
    shares = [_number(share) for share in text.split(",")]
    if not all(0 < share < math.inf for share in shares):
        raise argparse.ArgumentTypeError(f"expected a number above 0 for each device, such as 3,1, got {text!r}")
    return shares
