"""What users are told of an exception, whether or not it was meant for them."""

import os

from tokend.daemon.protocol.events import Error
from tokend.kernels.errors import IOFailure, OutOfMemory, TokendError

_MESSAGE_CHARS = 4000


def explain(failure: BaseException) -> TokendError:
    if isinstance(failure, TokendError):
        return failure
    if isinstance(failure, MemoryError):
        return OutOfMemory("the system has no more memory to give; send less at once, or lower --cache-bytes")
    if isinstance(failure, OSError):
        return IOFailure(str(failure))
    place, frame = "", failure.__traceback__
    while frame:
        place, frame = f" at {os.path.basename(frame.tb_frame.f_code.co_filename)}:{frame.tb_lineno}", frame.tb_next
    return TokendError(f"{type(failure).__name__}{place}: {failure}; this is a bug in tokend, please report it")


def error_event(failure: BaseException) -> Error:
    error = explain(failure)
    # A message may quote a long input, or a file name that is not UTF-8.
    message = error.message.encode(errors="backslashreplace").decode()
    if len(message) > _MESSAGE_CHARS:
        message = f"{message[: _MESSAGE_CHARS // 2]} ... {message[-_MESSAGE_CHARS // 2 :]}"
    needed, available = (
        int(error.details[name]) if name in error.details else None for name in ("needed", "available")
    )
    return Error(id=None, code=error.code, message=message, needed=needed, available=available)
