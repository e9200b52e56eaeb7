"""The order in which requests get their turns."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

from tokend.daemon.engine.request import Priority, Request, Status

Group = tuple[bool, Priority]  # requests that share a limit on how many run at once: by whether they are light


def group_of(request: Request) -> Group:
    return request.turn.light, request.priority


class RequestQueue:
    """A request stands in a line for its session and one for its resource, and is ready at the head of both."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[Request, None]] = {}
        # A heap for each group, the most urgent first.
        self._ready: dict[Group, list[Request]] = {(light, each): [] for each in Priority for light in (True, False)}
        self._paused: dict[Request, None] = {}  # ready, but their sinks were congested
        self._size = 0

    def of_session(self, session: str | None) -> list[Request]:
        return list(self._lines.get(("session", session), ()))

    def join(self, request: Request) -> None:
        self._size += 1
        if request.priority is Priority.INTERACTIVE:
            self._hurry(request)
        for key in _keys(request):
            self._lines.setdefault(key, OrderedDict())[request] = None
        self._offer(request)

    def leave(self, request: Request) -> None:
        self._size -= 1
        self._paused.pop(request, None)
        for key in _keys(request):
            line = self._lines[key]
            was_first = next(iter(line)) is request
            del line[request]
            if not line:
                del self._lines[key]
            elif was_first:
                self._offer(next(iter(line)))
        for ready in self._ready.values():
            if len(ready) > 2 * self._size:  # most of it was cancelled while there was no room to start any
                ready[:] = sorted({each for each in ready if each.status is Status.WAITING})

    def unpause(self) -> None:
        paused, self._paused = self._paused, {}
        for request in paused:
            self._offer(request)

    def take(self, vacancies: Callable[[Group], int]) -> Iterator[Request]:
        """Ready requests, oldest first: of each group, as many as there is room for."""
        for group, ready in self._ready.items():
            if not ready:
                continue
            room = vacancies(group)
            while ready and room > 0:
                request = heapq.heappop(ready)
                if request.status is not Status.WAITING:
                    continue
                if request.sink.congested():
                    self._paused[request] = None
                    continue
                room -= 1
                yield request

    def _offer(self, request: Request) -> None:
        if request.status is Status.WAITING and all(next(iter(self._lines[key])) is request for key in _keys(request)):
            heapq.heappush(self._ready[group_of(request)], request)

    def _hurry(self, request: Request) -> None:
        """Those ahead of it become as urgent, or it would wait on their small share of each tick."""
        for key in _keys(request):
            for ahead in reversed(self._lines.get(key, OrderedDict())):
                if ahead.priority <= request.priority:
                    break
                ahead.priority = request.priority
                self._offer(ahead)


def _keys(request: Request) -> list[Hashable]:
    named = ("session", request.turn.session), ("resource", request.turn.resource)
    return [key for key in named if key[1] is not None]
