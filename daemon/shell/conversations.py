"""The conversations of `ask --session`, kept as messages so that any daemon and model can go on from them."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tokend.daemon.background import private
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.storage.private_files import replacing
from tokend.kernels.errors import BadRequest, IOFailure, Unsupported

FORMAT = 1

_NAME_BYTES = 200


@contextlib.contextmanager
def conversation(name: str) -> Iterator[list[JsonObject]]:
    """The messages so far, saved as the block leaves them unless it fails. Others who want them wait their turn."""
    if not re.fullmatch(r"\w[\w .@+-]*", name) or len(name.encode()) > _NAME_BYTES:
        raise BadRequest(f"--session {name!r}: use a short name of letters, digits, spaces and . _ - + @")
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "tokend", "conversations", f"{name}.json")
    with contextlib.ExitStack() as held:
        with _file_errors(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(open(f"{path}.lock", "ab", opener=private)), fcntl.LOCK_EX)
            messages = _load(path)
        yield messages
        with _file_errors(path):
            _save(path, messages)


def _load(path: Path) -> list[JsonObject]:
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"format": int(found)} if found != FORMAT:
            raise Unsupported(f"{path} is of format {found}, and this tokend reads format {FORMAT}; upgrade it")
        case {"format": int(), "messages": list(messages)} if all(isinstance(turn, dict) for turn in messages):
            return messages
    raise IOFailure(f"{path} is damaged; mend it, or delete it to begin again")


def _save(path: Path, messages: list[JsonObject]) -> None:
    with replacing(path, durable=True) as descriptor, open(descriptor, "wb", closefd=False) as file:
        file.write(json.dumps({"format": FORMAT, "messages": messages}, ensure_ascii=False).encode() + b"\n")


@contextlib.contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IOFailure(f"cannot keep the conversation in {path}: {error.strerror}") from None
