"""The engine's public face. Only `run` blocks; the rest may be called from any thread."""

from tokend.daemon.engine.requests import Request
from tokend.daemon.engine.settings import Settings
from tokend.kernels.backend import Backend
from tokend.models.load import Model
from tokend.models.text.tokenizer import Tokenizer


class Engine:
    context: int  # the most tokens that one session may hold

    def __init__(self, model: Model, tokenizer: Tokenizer, backend: Backend, settings: Settings) -> None:
        """Raises a TokendError if the settings cannot work."""
        raise NotImplementedError

    def submit(self, request: Request) -> None:
        """Queue a request. Its listener hears exactly one `finished` or `failed`, on the engine's thread."""
        raise NotImplementedError

    def cancel(self, request: Request) -> bool:
        """Whether the request was still unfinished."""
        raise NotImplementedError

    def halt(self) -> None:
        """For `fail_fast`, after an error found outside the engine: refuse whatever is submitted from now on."""
        raise NotImplementedError

    @property
    def halted(self) -> bool:
        """Whether an error has ended a `fail_fast` run."""
        raise NotImplementedError

    def stats(self) -> dict[str, object]:
        """Plain JSON values, at once, even in the middle of a step."""
        raise NotImplementedError

    def wake(self) -> None:
        """A listener is no longer congested."""
        raise NotImplementedError

    def drain(self) -> None:
        """Refuse what is submitted from now on, and let `run` return when the rest has finished."""
        raise NotImplementedError

    def run(self) -> None:
        """Serve on this thread until drained."""
        raise NotImplementedError
