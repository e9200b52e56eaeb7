"""Rendering chat templates in a child process, which starts when first needed and ends with its parent."""

import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tokend.kernels.errors import BadRequest, TokendError, Unsupported


class _Answer(msgspec.Struct):
    text: str = ""
    refusal: str | None = None  # of these messages
    fault: str | None = None  # of the template


class TemplateRenderer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, source: str, variables: Mapping[str, object], masks: Mapping[str, str]) -> str:
        """`masks` hide characters in the variables. They come through unchanged in the text, and not in errors."""
        try:
            request = msgspec.json.encode({"source": source, "variables": variables, "masks": masks})
        except UnicodeEncodeError:
            raise _broken("it is not UTF-8") from None
        with self._lock:
            if self._worker is None or not self._worker.alive():
                self._worker = _Worker()
            line = self._worker.ask(request)
            if not line.endswith(b"\n"):
                worker, self._worker = self._worker, None
                raise worker.cause_of_death()
        answer = msgspec.json.decode(line, type=_Answer)
        if answer.fault is not None:
            raise _broken(answer.fault)
        if answer.refusal is not None:
            raise BadRequest(f"The model's chat template refuses these `messages`: {unmask(answer.refusal, masks)}")
        return answer.text


def unmask(text: str, masks: Mapping[str, str]) -> str:
    for character, mask in masks.items():
        text = text.replace(mask, character)
    return text


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("template_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that a terminal's Ctrl-C reaches only the daemon
        )
        weakref.finalize(self, _end, self._process)

    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes) -> bytes:
        """A whole line, unless the process died."""
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def cause_of_death(self) -> TokendError:
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return _broken("it took too long")
        return TokendError(f"The process that renders the chat template ended with status {status}. Try again.")


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _broken(cause: str) -> Unsupported:
    return Unsupported(f"The model's chat template is broken ({cause}). Send `text` or `tokens` instead of `messages`.")
