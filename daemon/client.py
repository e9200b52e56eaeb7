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
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

from tokend.daemon import link
from tokend.daemon.link import SERVE, Disconnected, exception_for
from tokend.daemon.protocol.commands import Cancel, Command
from tokend.daemon.protocol.events import Done, Error, Event, Progress, Ready, Token
from tokend.kernels.errors import TokendError

if TYPE_CHECKING:
    import subprocess

__all__ = ["SERVE", "Client", "Disconnected", "Reply", "exception_for"]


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
    """One connection, which any number of threads may share. Make it with `spawn`, `attach` or `connect`."""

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
            self.ready = link.greeting(self._next_event())
        except BaseException:
            self._hang_up()
            self._lines.close()
            raise
        self._reader = threading.Thread(target=self._read_events, name="tokend-client", daemon=True)
        self._reader.start()

    @classmethod
    def spawn(cls, model: str | os.PathLike[str] | None = None, options: Sequence[str] = ()) -> Self:
        """Start a daemon that lives as long as this client. `options` are those of `tokend serve`."""
        return cls(*link.spawn(model, options))

    @classmethod
    def attach(cls, model: str | os.PathLike[str] | None = None, options: Sequence[str] = ()) -> Self:
        """Join the model's background daemon, which is started with `options` if it is not running."""
        from tokend.daemon.background import open_connection

        return cls(open_connection(None if model is None else os.fspath(model), options))

    @classmethod
    def connect(cls, path: str | os.PathLike[str]) -> Self:
        """Join a daemon that was started with `--listen`."""
        return cls(link.dial(path))

    def submit(self, command: Command) -> Reply:
        """Send a command and return at once. Commands on different sessions run as one batch."""
        with self._sending:
            reply = Reply(self, self._sent + 1)
            line = link.encode_command(command, reply.id)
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
        while (event := link.decode_event(self._next_line())) is None:
            pass
        return event

    def _next_line(self) -> bytes:
        try:
            return self._lines.readline()
        except OSError:
            return b""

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
        id = link.command_id(event)
        with self._state:
            if isinstance(event, Token | Progress):
                self._unfinished[id]._events.put(event)
            else:
                self._unfinished.pop(id)._end(exception_for(event) if isinstance(event, Error) else event)
