"""The conversations of `--session`, kept as messages so that any daemon and model can go on from them."""

import contextlib
import fcntl
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokend.daemon.background import private
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.shell.console import remark
from tokend.daemon.shell.questions import has_images
from tokend.daemon.storage.private_files import replacing
from tokend.kernels.errors import BadRequest, IOFailure, Unsupported
from tokend.models.cache import users_folder

FORMATS = 1, 2  # the second may hold images, and is written only if it does

_NAME_BYTES = 200


def state_folder() -> Path:
    return Path(users_folder("XDG_STATE_HOME", "~/.local/state"))


@contextlib.contextmanager
def conversation(name: str) -> Iterator[list[JsonObject]]:
    """The messages so far, saved as the block leaves them unless it fails. Others who want them wait their turn."""
    path = _path_of(name)
    with contextlib.ExitStack() as held:
        with _file_errors(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _lock(held.enter_context(open(f"{path}.lock", "ab", opener=private)), name)
            before = _load(path)
        messages = list(before)
        yield messages
        if messages != before:
            with _file_errors(path):
                _save(path, messages)


def read_conversation(name: str) -> list[JsonObject]:
    """As it was last saved, without waiting for a turn that is under way."""
    path = _path_of(name)
    with _file_errors(path):
        return _load(path)


def conversation_files() -> list[tuple[Path, float]]:
    """Each with the time of its last change, the latest first."""
    files = []
    for path in (state_folder() / "conversations").glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            files.append((path, path.stat().st_mtime))
    return sorted(files, key=lambda file: -file[1])


def _path_of(name: str) -> Path:
    if not re.fullmatch(r"\w[\w .@+-]*", name) or len(name.encode()) > _NAME_BYTES:
        raise BadRequest(f"{name!r} cannot name a --session; use a short name of letters, digits, spaces and . _ - + @")
    return state_folder() / "conversations" / f"{name}.json"


def _lock(file: BinaryIO, name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if sys.stderr.isatty():
            remark(f"waiting for another command's turn in the session {name}")
        fcntl.flock(file, fcntl.LOCK_EX)


def _load(path: Path) -> list[JsonObject]:
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"format": int(found)} if found not in FORMATS:
            raise Unsupported(
                f"{path} is of format {found}, and this tokend reads up to format {FORMATS[-1]}; upgrade it"
            )
        case {"format": int(), "messages": list(messages)} if all(isinstance(turn, dict) for turn in messages):
            return messages
    raise IOFailure(f"{path} is damaged; mend it, or delete it to begin again")


def _save(path: Path, messages: list[JsonObject]) -> None:
    stored = {"format": 2 if any(map(has_images, messages)) else 1, "messages": messages}
    with replacing(path, durable=True) as descriptor, open(descriptor, "wb", closefd=False) as file:
        file.write(json.dumps(stored, ensure_ascii=False).encode() + b"\n")


@contextlib.contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IOFailure(f"cannot keep the conversation in {path}: {error.strerror}") from None
