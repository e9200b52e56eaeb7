"""One request that generates: runs its commands on a daemon, and writes the answer as it comes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import lru_cache
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokend.daemon.async_client import AsyncClient, AsyncReply
from tokend.daemon.http.answers import COMMENT, Answer, Choice, data_event, named_event
from tokend.daemon.http.bodies import Body
from tokend.daemon.http.daemons import Daemon
from tokend.daemon.http.errors import ErrorShape, Refusal, refusal_for
from tokend.daemon.http.submission import check_later_prompts, choose_calls_or_formats, submit
from tokend.daemon.link import Disconnected
from tokend.daemon.protocol.events import Progress, encode_line
from tokend.kernels.errors import TokendError

log = logging.getLogger(__name__)

Translate = Callable[[AsyncClient], Awaitable[Answer]]

HEARTBEAT_SECONDS = 2.0
# A heartbeat commits the answer to status 200. So while a model loads or a request waits for its turn, and the daemon
# may still refuse it, the first one comes much later.
PATIENCE_SECONDS = 30.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_JSON_HEADERS = [(b"content-type", b"application/json")]


class Exchange(Response):
    """Nothing is written until there is a first token or a heartbeat is due, so an early error has its real status."""

    def __init__(
        self, daemon: Daemon, translate: Translate, body: Body, shape: ErrorShape, stopping: asyncio.Future[None]
    ) -> None:
        self._daemon, self._translate, self._stream, self._names = daemon, translate, body.stream, body.names
        self._shape, self._stopping = shape, stopping
        self._answer: Answer | None = None
        self._accepted = self._started = False
        self._held = b""  # events that wait for the first write
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        work, disconnect = asyncio.create_task(self._work()), asyncio.ensure_future(receive())
        ends: list[asyncio.Future[Any]] = [work, disconnect, self._stopping]
        try:
            while not any(end.done() for end in ends):
                quiet = time.monotonic() - self._last_write
                if quiet >= (HEARTBEAT_SECONDS if self._accepted or self._started else PATIENCE_SECONDS):
                    await self._write(self._heartbeat())
                else:
                    wait = HEARTBEAT_SECONDS - quiet % HEARTBEAT_SECONDS
                    await asyncio.wait(ends, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                await self._finish(work.result())
            elif not disconnect.done():
                work.cancel()
                await self._fail(Refusal("the server is stopping", 503, "shutting_down"))
        except (Refusal, TokendError) as error:
            await self._fail(refusal_for(error, self._names))
        finally:
            work.cancel()  # which cancels its commands
            disconnect.cancel()

    async def _work(self) -> Answer:
        try:
            return await self._attempt()
        except Disconnected:
            if self._accepted:
                raise
            return await self._attempt()  # the daemon had died unnoticed, or was just leaving

    async def _attempt(self) -> Answer:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(self._daemon.attached())
            answer = self._answer = await self._translate(client)
            await choose_calls_or_formats(answer, client, self._note_acceptance)
            num_lanes = stack.enter_context(self._daemon.lanes(len(answer.choices)))
            await check_later_prompts(answer, num_lanes, client)
            first, later = answer.choices[:num_lanes], iter(answer.choices[num_lanes:])
            replies = await submit(answer, first, client, stack)
            self._note_acceptance()
            self._held = answer.opening()

            async def run_lane(choice: Choice, reply: AsyncReply) -> None:
                await self._relay(answer, choice, reply)
                for following in later:  # which the lanes share
                    await self._relay(answer, following, *await submit(answer, [following], client, stack))

            lanes = [asyncio.create_task(run_lane(*pair)) for pair in zip(first, replies, strict=True)]
            for lane in lanes:
                stack.callback(lane.cancel)
            await asyncio.gather(*lanes)
        return answer

    def _note_acceptance(self) -> None:
        self._accepted = True

    async def _relay(self, answer: Answer, choice: Choice, reply: AsyncReply) -> None:
        async for event in reply.events():
            if isinstance(event, Progress):
                choice.admit(event)
                self._held += answer.admitted(choice)
            elif not choice.wants_no_more:
                calls = choice.add(event)
                events = answer.piece(choice, event)
                for piece in calls:
                    events += answer.call_piece(choice, piece)
                if self._stream and (events or not self._started):
                    await self._write(events)
                if choice.wants_no_more:
                    await reply.cancel()
        choice.done = await reply.result()
        if tools := choice.done.unenforced_tools:
            answer.warn(f"the schemas of these tools could not be enforced: {', '.join(tools)}")
        events = b"".join(answer.call_piece(choice, piece) for piece in choice.unsent_calls())
        if (unsent := choice.unsent_text()).content or unsent.reasoning:
            events += answer.piece(choice, unsent)
        events += answer.ending(choice)
        if self._stream:
            await self._write(events)

    def _heartbeat(self) -> bytes:
        if not self._stream:
            return b" "  # JSON may begin with whitespace
        return self._answer.heartbeat() if self._answer and self._accepted else COMMENT

    async def _finish(self, answer: Answer) -> None:
        for warning in answer.warnings:
            _log_once(warning)
        closing = answer.closing()
        if self._stream:
            await self._write(closing, more=False)
        else:
            await self._write_json(answer.whole())

    async def _fail(self, refusal: Refusal) -> None:
        if refusal.status >= 500:
            log.error(refusal.message)
        error = self._shape(refusal)
        if not self._started:
            await self._write_json(error, refusal.status)
        elif not self._stream:
            # Too late for a status. The body is left unfinished, so that no client takes it for an answer.
            await self._write(encode_line(error))
        elif self._answer is not None:
            await self._write(self._answer.failure(refusal, error), more=False)
        else:
            await self._write((named_event if "type" in error else data_event)(error), more=False)

    async def _write_json(self, value: object, status: int = 200) -> None:
        body = encode_line(value)
        if not self._started:
            self._started = True
            headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(body))]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def _write(self, data: bytes, more: bool = True) -> None:
        """Waits while the client is not reading, until the server gives up on it."""
        self._last_write = time.monotonic()
        if self._stream:
            data, self._held = self._held + data, b""
        if not self._started:
            self._started = True
            headers = _STREAM_HEADERS if self._stream else _JSON_HEADERS
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


@lru_cache(maxsize=64)
def _log_once(warning: str) -> None:
    """An agent sends the same fields with every request."""
    log.warning(warning)
