"""The client for asyncio, with the commands and events of the blocking one.

    async with await AsyncClient.attach("model.gguf") as client:
        async for token in client.submit(Generate(text="Once upon a time")):
            print(token.text, end="")

Cancelling a task cancels the commands that it submitted, and the one that it is waiting for.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from tokend.daemon import link
from tokend.daemon.link import Disconnected
from tokend.daemon.protocol.commands import Cancel, Command
from tokend.daemon.protocol.events import Done, Error, Event, Progress, Ready, Token
from tokend.kernels.errors import TokendError
from tokend.models.cancellation import Cancelled, cancellation_check


class AsyncReply:
    """One command's answer, as it arrives. Leaving it as a context manager cancels the command if it is unfinished."""

    def __init__(self, client: AsyncClient, id: int) -> None:
        self.id = id
        self._client = client
        self._events: deque[Token | Progress] = deque()
        self._outcome: Done | TokendError
        self._arrived = asyncio.Event()
        self._ended = asyncio.Event()
        self._abandoned = False

    async def __aiter__(self) -> AsyncIterator[Token]:
        """Each token once. If the command fails, this raises, and the tokens before are void."""
        async for event in self.events():
            if isinstance(event, Token):
                yield event

    async def events(self) -> AsyncIterator[Token | Progress]:
        """As iterating, with the progress events of a prefill that asked for them."""
        while self._events or not self._ended.is_set():
            if self._events:
                yield self._events.popleft()
            else:
                self._arrived.clear()
                await self._wait_for(self._arrived)
        await self.result()

    async def result(self) -> Done:
        await self._wait_for(self._ended)
        if isinstance(self._outcome, TokendError):
            raise self._outcome
        return self._outcome

    def __await__(self) -> Generator[Any, None, Done]:
        return self.result().__await__()

    async def cancel(self) -> bool:
        """False if it had already ended. Otherwise its result has `finish == "cancelled"`."""
        return not self._ended.is_set() and bool((await self._client._send(Cancel(target=self.id))).found)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._abandon()

    async def _wait_for(self, event: asyncio.Event) -> None:
        try:
            await event.wait()
        except asyncio.CancelledError:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Cancels without waiting, which a task that is being cancelled must not do."""
        if not (self._ended.is_set() or self._abandoned):
            self._abandoned = True
            self._client._send(Cancel(target=self.id))

    def _add(self, event: Token | Progress) -> None:
        self._events.append(event)
        self._arrived.set()

    def _end(self, outcome: Done | TokendError) -> None:
        self._outcome = outcome
        self._ended.set()
        self._arrived.set()


class AsyncClient:
    """One connection, which any number of tasks may share. Make it with `spawn`, `attach` or `connect`."""

    ready: Ready
    _reading: asyncio.Task[None]

    def __init__(
        self, lines: asyncio.StreamReader, writer: asyncio.StreamWriter, process: subprocess.Popen[bytes] | None
    ) -> None:
        self._lines = lines
        self._writer = writer
        self._process = process
        self._sent = 0
        self._unfinished: dict[int | str | None, AsyncReply] = {}
        self._submitted: WeakKeyDictionary[asyncio.Task[Any], WeakSet[AsyncReply]] = WeakKeyDictionary()
        self._gone: str | None = None  # why

    @classmethod
    async def open(cls, connection: socket.socket, process: subprocess.Popen[bytes] | None = None) -> Self:
        """Takes over both, and waits for the model to load."""
        client = None
        try:
            client = cls(*await asyncio.open_unix_connection(sock=connection, limit=sys.maxsize), process)
            client.ready = link.greeting(await client._next_event())
        except BaseException:
            await (_end(process) if client is None else client._hang_up())
            raise
        client._reading = asyncio.create_task(client._read_events(), name="tokend-client")
        return client

    @classmethod
    async def spawn(cls, model: str | os.PathLike[str] | None = None, options: Sequence[str] = ()) -> Self:
        """Start a daemon that lives as long as this client. `options` are those of `tokend serve`."""
        return await cls.open(*link.spawn(model, options))

    @classmethod
    async def attach(cls, model: str | os.PathLike[str] | None = None, options: Sequence[str] = ()) -> Self:
        """Join the model's background daemon, which is started with `options` if it is not running."""
        from tokend.daemon.background import open_connection

        name = None if model is None else os.fspath(model)
        return await cls.open(await _connection_from(lambda: open_connection(name, options)))

    @classmethod
    async def connect(cls, path: str | os.PathLike[str]) -> Self:
        """Join a daemon that was started with `--listen`."""
        return await cls.open(await _connection_from(lambda: link.dial(path)))

    @property
    def connected(self) -> bool:
        return self._gone is None

    def submit(self, command: Command) -> AsyncReply:
        """Send a command and return at once. Commands on different sessions run as one batch."""
        if self._gone is not None:
            raise Disconnected(self._gone)
        reply = self._send(command)
        if (task := asyncio.current_task()) is not None:
            if task not in self._submitted:
                task.add_done_callback(self._abandon_if_cancelled)
            self._submitted.setdefault(task, WeakSet()).add(reply)
        return reply

    async def call(self, command: Command) -> Done:
        """Send a command and wait for its end."""
        return await self.submit(command)

    async def close(self, *, wait: bool = True) -> None:
        """Disconnect, and end a spawned daemon. Unfinished commands are waited for, or else abandoned."""
        self._gone = self._gone or "the client is closed"
        try:
            if wait:
                while self._unfinished:  # which a `cancel` may still add to
                    for reply in list(self._unfinished.values()):
                        await reply._ended.wait()
                if self._process is not None:  # the end of its input lets it finish writing its disk cache
                    with contextlib.suppress(OSError):
                        self._writer.write_eof()
                    await asyncio.to_thread(self._process.wait)
        finally:
            await self._hang_up()
            await asyncio.wait([self._reading])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await self.close(wait=failure is None)

    def _send(self, command: Command) -> AsyncReply:
        line = link.encode_command(command, self._sent + 1)
        self._sent += 1
        reply = self._unfinished[self._sent] = AsyncReply(self, self._sent)
        if not self._writer.is_closing():  # else the reader is about to see that too, and ends the reply
            self._writer.write(line)
        return reply

    def _abandon_if_cancelled(self, task: asyncio.Task[Any]) -> None:
        replies = self._submitted.pop(task)
        if task.cancelled():
            for reply in sorted(replies, key=lambda reply: -reply.id):  # so that none starts when the one ahead ends
                reply._abandon()

    async def _hang_up(self) -> None:
        self._writer.transport.abort()
        await _end(self._process)

    async def _next_event(self) -> Event:
        while True:
            try:
                line = await self._lines.readline()
            except OSError:
                line = b""
            if (event := link.decode_event(line)) is not None:
                return event

    async def _read_events(self) -> None:
        try:
            while True:
                self._deliver(await self._next_event())
        except TokendError as error:
            self._gone = self._gone or error.message
        finally:
            self._gone = self._gone or "the event loop is ending"
            for reply in self._unfinished.values():
                reply._end(Disconnected(self._gone))
            self._unfinished.clear()
            self._writer.transport.abort()

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Ready):
            return
        id = link.command_id(event)
        if isinstance(event, Token | Progress):
            self._unfinished[id]._add(event)
        else:
            self._unfinished.pop(id)._end(link.exception_for(event) if isinstance(event, Error) else event)


async def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        process.terminate()
        await asyncio.to_thread(process.wait)


async def _connection_from(connect: Callable[[], socket.socket]) -> socket.socket:
    """Not `asyncio.to_thread`: that would go on with a download when cancelled, and hold up the program's exit."""
    unwanted = threading.Event()
    future: Future[socket.socket] = Future()
    future.set_running_or_notify_cancel()

    def check() -> None:
        if unwanted.is_set():
            raise Cancelled

    def run() -> None:
        cancellation_check.set(check)
        try:
            future.set_result(connect())
        except BaseException as error:
            future.set_exception(error)

    def discard(_: object) -> None:
        if future.exception() is None:
            future.result().close()

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        unwanted.set()
        future.add_done_callback(discard)
        raise
