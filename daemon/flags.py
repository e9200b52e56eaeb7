"""The flags that several commands and the configuration file share, and the kinds of value that flags take."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
from typing import TYPE_CHECKING, Any, NoReturn

from tokend.daemon.defaults import DRAFT_SOURCES, IDLE_SECONDS
from tokend.kernels.errors import BadRequest

if TYPE_CHECKING:
    from pathlib import Path

MODEL_HELP = "a GGUF file, a Hugging Face folder, owner/repo[:QUANT], an alias, or the last part of a name in `models`"
_MAX_LORA_SCALE = 100


class Parser(argparse.ArgumentParser):
    def __init__(self, scattered: str | None = None, **settings: Any) -> None:
        """`scattered` names a list of positional arguments that options may come before, or among."""
        super().__init__(**{"formatter_class": _Formatter, **settings})
        self._scattered = scattered

    def parse_known_args(self, *given: Any, **named: Any) -> tuple[Any, list[str]]:
        arguments, rest = super().parse_known_args(*given, **named)
        if self._scattered is None or any(word.startswith("-") and word != "-" for word in rest):
            return arguments, rest
        getattr(arguments, self._scattered).extend(rest)
        return arguments, []

    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{message}; see `{self.prog} --help`")


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        """Given no width, argparse imports shutil to find one, which costs every command 5 ms."""
        columns = os.get_terminal_size().columns if os.isatty(1) else 0
        super().__init__(prog, width=(columns or 80) - 2)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """A text that has its own lines, as the examples do, keeps them."""
        return text if "\n" in text else super()._fill_text(text, width, indent)


def examples(*lines: str) -> str:
    """For a parser's `epilog`."""
    return "\n  ".join(["examples:", *lines])


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """For a command that uses a background daemon."""
    parser.add_argument("-m", "--model", metavar="M", help=MODEL_HELP)
    group = parser.add_argument_group("when a daemon has to be started (the configuration file takes more)")
    add = group.add_argument
    add("--device", metavar="D", help="as for `serve`")
    add("--threads", type=count, metavar="N", help="as for `serve`")
    add("--ctx", type=count, metavar="N", help="as for `serve`")
    add("--idle-exit", type=seconds, metavar="SECONDS", help=f"leave after this long unused (default: {IDLE_SECONDS})")


def daemon_options(arguments: argparse.Namespace) -> list[str]:
    """What was given of those options, as flags of `serve`."""
    given = {name: getattr(arguments, name) for name in ("device", "threads", "ctx", "idle_exit")}
    return [option(name, value) for name, value in given.items() if value is not None]


def option(name: str, value: object) -> str:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return f"--{name.replace('_', '-')}={whole}"


def add_serve_flags(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument_group("model").add_argument
    add("-m", "--model", metavar="M", help=f"{MODEL_HELP} (default: SmolLM2-360M-Instruct, fetched once)")
    add("--mmproj", type=path, metavar="FILE", help="the image encoder (default: the one that comes with the model)")
    add("--lora", type=lora, action="append", metavar="FILE[:SCALE]", help="a LoRA adapter in GGUF; repeatable")
    add("--draft-model", metavar="M", help="a smaller model with the same vocabulary, to draft tokens")
    add("--drafts", type=draft_sources, metavar="A,B", help=f"draft only from these: {', '.join(DRAFT_SOURCES)}")

    add = serve.add_argument_group("devices").add_argument
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda[:N], reference, or a list such as cuda:0,cpu")
    add("--threads", type=count, metavar="N", help="default: the cores that this process may use")
    add("--split", type=shares, metavar="A,B", help="each device's share of the layers (default: by free memory)")
    add("--no-peer-copy", dest="peer_copy", action="store_false", help="copy between GPUs through the host")

    add = serve.add_argument_group("memory and disk (sizes may end in K, M, G or T)").add_argument
    add("--ctx", type=count, metavar="N", help="the most tokens in one session (default: as trained, if that fits)")
    add("--cache-bytes", type=size, metavar="N", help="memory for all model state (default: what fits the device)")
    add("--cache-dir", type=path, metavar="DIR", help="keep computed prefixes on disk, here")
    add("--cache-dir-bytes", type=size, metavar="N", help="the cap on that folder's size (default: 8G)")
    add("--weight-cache-bytes", type=size, metavar="N", help="the cap on packed weights kept on disk (default: 32G)")
    add("--no-weight-cache", dest="weight_cache", action="store_false", help="pack the weights anew, and share none")

    add = serve.add_argument_group("process").add_argument
    add("--fail-fast", action="store_true", help="after an error, run nothing that was queued behind it, and exit")
    add("--listen", type=path, metavar="SOCKET", help="serve several clients on a Unix socket, not one on stdio")
    add("--idle-exit", type=seconds, metavar="SECONDS", help="with --listen: exit after this long with no client")
    add("--trace", type=path, metavar="FILE", help="write a timeline that Perfetto opens")


def path(text: str) -> Path:
    from pathlib import Path

    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return Path(os.path.expanduser(text))


def lora(text: str) -> tuple[Path, float]:
    """A colon that no number follows is part of the file's name."""
    name, _, ending = text.rpartition(":")
    if not name or math.isnan(scale := _number(ending)):
        return path(text), 1.0
    if abs(scale) > _MAX_LORA_SCALE:
        raise argparse.ArgumentTypeError(
            f"expected a scale from -{_MAX_LORA_SCALE} to {_MAX_LORA_SCALE}, got {ending!r}"
        )
    return path(name), scale


def _number(text: str) -> float:
    """NaN, which fails every range check, for what is no number."""
    with contextlib.suppress(ValueError):
        return float(text)
    return math.nan


def count(text: str) -> int:
    number, most = _number(text), 2**31 - 1
    if not (1 <= number <= most and number.is_integer()):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most}, got {text!r}")
    return int(number)


def size(text: str) -> int:
    digits = text.upper().removesuffix("B").removesuffix("I")
    power = "KMGT".index(digits[-1]) + 1 if digits.endswith(tuple("KMGT")) else 0
    total: float = _number(digits[:-1] if power else digits) * 1024**power
    if not 1 <= total <= 2**53:
        raise argparse.ArgumentTypeError(f"expected a size in bytes, such as 500000000 or 2G, got {text!r}")
    return int(total)


def seconds(text: str) -> float:
    if not 0 < (number := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return number


def draft_sources(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(DRAFT_SOURCES):
        raise argparse.ArgumentTypeError(f"expected one or more of {','.join(DRAFT_SOURCES)}, got {text!r}")
    return list(dict.fromkeys(names))


def shares(text: str) -> list[float]:
    numbers = [_number(share) for share in text.split(",")]
    if not all(0 < share < math.inf for share in numbers):
        raise argparse.ArgumentTypeError(f"expected a number above 0 for each device, such as 3,1, got {text!r}")
    return numbers
