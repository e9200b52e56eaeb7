"""Finds, starts and stops the background daemons, one for each model.

A daemon has three files in the runtime folder: NAME.sock, NAME.log and NAME.lock. It inherits a lock on the last and
holds it until it dies, so no second one starts while it is loading or leaving, and a crash leaves nothing to clean up.
In the lock file is a line of JSON that says how it was started, and then a line with its pid.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

import msgspec
from xxhash import xxh64_hexdigest

from tokend.daemon.client import SERVE, Client, Disconnected, exception_for
from tokend.daemon.defaults import IDLE_SECONDS
from tokend.daemon.protocol.commands import Shutdown
from tokend.daemon.protocol.events import Error, Ready
from tokend.daemon.selection import Selection, full_name, stored_name
from tokend.kernels.errors import IOFailure, NotFound, TokendError
from tokend.models.cache import cache_path
from tokend.models.stored import locate

if TYPE_CHECKING:
    import subprocess

ERROR_LINE = b'{"event":"error"'

_POLL_SECONDS = 0.01
_START_BYTES = 1 << 20  # of a log, which may grow long
_SOCKET_PATH_BYTES = 103  # macOS's limit; Linux allows four more
_changing_folder = threading.Lock()  # or one thread would "return" to where another had gone


class Launch(msgspec.Struct):
    """How a daemon was started."""

    model: str  # as `tokend models` lists it, or a path
    path: str
    options: list[str]  # flags of `serve`: the configuration file's, then the caller's
    time: float


class Status(msgspec.Struct):
    state: str  # loading, ready or stopping
    pid: int | None
    launch: Launch | None  # None for a daemon that an earlier release started
    ready: Ready | None


def open_connection(model: str | None, options: Sequence[str] = ()) -> socket.socket:
    """A connection to the model's daemon, on which the first event is waiting. `model` is whatever `-m` takes.

    If the daemon has to be started, it gets `options`, which are flags of `tokend serve`, over the configured ones.
    """
    selection = Selection(model)
    name = selection.full_name()
    with _runtime_errors():
        folder = runtime_folder()
        with selection.blaming():
            path = os.path.abspath(locate(name) or _file_in_use(name) or _fetch(name))
        wanted = [*selection.flags(path), *_joined(options)]
        daemon = Daemon(os.path.join(folder, f"{_path_key(path)}-{_version_key(path)}"))
        connection = daemon.dial() or daemon.start(name, path, wanted)
        if wanted and (launch := daemon.launch()):
            last = {word.partition("=")[0]: word for word in wanted}.values()
            if ignored := " ".join(word for word in last if word not in launch.options):
                message = f"the daemon is already running, without {ignored}; `tokend stop` lets it start anew"
                print(f"tokend: {message}", file=sys.stderr)
        return connection


def daemon_lost() -> Disconnected:
    return Disconnected("the daemon went away before it had answered; run the command again to start another")


def stop(model: str | None) -> bool:
    """Stops that model's daemon, or every one. False if none was running."""
    with _runtime_errors():
        stopped = [daemon.stop() for daemon in (daemons() if model is None else _daemons_of(model))]
    return any(stopped)


def daemons(path: str | None = None) -> list[Daemon]:
    """Each that has left files, running or not; with `path`, those of that file, in any version."""
    with _runtime_errors():
        folder, prefix = runtime_folder(), "" if path is None else _path_key(path)
        names = sorted(name for name in os.listdir(folder) if name.startswith(prefix) and name.endswith(".lock"))
    return [Daemon(os.path.join(folder, name.removesuffix(".lock"))) for name in names]


def _daemons_of(model: str) -> list[Daemon]:
    try:
        name = full_name(model)
        path = locate(name)
    except NotFound:  # a daemon may outlive its file
        name = path = os.path.abspath(os.path.expanduser(model))
    named = [daemon for daemon in daemons() if (launch := daemon.launch()) and launch.model == name]
    return named + (daemons(path) if path else [])


def _file_in_use(name: str) -> str | None:
    """A repository's model that was chosen offline is not remembered, but its daemon need not be found by network."""
    launches = (status.launch for daemon in daemons() if (status := daemon.status()))
    return next((one.path for one in launches if one and one.model == name and os.path.exists(one.path)), None)


def _fetch(name: str) -> str:
    """In this process, where the user sees the progress and can interrupt it."""
    from tokend.daemon.log import log_to
    from tokend.models.fetch import resolve_model

    log_to(sys.stderr)
    return os.path.abspath(resolve_model(name))


def _joined(options: Sequence[str]) -> list[str]:
    """One word for each flag, as in `--ctx=64`."""
    words: list[str] = []
    for word in options:
        if words and "=" not in words[-1] and not word.startswith("-"):
            word = f"{words.pop()}={word}"
        words.append(word)
    return words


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
        self.socket_path = f"{stem}.sock"
        self._lock_path = f"{stem}.lock"
        self.log_path = f"{stem}.log"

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

    def start(self, name: str, path: str, options: list[str]) -> socket.socket:
        """Of several callers at once, one starts the daemon and the others wait for it."""
        process = None
        while (connection := self.dial()) is None:
            if process is None:
                with self._lock_if_free() as lock:
                    process = self._spawn(name, path, options, lock) if lock else None
            elif process.poll() is not None:
                if process.returncode:
                    raise self._failure(process.returncode)
                process = None  # it was stopped, or left for idleness, before this caller got through
            time.sleep(_POLL_SECONDS)
        if process is not None and connection.recv(len(ERROR_LINE), socket.MSG_PEEK) != ERROR_LINE:
            # Such as why it runs on the CPU, which nobody would look for in its log.
            remarks = (line for line in _lines(self.log_path) if line.startswith(b"tokend: "))
            sys.stderr.writelines(f"{line.decode(errors='replace')}\n" for line in remarks)
        return connection

    def launch(self) -> Launch | None:
        """Of the last daemon, which may be gone."""
        with contextlib.suppress(IndexError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(_lines(self._lock_path)[0], type=Launch)
        return None

    def status(self) -> Status | None:
        """None if it is not running. It is read from the files, since a connection would put off an idle exit."""
        if not self._running():
            return None
        for line in _lines(self.log_path):
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                ready = msgspec.json.decode(line, type=Ready)
                state = "ready" if os.path.exists(self.socket_path) else "stopping"
                return Status(state, ready.pid, self.launch(), ready)
        pid = next((int(line) for line in _lines(self._lock_path) if line.isdigit()), None)
        return Status("loading", pid, self.launch(), None)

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
        with self._lock_if_free(fcntl.LOCK_SH) as lock:  # shared, so that two who ask do not take each other for it
            return lock is None

    @contextlib.contextmanager
    def _lock_if_free(self, kind: int = fcntl.LOCK_EX) -> Iterator[BinaryIO | None]:
        with open(self._lock_path, "ab", buffering=0, opener=private) as lock:
            try:
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                free = False
            else:
                free = True
            yield lock if free else None

    @contextlib.contextmanager
    def _address(self) -> Iterator[str]:
        """Too long a path is reached from inside its folder."""
        if len(os.fsencode(self.socket_path)) <= _SOCKET_PATH_BYTES:
            yield self.socket_path
        else:
            with _changing_folder, contextlib.chdir(self._folder):
                yield self._socket_name

    def _spawn(self, name: str, path: str, options: list[str], lock: BinaryIO) -> subprocess.Popen[bytes]:
        import subprocess

        fixed = [f"--model={path}", f"--listen={self._socket_name}", f"--cache-dir={cache_path('prompts')}"]
        with open(self.log_path, "wb", opener=private) as log:
            lock.truncate(0)
            launch = Launch(_text(stored_name(path) or name), _text(path), list(map(_text, options)), time.time())
            lock.write(msgspec.json.encode(launch) + b"\n")
            # It keeps nothing of the caller's: no pipe, no terminal, no folder.
            process = subprocess.Popen(
                [*SERVE, *fixed, f"--idle-exit={IDLE_SECONDS}", *options, *_draft_model(options)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env={**os.environ, "TOKEND_CACHE": cache_path()},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        lock.write(b"%d\n" % process.pid)
        threading.Thread(target=process.wait, daemon=True).start()  # a caller that outlives it gets no zombie
        return process

    def _failure(self, status: int) -> TokendError:
        lines = _lines(self.log_path)
        for line in lines:
            if line.startswith(ERROR_LINE):
                return exception_for(msgspec.json.decode(line, type=Error))
        last_words = f": {lines[-1].decode(errors='replace')}" if lines else ""
        return IOFailure(f"the daemon ended with status {status} as it started{last_words} (see {self.log_path})")


def private(path: str, flags: int) -> int:
    """An `opener` that creates files for their owner alone."""
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IOFailure(f"cannot reach the background daemon: {error}") from None


def _draft_model(options: list[str]) -> list[str]:
    """Its file, which the daemon could not find from its own folder, nor fetch in the user's sight."""
    named = [word.partition("=")[2] for word in options if word.startswith("--draft-model=")]
    return [f"--draft-model={_fetch(full_name(name))}" for name in named[-1:]]


def _lines(path: str) -> list[bytes]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read(_START_BYTES).splitlines()
    return []


def _text(name: str) -> str:
    """JSON cannot hold a file name that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _path_key(path: str) -> str:
    """The same for every way of writing one path."""
    return xxh64_hexdigest(os.fsencode(os.path.realpath(path)))


def _version_key(path: str) -> str:
    """A file that was replaced is another model."""
    status = os.stat(path)
    return xxh64_hexdigest(f"{status.st_size} {status.st_mtime_ns}".encode())[:8]
