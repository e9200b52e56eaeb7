"""Finds, starts and stops the background daemons, one for each model.

A daemon has three files in the runtime folder: NAME.sock, NAME.log and NAME.lock. It inherits a lock on the last and
holds it until it dies, so no second one starts while it is loading or leaving, and a crash leaves nothing to clean up.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

import msgspec
from xxhash import xxh64_hexdigest

from tokend.daemon.client import SERVE, Client, Disconnected, exception_for
from tokend.daemon.defaults import IDLE_SECONDS
from tokend.daemon.protocol.commands import Shutdown
from tokend.daemon.protocol.events import Error
from tokend.kernels.errors import IOFailure, TokendError
from tokend.models.default import DEFAULT_MODEL

if TYPE_CHECKING:
    import subprocess

ERROR_LINE = b'{"event":"error"'

_POLL_SECONDS = 0.01
_SOCKET_PATH_BYTES = 103  # macOS's limit; Linux allows four more


def open_connection(model: str | None, options: Sequence[str] = ()) -> socket.socket:
    """A connection to the model's daemon, on which the first event is waiting.

    If the daemon has to be started, it gets `options`, which are flags of `tokend serve`.
    """
    with _runtime_errors():
        daemon = Daemon(os.path.join(runtime_folder(), _model_key(model) + _file_key(model)))
        connection = daemon.dial() or daemon.start(model, options)
        if options and (ignored := [option for option in options if option not in daemon.options()]):
            message = f"the daemon is already running, without {' '.join(ignored)}; `tokend stop` lets it start anew"
            print(f"tokend: {message}", file=sys.stderr)
        return connection


def daemon_lost() -> Disconnected:
    return Disconnected("the daemon went away before it had answered; run the command again to start another")


def stop(model: str | None) -> bool:
    """Stops that model's daemon, or every one. False if none was running."""
    with _runtime_errors():
        folder, prefix = runtime_folder(), "" if model is None else _model_key(model)
        names = [name for name in os.listdir(folder) if name.startswith(prefix) and name.endswith(".lock")]
        stopped = [Daemon(os.path.join(folder, name.removesuffix(".lock"))).stop() for name in names]
    return any(stopped)


def runtime_folder() -> str:
    """Whoever can write here could pose as the daemon, so a folder that others made or may enter is refused."""
    if os.path.isabs(base := os.environ.get("XDG_RUNTIME_DIR", "")):
        folder = os.path.join(base, "tokend")
    else:
        folder = os.path.abspath(os.path.join(os.environ.get("TMPDIR") or "/tmp", f"tokend-{os.getuid()}"))
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise IOFailure(f"cannot create {folder}: {error.strerror}; set XDG_RUNTIME_DIR to a folder of yours") from None
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise IOFailure(f"{folder} must be a folder of yours with mode 700; remove it, or set XDG_RUNTIME_DIR")
    return folder


class Daemon:
    """One model's daemon, running or not."""

    def __init__(self, stem: str) -> None:
        self._folder, name = os.path.split(stem)
        self._socket_name = f"{name}.sock"
        self._lock_path = f"{stem}.lock"
        self._log_path = f"{stem}.log"

    def dial(self) -> socket.socket | None:
        """Waits while the model loads. None if there is no daemon, or it left before saying anything."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self._address() as address:
                connection.connect(address)
            if connection.recv(1, socket.MSG_PEEK):
                return connection
        except (FileNotFoundError, ConnectionError):
            pass
        connection.close()
        return None

    def start(self, model: str | None, options: Sequence[str]) -> socket.socket:
        """Of several callers at once, one starts the daemon and the others wait for it."""
        process = None
        while (connection := self.dial()) is None:
            if process is None:
                with self._lock_if_free() as lock:
                    process = self._spawn(model, options, lock) if lock else None
            elif process.poll() is not None:
                if process.returncode:
                    raise self._failure(process.returncode)
                process = None  # it was stopped, or left for idleness, before this caller got through
            time.sleep(_POLL_SECONDS)
        return connection

    def options(self) -> list[str]:
        """Those that it was started with."""
        with open(self._lock_path, encoding="utf-8") as lock:
            return lock.read().splitlines()

    def stop(self) -> bool:
        """Returns once it is gone; false if it was not running."""
        was_running, told = False, None
        while self._running():
            was_running = True
            if (connection := self.dial()) is not None:
                with contextlib.suppress(TokendError), Client(connection) as client:  # it may be leaving anyway
                    if told not in (None, client.ready.pid):
                        break  # somebody has started the next one
                    told = client.ready.pid
                    client.call(Shutdown())
            time.sleep(_POLL_SECONDS)
        return was_running

    def _running(self) -> bool:
        with self._lock_if_free() as lock:
            return lock is None

    @contextlib.contextmanager
    def _lock_if_free(self) -> Iterator[BinaryIO | None]:
        with open(self._lock_path, "ab", buffering=0, opener=private) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                free = False
            else:
                free = True
            yield lock if free else None

    @contextlib.contextmanager
    def _address(self) -> Iterator[str]:
        """Too long a path is reached from inside its folder."""
        path = os.path.join(self._folder, self._socket_name)
        if len(os.fsencode(path)) <= _SOCKET_PATH_BYTES:
            yield path
        else:
            with contextlib.chdir(self._folder):
                yield self._socket_name

    def _spawn(self, model: str | None, options: Sequence[str], lock: BinaryIO) -> subprocess.Popen[bytes]:
        import subprocess

        from tokend.daemon.log import log_to
        from tokend.models.cache import cache_folder
        from tokend.models.fetch import resolve_model

        # Any download happens in this process, where the user sees its progress and can interrupt it.
        log_to(sys.stderr)
        path = resolve_model(model).absolute()
        lock.truncate(0)
        lock.write("\n".join(options).encode())
        cache = cache_folder()
        fixed = [f"--model={path}", f"--listen={self._socket_name}", f"--cache-dir={cache / 'prompts'}"]
        with open(self._log_path, "wb", opener=private) as log:
            # It keeps nothing of the caller's: no pipe, no terminal, no folder.
            return subprocess.Popen(
                [*SERVE, *fixed, f"--idle-exit={IDLE_SECONDS}", *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env={**os.environ, "TOKEND_CACHE": str(cache)},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def _failure(self, status: int) -> TokendError:
        with open(self._log_path, "rb") as log:
            lines = log.read().splitlines()
        for line in lines:
            if line.startswith(ERROR_LINE):
                return exception_for(msgspec.json.decode(line, type=Error))
        last_words = f": {lines[-1].decode(errors='replace')}" if lines else ""
        return IOFailure(f"the daemon ended with status {status} as it started{last_words} (see {self._log_path})")


def private(path: str, flags: int) -> int:
    """An `opener` that creates files for their owner alone."""
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IOFailure(f"cannot reach the background daemon: {error}") from None


def _model_key(model: str | None) -> str:
    """The same for every way of writing one path, and for the default model named or not."""
    if model is not None and os.path.exists(model):
        model = os.path.realpath(model)
    return xxh64_hexdigest(os.fsencode(DEFAULT_MODEL if model is None else model))


def _file_key(model: str | None) -> str:
    """A file that was replaced is another model."""
    if model is None or not os.path.isfile(model):
        return ""
    status = os.stat(model)
    return "-" + xxh64_hexdigest(f"{status.st_size} {status.st_mtime_ns}".encode())[:8]
