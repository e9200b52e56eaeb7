"""What users are told of an exception that was not meant for them."""

import os

from tokend.kernels.errors import IOFailure, OutOfMemory, TokendError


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
