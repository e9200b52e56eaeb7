"""A timeline in the Trace Event format, which Perfetto opens."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from tokend.kernels.errors import IOFailure

_END = b"]\n"


class Trace:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._origin = time.monotonic()
        try:
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise IOFailure(f"cannot write the trace {path}: {error.strerror}; choose another --trace") from None
        self._write(b'[{"name":"thread_name","ph":"M","pid":1,"tid":1,"args":{"name":"engine"}}')

    def span(self, name: str, began: float, ended: float, **details: int) -> None:
        self._event(name, "X", began, dur=round(1e6 * (ended - began)), args=details)

    def request(self, name: str, number: int, began: float, ended: float, **details: int) -> None:
        self._event(name, "b", began, cat="request", id=number, args=details)
        self._event(name, "e", ended, cat="request", id=number)

    def levels(self, name: str, **values: int) -> None:
        self._event(name, "C", time.monotonic(), args=values)

    def close(self) -> None:
        if not self._file.closed:
            with suppress(OSError), self._file:
                self._file.write(_END)

    def _event(self, name: str, phase: str, moment: float, **fields: object) -> None:
        microseconds = max(0, round(1e6 * (moment - self._origin)))
        event = {"name": name, "ph": phase, "ts": microseconds, "pid": 1, "tid": 1, **fields}
        self._write(b",\n" + msgspec.json.encode(event))

    def _write(self, data: bytes) -> None:
        if self._file.closed:
            return
        try:
            if self._file.seekable():  # then it is whole JSON at all times, even if the daemon is killed
                self._file.write(data + _END)
                self._file.seek(-len(_END), os.SEEK_CUR)
            else:
                self._file.write(data)
        except OSError as error:
            logging.getLogger(__name__).warning("the trace %s ends here: %s", self._path, error.strerror)
            self._file.close()
