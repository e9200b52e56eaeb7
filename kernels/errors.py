"""Errors meant for users, one class per protocol code. They live here because every package raises them."""

from typing import ClassVar


class TokendError(Exception):
    """The message names the field or file and says what to do. `details` become fields of the `error` event."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, **details: int | str) -> None:
        super().__init__(message)
        self.message = message
        self.details = details


class BadJson(TokendError):
    code = "bad_json"


class BadRequest(TokendError):
    code = "bad_request"


class TooLarge(TokendError):
    code = "too_large"


class NotFound(TokendError):
    code = "not_found"


class ContextOverflow(TokendError):
    code = "context_overflow"


class StaleState(TokendError):
    code = "stale_state"


class BadModel(TokendError):
    code = "bad_model"


class BadSnapshot(TokendError):
    code = "bad_snapshot"


class ModelMismatch(TokendError):
    code = "model_mismatch"


class Unsupported(TokendError):
    code = "unsupported"


class OutOfMemory(TokendError):
    code = "out_of_memory"


class IOFailure(TokendError):
    code = "io_error"


class ShuttingDown(TokendError):
    code = "shutting_down"
