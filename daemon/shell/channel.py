"""Commands and events as plain dictionaries. The typed client would do, but importing it is a third of a warm `ask`."""

import contextlib
import json
import socket
from collections.abc import Callable
from typing import Any

from tokend.kernels.errors import IOFailure, TokendError

Json = dict[str, Any]


class Channel:
    """One thread may send while another waits."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sent = 0
        self._ended: dict[int, Json] = {}
        self.ready = self._next_event()
        if self.ready["event"] == "error":
            raise exception_in(self.ready)

    def send(self, command: Json) -> int:
        """Returns its id, which is its line's number, as that is all that the refusal of an overlong line carries."""
        self._sent += 1
        line = json.dumps({**command, "id": self._sent}, ensure_ascii=False).encode() + b"\n"
        with contextlib.suppress(ConnectionError):  # `wait` finds out why
            self._connection.sendall(line)
        return self._sent

    def wait(self, id: int, on_text: Callable[[str], object] | None = None) -> Json:
        """Returns the command's `done`, or raises its error."""
        while id not in self._ended:
            event = self._next_event()
            if event["event"] in ("done", "error"):
                self._ended[event["id"] or event.get("line") or id] = event  # with neither, the daemon itself failed
            elif on_text and event["event"] == "token":
                on_text(event["text"])
        final = self._ended.pop(id)
        if final["event"] == "error":
            raise exception_in(final)
        return final

    def close(self) -> None:
        self._lines.close()
        self._connection.close()

    def _next_event(self) -> Json:
        with contextlib.suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                event: Json = json.loads(line)
                return event
        raise DaemonLost


class DaemonLost(IOFailure):
    def __init__(self) -> None:
        super().__init__("the daemon went away before it had answered; run the command again to start another")


def exception_in(event: Json) -> TokendError:
    import msgspec

    from tokend.daemon.client import exception_for
    from tokend.daemon.protocol.events import Error

    return exception_for(msgspec.convert(event, Error))
