"""A typed client for the daemon. Commands and events are the protocol's own types.

    with Client.spawn("model.gguf") as client:
        for token in client.submit(Generate(text="Once upon a time")):
            print(token.text, end="")

Every `tokend ask` imports this module, so it imports little, and no numpy.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self, get_args

import msgspec

from tokend.daemon.protocol.commands import Cancel, Command
from tokend.daemon.protocol.events import PROTOCOL, Done, Error, Event, Progress, Ready, Token
from tokend.kernels.errors import IOFailure, TokendError, Unsupported

if TYPE_CHECKING:
    import subprocess

SERVE = (sys.executable, "-P", "-m", "tokend.daemon", "serve")

_decode_event = msgspec.json.Decoder(Event).decode
_KNOWN_EVENTS = {kind.__struct_config__.tag for kind in get_args(Event)}


class _AnyEvent(msgspec.Struct):
    event: str


class Disconnected(IOFailure):
    """The daemon has gone, or the client was closed."""


def exception_for(event: Error) -> TokendError:
    """An instance of the class in `kernels.errors` that has the event's code."""
    kind = next((kind for kind in TokendError.__subclasses__() if kind.code == event.code), TokendError)
    details = {"needed": event.needed, "available": event.available}
    return kind(event.message, **{name: value for name, value in details.items() if value is not None})


class Reply:
    """One command's answer, as it arrives. Leaving it as a context manager cancels the command if it is unfinished."""

    def __init__(self, client: Client, id: int) -> None:
        self.id = id
        self._client = client
        self._events: queue.SimpleQueue[Token | Progress | None] = queue.SimpleQueue()
        self._outcome: Done | TokendError
        self._ended = threading.Event()

    def __iter__(self) -> Iterator[Token]:
        """Each token once. If the command fails, this raises, and the tokens before are void."""
        return (event for event in self.events() if isinstance(event, Token))

    def events(self) -> Iterator[Token | Progress]:
        """As iterating, with the progress events of a prefill that asked for them."""
        while (event := self._events.get()) is not None:
            yield event
        self._events.put(None)  # for whoever iterates next
        self.result()

    def result(self, timeout: float | None = None) -> Done:
        """Wait for the end. After a TimeoutError the command is still running."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"command {self.id} did not end within {timeout} s")
        if isinstance(self._outcome, TokendError):
            raise self._outcome
        return self._outcome

    def cancel(self) -> bool:
        """False if it had already ended. Otherwise its result has `finish == "cancelled"`."""
        return not self._ended.is_set() and bool(self._client.call(Cancel(target=self.id)).found)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Disconnected):
            self.cancel()

    def _end(self, outcome: Done | TokendError) -> None:
        self._outcome = outcome
        self._ended.set()
        self._events.put(None)


class Client:
    """One connection, which any number of threads may share. Make it with `spawn` or `connect`."""

    def __init__(self, connection: socket.socket, process: subprocess.Popen[bytes] | None = None) -> None:
        """Takes over both, and waits for the model to load."""
        self._connection = connection
        self._process = process
        self._lines = connection.makefile("rb")
        # Two locks, as a sender may block on a busy daemon, which then needs its events read.
        self._sending = threading.Lock()
        self._sent = 0
        self._state = threading.Lock()
        self._unfinished: dict[int | str | None, Reply] = {}
        self._gone: str | None = None  # why
        try:
            self.ready = self._read_greeting()
        except BaseException:
            self._hang_up()
            self._lines.close()
            raise
        self._reader = threading.Thread(target=self._read_events, name="tokend-client", daemon=True)
        self._reader.start()

    @classmethod
    def spawn(cls, model: str | os.PathLike[str] | None = None, options: Sequence[str] = ()) -> Self:
        """Start a daemon that lives as long as this client. `options` are those of `tokend serve`."""
        import subprocess

        command = [*SERVE, *options] if model is None else [*SERVE, f"--model={os.fspath(model)}", *options]
        ours, theirs = socket.socketpair()
        with theirs:
            return cls(ours, subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno()))

    @classmethod
    def connect(cls, path: str | os.PathLike[str]) -> Self:
        """Join a daemon that was started with `--listen`."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(os.fspath(path))
        except OSError as error:
            connection.close()
            raise Disconnected(f"no daemon answers at {path} ({error}); start `tokend serve --listen`") from None
        return cls(connection)

    def submit(self, command: Command) -> Reply:
        """Send a command and return at once. Commands on different sessions run as one batch."""
        if command.id is not None:
            raise ValueError("leave `id` out: the client numbers its commands")
        with self._sending:
            # The id is the line's number, which is all that the daemon can give for a line that it cannot read.
            reply = Reply(self, self._sent + 1)
            line = msgspec.json.encode(msgspec.structs.replace(command, id=reply.id)) + b"\n"
            with self._state:
                if self._gone is not None:
                    raise Disconnected(self._gone)
                self._unfinished[reply.id] = reply
            self._sent += 1
            with contextlib.suppress(OSError):  # the reader sees it too, and ends the reply
                self._connection.sendall(line)
        return reply

    def call(self, command: Command) -> Done:
        """Send a command and wait for its end."""
        return self.submit(command).result()

    def close(self, *, wait: bool = True) -> None:
        """Disconnect, and end a spawned daemon. Unfinished commands are waited for, or else abandoned."""
        with self._state:
            self._gone = self._gone or "the client is closed"
            unfinished = list(self._unfinished.values())
        try:
            if wait:
                for reply in unfinished:
                    reply._ended.wait()
                if self._process is not None:  # the end of its input lets it finish writing its disk cache
                    with contextlib.suppress(OSError):
                        self._connection.shutdown(socket.SHUT_WR)
                    self._process.wait()
        finally:
            self._hang_up()
            self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.close(wait=failure is None)

    def _hang_up(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.wait()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _next_event(self) -> Event:
        """Skips the kinds of event that a later daemon may add."""
        while (line := self._next_line()).endswith(b"\n"):
            try:
                event: Event = _decode_event(line)
                return event
            except msgspec.DecodeError as error:
                if not _is_unknown_event(line):
                    raise Unsupported(
                        f"the daemon sent a line that is not an event of protocol {PROTOCOL}: {error}"
                    ) from None
        raise Disconnected("the daemon closed the connection")

    def _next_line(self) -> bytes:
        try:
            return self._lines.readline()
        except OSError:
            return b""

    def _read_greeting(self) -> Ready:
        event = self._next_event()
        if isinstance(event, Error):
            raise exception_for(event)
        if not isinstance(event, Ready) or event.protocol != PROTOCOL:
            raise Unsupported(f"the daemon does not speak protocol {PROTOCOL}; use a client of its own version")
        return event

    def _read_events(self) -> None:
        try:
            while True:
                self._deliver(self._next_event())
        except TokendError as error:
            with self._state:
                self._gone = self._gone or error.message
                for reply in self._unfinished.values():
                    reply._end(Disconnected(self._gone))
                self._unfinished.clear()
        finally:
            self._lines.close()

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Ready):
            return
        id = event.line if event.id is None else event.id
        if id is None and isinstance(event, Error):  # about no command: the daemon is giving up
            raise exception_for(event)
        with self._state:
            if isinstance(event, Token | Progress):
                self._unfinished[id]._events.put(event)
            else:
                self._unfinished.pop(id)._end(exception_for(event) if isinstance(event, Error) else event)


def _is_unknown_event(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_AnyEvent).event not in _KNOWN_EVENTS
    except msgspec.DecodeError:
        return False
