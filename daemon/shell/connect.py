"""`tokend connect`: joins stdin and stdout to the background daemon, and ends as `serve` would."""

import argparse
import codecs
import contextlib
import os
import socket
import sys
import threading

import msgspec

from tokend.daemon.background import ERROR_LINE, daemon_lost, open_connection
from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.events import Error, encode_line
from tokend.daemon.shell.advice import with_settings
from tokend.daemon.shell.console import remark
from tokend.kernels.errors import TokendError

_DONE_LINE = b'{"event":"done"'
_PIECE_BYTES = 1 << 16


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
            while piece := stdin.readline(_PIECE_BYTES):
                if not counted and piece.removeprefix(codecs.BOM_UTF8).strip():
                    self.commands += 1
                    counted = True
                    piece = _with_absolute_path(piece)
                counted = counted and not piece.endswith(b"\n")
                self._connection.sendall(piece)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)


def _with_absolute_path(line: bytes) -> bytes:
    """A snapshot's path is meant from the caller's folder, which is not the daemon's."""
    if b'"path"' not in line:
        return line
    try:
        command = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        path = msgspec.json.decode(command["path"], type=str)
    except (ValueError, KeyError, RecursionError, msgspec.DecodeError):
        return line  # the daemon says what is wrong with it
    if not path or path.startswith(("/", "~")):
        return line
    return msgspec.json.encode({**command, "path": os.path.join(os.getcwd(), path)}) + line[len(line.rstrip()) :]
