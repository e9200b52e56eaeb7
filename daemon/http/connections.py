"""Drops clients that are too slow. uvicorn times only the silence between two requests."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokend.daemon.http import limits


class TimedConnection(H11Protocol):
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
