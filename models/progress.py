"""The progress of a long step: a bar on a terminal, or calls to whoever observes it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn

from msgspec import Struct

from tokend.models.cancellation import check_cancelled

if TYPE_CHECKING:
    from tqdm import tqdm

_INTERVAL_SECONDS = 0.1
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {remaining}"


class Step(Struct, frozen=True):
    label: str
    done: int
    total: int
    unit: str  # "B" for bytes
    finished: bool  # true once, at the end, even of a step that failed


_observer: ContextVar[Callable[[Step], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Callable[[Step], None]) -> Iterator[None]:
    """Steps that begin in this context are told to `observer`, on the thread that does the work, and not drawn."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def progress(label: str, total: int, unit: str = "B", delay: float = 0.0) -> closing[Bar]:
    """For `with`. Nothing is drawn or told until the step has taken `delay` seconds. The bar is erased at its end."""
    return closing(Bar(label, total, unit, delay))


class Bar:
    def __init__(self, label: str, total: int, unit: str, delay: float) -> None:
        self._label, self.done, self._total, self._unit = label, 0, total, unit
        self._observer = _observer.get()
        self._drawn: tqdm[NoReturn] | None = None
        self._due = time.monotonic() + delay
        self._begun = self._closed = False
        self.on_terminal = self._observer is None and sys.stderr is not None and sys.stderr.isatty()
        self.reach(0)

    def advance(self, count: int) -> None:
        self.reach(self.done + count)

    def reach(self, done: int, total: int | None = None) -> None:
        check_cancelled()
        self.done, self._total = done, max(done, self._total if total is None else total)
        if self._closed or (now := time.monotonic()) < self._due:
            return
        self._begun, self._due = True, now + _INTERVAL_SECONDS
        if self.on_terminal:
            self._draw()
        self._tell()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._drawn is not None:
                self._drawn.close()
            self._tell()

    def _tell(self) -> None:
        if self._observer is not None and self._begun:
            self._observer(Step(self._label, self.done, self._total, self._unit, self._closed))

    def _draw(self) -> None:
        # Not tqdm's own measure, by which it draws nothing on a terminal that gives no size, as a container's may.
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        if self._drawn is None:
            from tqdm import tqdm

            self._drawn = tqdm(
                desc="".join(filter(str.isprintable, self._label)),
                initial=self.done,
                total=self._total,
                unit_scale=self._unit == "B",
                bar_format=_LAYOUT.replace("_fmt}", "_fmt}B") if self._unit == "B" else _LAYOUT,
                leave=False,
                ncols=width,
                nrows=2,
                mininterval=0,
                miniters=0,
            )
        self._drawn.total, self._drawn.ncols = self._total, width
        self._drawn.update(self.done - self._drawn.n)


def size_text(count: int) -> str:
    """In powers of 1,000, as the bar and Hugging Face give sizes."""
    power = next((power for power in range(4) if count < 999.5 * 1000**power), 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
