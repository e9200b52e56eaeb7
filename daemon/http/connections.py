"""When a connection ends: if its client is too slow, but not while it is still sending a request that was refused."""

import asyncio

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokend.daemon.http import limits


def draining(app: ASGIApp) -> ASGIApp:
    """Sends an early refusal at once, but ends it only after the rest of the body, which is thrown away.

    A client that asked to close the connection, as urllib does, would otherwise see a broken pipe and no cause.
    """

    async def drained(scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def read() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                while unread:
                    await read()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, read, write)

    return drained


class TimedConnection(H11Protocol):
    """uvicorn times only the silence between two requests."""

    _unreceived: asyncio.TimerHandle | None = None  # runs until a request has arrived whole
    _unread: asyncio.TimerHandle | None = None  # runs while the client is not reading

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_request()

    def handle_events(self) -> None:
        super().handle_events()
        self._time_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.loop.call_later(limits.STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._unreceived)
        _cancel(self._unread)

    def shutdown(self) -> None:
        if self.conn.their_state is h11.SEND_BODY or self.flow.write_paused:
            self.transport.abort()
        else:
            super().shutdown()

    def _time_request(self) -> None:
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            _cancel(self._unreceived)
            self._unreceived = None
        elif self._unreceived is None:
            self._unreceived = self.loop.call_later(limits.REQUEST_SECONDS, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
