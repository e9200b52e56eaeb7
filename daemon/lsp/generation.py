"""One answer of the model. It outlives the request that began it, since the user may type along it."""

import asyncio
import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.protocol.commands import Generate, Infill
from tokend.kernels.errors import TokendError

# At a keystroke an editor cancels its request, and only then sends the next, which may want the same answer.
_GRACE_SECONDS = 0.25


class Generation:
    def __init__(self, client: AsyncClient, command: Generate) -> None:
        assert command.infill is not None
        self.infill, self.block = command.infill, command.max_lines != 1
        self.text = ""
        self.finish: str | None = None
        self.error: TokendError | None = None
        self._changed = asyncio.Event()
        self._readers = 0
        self._giving_up: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(client, command))

    def after(self, infill: Infill) -> str | None:
        """What is left of the text, if the user has only typed its beginning since."""
        typed, whole = infill.typed, self.infill.typed + self.text
        along = replace(self.infill, typed=typed) == infill and typed.startswith(self.infill.typed)
        return whole[len(typed) :] if along and whole.startswith(typed) else None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The model stops soon after its last reader has left."""
        self._readers += 1
        if self._giving_up is not None:
            self._giving_up.cancel()
        try:
            yield
        finally:
            self._readers -= 1
            if not self._readers and self.finish is None:
                self._giving_up = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.cancel)

    async def changed(self) -> None:
        await self._changed.wait()

    def cancel(self) -> None:
        self.task.cancel()
        self._end("cancelled")

    async def _run(self, client: AsyncClient, command: Generate) -> None:
        try:
            reply = client.submit(command)
            async for token in reply:
                self.text += token.text.replace("\r", "")
                self._wake()
            self._end((await reply).finish or "eos")
        except TokendError as error:
            self.text, self.error = "", error
        finally:
            self._end("cancelled")

    def _end(self, finish: str) -> None:
        self.finish = self.finish or finish
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
