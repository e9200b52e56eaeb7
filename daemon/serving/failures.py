"""Turns exceptions into `error` events."""

from tokend.daemon.faults import explain
from tokend.daemon.protocol.events import Error

_MESSAGE_CHARS = 4000


def error_event(failure: BaseException, id: int | str | None = None, line: int | None = None) -> Error:
    error = explain(failure)
    # A message may quote a long input, or a file name that is not UTF-8.
    message = error.message.encode(errors="backslashreplace").decode()
    if len(message) > _MESSAGE_CHARS:
        message = f"{message[: _MESSAGE_CHARS // 2]} ... {message[-_MESSAGE_CHARS // 2 :]}"
    needed, available = (
        int(error.details[name]) if name in error.details else None for name in ("needed", "available")
    )
    return Error(id=id, line=line, code=error.code, message=message, needed=needed, available=available)
