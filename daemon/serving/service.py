"""What the clients of one daemon share."""

import queue
import threading
from collections.abc import Callable

from tokend.daemon.dispatch.translator import Translator
from tokend.daemon.engine.engine import Engine
from tokend.daemon.protocol.events import Error, Ready
from tokend.daemon.serving.daemon_io import Log


class Service:
    def __init__(
        self, engine: Engine, translator: Translator, ready: Ready, log: Log, notify: Callable[[], None]
    ) -> None:
        self.engine = engine
        self.translator = translator
        self.ready = ready
        self.notify = notify  # has the server look at its clients again
        self.stopping = False
        self.any_error = False
        self._log = log
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._do_chores, name="chores", daemon=True).start()

    def stop(self) -> None:
        """Admit nothing more."""
        if not self.stopping:
            self.stopping = True
            self.notify()

    def note_error(self, event: Error, line: int) -> None:
        self.any_error = True
        who = f"line {line}" if event.id is None else f"line {line}, id {event.id}"
        self._log.write(f"{who}: {event.code}: {event.message}")
        self.engine.halt()
        if self.engine.halted:
            self.stop()

    def later(self, chore: Callable[[], None]) -> None:
        """For slow work that must hold up neither the engine nor a client's next `cancel`."""
        self._chores.put(chore)

    def _do_chores(self) -> None:
        while True:
            self._chores.get()()
