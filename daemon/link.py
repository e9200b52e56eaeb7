"""What the blocking client and the asyncio client share: reaching a daemon, and the lines that pass each way."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

import msgspec

from tokend.daemon.protocol.events import PROTOCOL, CommandEvent, Error, Event, Ready
from tokend.kernels.errors import IOFailure, TokendError, Unsupported

if TYPE_CHECKING:
    import subprocess

    from tokend.daemon.protocol.commands import Command

SERVE = (sys.executable, "-P", "-m", "tokend.daemon", "serve")

_decode_event = msgspec.json.Decoder(Event).decode
_KNOWN_EVENTS = {kind.__struct_config__.tag for kind in get_args(Event)}


class _AnyEvent(msgspec.Struct):
    event: str


class Disconnected(IOFailure):
    """The daemon has gone, or the client was closed."""


def spawn(
    model: str | os.PathLike[str] | None, options: Sequence[str]
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """A new daemon, and the other end of its stdin and stdout."""
    import subprocess

    command = [*SERVE, *options] if model is None else [*SERVE, f"--model={os.fspath(model)}", *options]
    ours, theirs = socket.socketpair()
    with theirs:
        return ours, subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())


def dial(path: str | os.PathLike[str]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(os.fspath(path))
    except OSError as error:
        connection.close()
        raise Disconnected(f"no daemon answers at {path} ({error}); start `tokend serve --listen`") from None
    return connection


def encode_command(command: Command, line_number: int) -> bytes:
    """Its id is its line's number, which is all that the daemon can give for a line that it cannot read."""
    if command.id is not None:
        raise ValueError("leave `id` out: the client numbers its commands")
    return msgspec.json.encode(msgspec.structs.replace(command, id=line_number)) + b"\n"


def decode_event(line: bytes) -> Event | None:
    """None for a kind of event that a later daemon has added."""
    if not line.endswith(b"\n"):
        raise Disconnected("the daemon closed the connection")
    try:
        event: Event = _decode_event(line)
        return event
    except msgspec.DecodeError as error:
        if _is_unknown_event(line):
            return None
        raise Unsupported(f"the daemon sent a line that is not an event of protocol {PROTOCOL}: {error}") from None


def greeting(first: Event) -> Ready:
    if isinstance(first, Error):
        raise exception_for(first)
    if not isinstance(first, Ready) or first.protocol != PROTOCOL:
        raise Unsupported(f"the daemon does not speak protocol {PROTOCOL}; use a client of its own version")
    return first


def command_id(event: CommandEvent) -> int | str | None:
    """Raises an error that is about no command, as the daemon is then giving up."""
    id = event.line if event.id is None else event.id
    if id is None and isinstance(event, Error):
        raise exception_for(event)
    return id


def exception_for(event: Error) -> TokendError:
    """An instance of the class in `kernels.errors` that has the event's code."""
    kind = next((kind for kind in TokendError.__subclasses__() if kind.code == event.code), TokendError)
    details = {"needed": event.needed, "available": event.available}
    return kind(event.message, **{name: value for name, value in details.items() if value is not None})


def _is_unknown_event(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_AnyEvent).event not in _KNOWN_EVENTS
    except msgspec.DecodeError:
        return False
