"""`tokend connect`: joins stdin and stdout to the background daemon, and ends as `serve` would."""

import argparse
import codecs
import contextlib
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator

import msgspec

from tokend.daemon.background import ERROR_LINE, daemon_lost, open_connection
from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Error, encode_line
from tokend.daemon.protocol.limits import LINE_BYTES
from tokend.daemon.shell.advice import with_settings
from tokend.daemon.shell.console import remark
from tokend.kernels.errors import TokendError

_DONE_LINE = b'{"event":"done"'
_NAMES_A_FILE = re.compile(rb'"path"|url"\s*:\s*"(?!data:)')
_URL = re.compile(r"data:|file:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def connect(arguments: argparse.Namespace) -> int:
    try:
        connection = open_connection(arguments.model, daemon_options(arguments))
    except TokendError as error:
        _relay(encode_line(Error(id=None, code=error.code, message=error.message)))
        return 2
    with connection, connection.makefile("rb") as events:
        if _relay(events.readline()):
            return 2
        sender = _Sender(connection)
        sender.start()
        done = failed = 0
        with contextlib.suppress(ConnectionResetError):
            for line in events:
                if line.endswith(b"\n"):  # a daemon that was killed may leave half of one
                    failed += _relay(line)
                    done += line.startswith(_DONE_LINE)
    if not failed and done < sender.commands:
        raise daemon_lost()
    return 1 if failed else 0


def _relay(line: bytes) -> bool:
    """True for an error, which is told on stderr too."""
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()
    if failed := line.startswith(ERROR_LINE):
        remark(with_settings(msgspec.json.decode(line, type=Error).message))
    return failed


class _Sender(threading.Thread):
    """Copies stdin to the daemon, in pieces of bounded size, and counts the commands."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(daemon=True)
        self._connection = connection
        self.commands = 0

    def run(self) -> None:
        # Not sys.stdin, whose lock the interpreter needs in order to exit while this thread still waits.
        with contextlib.suppress(OSError), open(0, "rb", closefd=False) as stdin:
            counted = False
            while piece := stdin.readline(LINE_BYTES):
                if not counted and piece.removeprefix(codecs.BOM_UTF8).strip():
                    self.commands += 1
                    counted = True
                    piece = _with_absolute_paths(piece)
                counted = counted and not piece.endswith(b"\n")
                self._connection.sendall(piece)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)


def _with_absolute_paths(line: bytes) -> bytes:
    """The path of a snapshot or an image is meant from the caller's folder, which is not the daemon's."""
    if not _NAMES_A_FILE.search(line):
        return line
    try:
        command = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        fields: JsonObject = {key: msgspec.json.decode(command[key]) for key in ("path", "messages") if key in command}
        places = [(fields, "path"), *_image_urls(fields.get("messages"))]
        relative = [
            (holder, key)
            for holder, key in places
            if isinstance(path := holder.get(key), str) and path and not path.startswith(("/", "~"))
        ]
        for holder, key in relative:
            holder[key] = os.path.join(os.getcwd(), holder[key])
        return msgspec.json.encode(command | fields) + line[len(line.rstrip()) :] if relative else line
    except (ValueError, RecursionError, msgspec.DecodeError):
        return line  # the daemon says what is wrong with it


def _image_urls(messages: object) -> Iterator[tuple[JsonObject, str]]:
    """The object and key of each that is a path."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            match part:
                case {"image_url": {"url": str(url)} as holder} if not _URL.match(url):
                    yield holder, "url"
                case {"image_url": str(url)} if not _URL.match(url):
                    yield part, "image_url"
