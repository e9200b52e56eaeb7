"""Why a request is refused, and how each dialect writes that."""

import re
from collections.abc import Callable, Mapping

from tokend.daemon.link import Disconnected
from tokend.daemon.protocol.commands import JsonObject
from tokend.kernels.errors import TokendError

# By the protocol's codes. Any other is the server's own fault.
_STATUSES = {
    "bad_json": 400,
    "bad_request": 400,
    "context_overflow": 400,
    "out_of_memory": 400,  # the request can never fit, so there is no use in retrying it
    "unsupported": 400,
    "not_found": 404,
    "too_large": 413,
    "shutting_down": 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_QUOTED_NAME = re.compile(r"`([\w.\[\]]+)`")

# What a quoted path begins with, or the whole of an image's.
_FIELD = re.compile(r"(?<=`)(messages\[\d+\](?:\.content\[\d+\](?=`))?|\w+)(?=[`.\[])")


class Refusal(Exception):
    """`param` is the field that it concerns: the first name that the message quotes."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.status, self.code = message, status, code
        self.param = name[1] if status == 400 and (name := _QUOTED_NAME.search(message)) else None


class Overflow(Refusal):
    """Agents compact their history on this error. They know it by each dialect's own words, which must not change."""

    def __init__(self, needed: int, available: int) -> None:
        super().__init__(
            f"This model's maximum context length is {available} tokens. However, your messages resulted in {needed} "
            "tokens. Please reduce the length of the messages.",
            code="context_length_exceeded",
        )
        self.needed, self.available = needed, available


def unsupported(field: str, advice: str = "leave it out") -> Refusal:
    return Refusal(f"`{field}` is not supported; {advice}", code="unsupported_parameter")


def refusal_for(error: Refusal | TokendError, names: Mapping[str, str] | None = None) -> Refusal:
    """`names` gives the request's names for fields that the protocol calls something else."""
    if isinstance(error, Refusal):
        return error
    if error.code == "context_overflow":
        return Overflow(int(error.details["needed"]), int(error.details["available"]))
    if isinstance(error, Disconnected):
        return Refusal(f"{error.message}; send the request again, which starts another", 503, "daemon_lost")
    message = _FIELD.sub(lambda name: (names or {}).get(name[0], name[0]), error.message)
    return Refusal(message, _STATUSES.get(error.code, 500), error.code)


ErrorShape = Callable[[Refusal], JsonObject]


def openai_error(refusal: Refusal) -> JsonObject:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def anthropic_error(refusal: Refusal) -> JsonObject:
    message, status = refusal.message, refusal.status
    if isinstance(refusal, Overflow):
        message = f"prompt is too long: {refusal.needed} tokens > {refusal.available} maximum"
    kind = (_TYPES | {413: "request_too_large"}).get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def llama_cpp_error(refusal: Refusal) -> JsonObject:
    status = refusal.status
    kind = (_TYPES | {500: "server_error", 503: "unavailable_error"}).get(status, "invalid_request_error")
    error = {"code": status, "message": refusal.message, "type": kind}
    if isinstance(refusal, Overflow):
        error |= {"type": "exceed_context_size_error", "n_prompt_tokens": refusal.needed, "n_ctx": refusal.available}
    return {"error": error}


def error_shape(path: str, headers: Mapping[str, str]) -> ErrorShape:
    """The dialect that a request speaks, as far as that can be told without its body."""
    if path.startswith("/v1/messages") or "anthropic-version" in headers:
        return anthropic_error
    return llama_cpp_error if path == "/infill" else openai_error
