"""The way to one model's daemon: starts it when it is needed, and again if it has gone."""

import asyncio
import contextlib
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from lsprotocol.types import MessageType

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.link import Disconnected
from tokend.daemon.lsp.command import DEFAULT_MODEL
from tokend.daemon.lsp.editor import Editor, Report
from tokend.daemon.selection import full_name
from tokend.kernels.errors import IOFailure, TokendError
from tokend.models.progress import Step, observing

_FIRST_PAUSE_SECONDS = 30  # after a failure, doubled for each further one
_LONGEST_PAUSE_SECONDS = 1800
_STARTS_A_MINUTE = 5


class Unavailable(IOFailure):
    """The daemon cannot start, and the user has been told."""


class Connection:
    def __init__(self, editor: Editor, model: str | None, options: Sequence[str], command: Sequence[str] = ()) -> None:
        """To the model's background daemon, or else to `command`, which speaks the protocol on its stdio."""
        self.name = shlex.join(command) or model or DEFAULT_MODEL
        self.error: str | None = None  # why the last start failed
        self._editor, self._model, self._options, self._command = editor, model, options, command
        self._client: AsyncClient | None = None
        self._starting: asyncio.Task[None] | None = None
        self._starts: deque[float] = deque(maxlen=_STARTS_A_MINUTE)
        self._pause, self._paused_until = _FIRST_PAUSE_SECONDS, 0.0
        self._closed = False

    @property
    def state(self) -> Literal["stopped", "starting", "ready", "failed"]:
        if self._starting is not None and not self._starting.done():
            return "starting"
        return "ready" if self.running else "stopped" if self.error is None else "failed"

    @property
    def running(self) -> AsyncClient | None:
        return self._client if self._client is not None and self._client.connected else None

    def start_once(self) -> None:
        """Loads the model ahead of the first request. After `tokend stop`, only a request brings it back."""
        if self._starting is None:
            self._starting = self._editor.start(self._start())

    async def client(self, *, insist: bool = False) -> AsyncClient:
        """After a failure, keystrokes do not try again for a while. What the user asks for can `insist`."""
        if self._closed:
            raise Unavailable("the language server is ending")
        if self.state in ("stopped", "failed") and (insist or time.monotonic() >= self._paused_until):
            self._starting = self._editor.start(self._start())
        return await self.started()

    async def started(self) -> AsyncClient:
        """Waits for a start that is under way, and begins none."""
        if self._starting is not None and not self._starting.done():
            await asyncio.wait([self._starting])
        if self.error is not None or self._client is None:
            raise Unavailable(self.error or "the daemon did not start")
        return self._client

    async def close(self) -> None:
        self._closed = True
        if self._starting is not None:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        if self._client is not None:
            await self._client.close(wait=False)

    async def _start(self) -> None:
        try:
            if self._client is not None:
                gone, self._client = self._client, None
                await gone.close(wait=False)
            if len(self._starts) == _STARTS_A_MINUTE and time.monotonic() - self._starts[0] < 60:
                self._starts.clear()
                raise IOFailure(f"the daemon has ended {_STARTS_A_MINUTE} times in a minute, so it is left for a while")
            with self._editor.progress("Loading the model") as report:
                self._client = await (self._run_command(report) if self._command else self._attach(report))
        except Exception as error:  # whatever it is, the next keystroke must not meet it again
            message = error.message if isinstance(error, TokendError) else f"the daemon did not start: {error!r}"
            if self.error is None:
                self._editor.say(message, MessageType.Error)
            self.error, self._paused_until = message, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._starts.append(time.monotonic())
            self.error, self._pause = None, _FIRST_PAUSE_SECONDS

    async def _attach(self, report: Report) -> AsyncClient:
        loop, told = asyncio.get_running_loop(), bool(self._editor.can("window.work_done_progress"))

        def show(step: Step) -> None:
            nonlocal told
            report(step.label, min(100, int(100 * step.done / step.total)) if step.total else None)
            if not told:
                told = True
                self._editor.say(f"fetching {self.name}; this happens once", MessageType.Info)

        def observe(step: Step) -> None:
            if not step.finished:  # all that is told of a step too short to be worth showing
                loop.call_soon_threadsafe(show, step)

        self.name = full_name(self._model, DEFAULT_MODEL)
        with observing(observe):
            return await AsyncClient.attach(self.name, self._options)

    async def _run_command(self, report: Report) -> AsyncClient:
        loop, last_words = asyncio.get_running_loop(), "it gave no cause"

        def hear(line: str) -> None:
            nonlocal last_words
            last_words = line.removeprefix("tokend: ")
            report(last_words, None)

        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pipe = theirs.fileno()
                process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.PIPE)
            except OSError as error:
                ours.close()
                raise IOFailure(f"cannot run {self._command[0]}: {error.strerror}") from None
        listener = _relay_stderr(process, lambda line: loop.call_soon_threadsafe(hear, line))
        try:
            return await AsyncClient.open(ours, process)
        except Disconnected:
            await asyncio.to_thread(listener.join, 1)  # a child of the command may keep the pipe open
            raise IOFailure(f"`{self.name}` ended as it started: {last_words}") from None


def _relay_stderr(process: subprocess.Popen[bytes], hear: Callable[[str], object]) -> threading.Thread:
    def relay() -> None:
        assert process.stderr is not None
        with process.stderr:
            for line in process.stderr:
                if text := line.decode(errors="replace").strip():
                    hear(text)
                    with contextlib.suppress(OSError):
                        print(text, file=sys.stderr)

    thread = threading.Thread(target=relay, name="tokend-stderr", daemon=True)
    thread.start()
    return thread
