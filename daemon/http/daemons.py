"""Which model a request gets, and the connections to those models' background daemons."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http import limits
from tokend.daemon.http.errors import Refusal
from tokend.daemon.selection import Available, available_models, find_available
from tokend.kernels.errors import NotFound

# A daemon with a client never leaves for idleness, so a connection that no request has used for this long is closed.
LINGER_SECONDS = 5.0


class Daemon:
    """One model's daemon. All requests share one connection, which is made, or made again, when one needs it."""

    def __init__(self, path: str, options: Sequence[str]) -> None:
        self.context: int | None = None  # as it was when last attached
        self._path, self._options = path, options
        self._attaching: asyncio.Task[AsyncClient] | None = None
        self._num_users = 0
        self._num_spare_lanes = limits.SPARE_LANES
        self._linger: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def attached(self) -> AsyncIterator[AsyncClient]:
        if self._linger is not None:
            self._linger.cancel()
        if self._attaching is None or (self._attaching.done() and not self._client()):
            self._attaching = asyncio.create_task(self._attach())
        self._num_users += 1
        try:
            yield await asyncio.shield(self._attaching)  # other requests may be waiting for it too
        finally:
            self._num_users -= 1
            if not self._num_users:
                self._linger = asyncio.create_task(self._detach_later())

    @contextmanager
    def lanes(self, num_choices: int) -> Iterator[int]:
        """How many of a request's choices may run at once. It never waits for another request's."""
        borrowed = min(max(num_choices - 1, 0), limits.CHOICES_AT_ONCE - 1, self._num_spare_lanes)
        self._num_spare_lanes -= borrowed
        try:
            yield 1 + borrowed
        finally:
            self._num_spare_lanes += borrowed

    def _client(self) -> AsyncClient | None:
        task = self._attaching
        client = task.result() if task is not None and task.done() and not task.exception() else None
        return client if client is not None and client.connected else None

    async def _attach(self) -> AsyncClient:
        if not os.path.isfile(self._path):  # or its name might be taken for something to download
            raise Refusal("the model's file is no longer on this machine", 404, "model_not_found")
        client = await AsyncClient.attach(self._path, self._options)
        if {"announce", "embed", "rerank"}.isdisjoint(client.ready.features):
            await client.close()
            raise Refusal("the model's daemon is of an older version; `tokend stop` lets it start anew", 503)
        self.context = client.ready.model.context
        return client

    async def _detach_later(self) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        assert self._attaching is not None
        await asyncio.wait([self._attaching])
        if client := self._client():
            await client.close(wait=False)


class Models:
    """With `only`, that model is served whatever a request names. Otherwise, any that is already on the machine."""

    def __init__(self, only: Available | None, options: Sequence[str]) -> None:
        self.only, self._options = only, options
        self._daemons: dict[str, Daemon] = {}  # by path, so no more than there are models

    async def all(self) -> list[Available]:
        return [self.only] if self.only else await asyncio.to_thread(available_models)

    async def find(self, name: str | None) -> Available:
        try:
            return self.only or await asyncio.to_thread(find_available, name or None)
        except NotFound as error:
            raise Refusal(error.message, 404, "model_not_found") from None

    def daemon(self, model: Available) -> Daemon:
        if model.path not in self._daemons:
            self._daemons[model.path] = Daemon(model.path, self._options)
        return self._daemons[model.path]
