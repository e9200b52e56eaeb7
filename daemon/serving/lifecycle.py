"""What the connections of one daemon tell its server, and each other."""

from collections.abc import Callable


class Lifecycle:
    def __init__(self, notify: Callable[[], None]) -> None:
        self.notify = notify  # has the server look at its connections again
        self.stopping = False
        self.any_error = False

    def stop(self) -> None:
        """Admit nothing more."""
        if not self.stopping:
            self.stopping = True
            self.notify()
