"""Wraps the client, so that a command survives its background daemon's leaving."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from msgspec.structs import replace

from tokend.daemon.client import Client, Disconnected
from tokend.daemon.protocol.commands import Command, Generate
from tokend.daemon.protocol.events import Done, Progress, Ready, Token
from tokend.daemon.shell.advice import about_images
from tokend.daemon.shell.questions import has_images, text_in
from tokend.kernels.errors import ShuttingDown, TokendError

BAR_DELAY_SECONDS = 0.5

_RETRIES = 3  # with a new daemon, when the last one left
_LONG_CHARS = 500  # no shorter input fills more than a few batches, so a bar for it would show nothing


class ReconnectingClient:
    """Connects when it is first used, and again whenever the daemon has left."""

    def __init__(self, model: str | None, options: Sequence[str]) -> None:
        self.model, self.options = model, options
        self._client: Client | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hang_up()

    def connect(self) -> Client:
        """The connection that it has, or else a new one."""
        if self._client is None:
            self._client = Client.attach(self.model, self.options)
        return self._client

    @property
    def ready(self) -> Ready:
        return self.connect().ready

    def hang_up(self) -> None:
        """The daemon cancels whatever is unfinished."""
        client, self._client = self._client, None
        if client is not None:
            client.close(wait=False)

    def take_over(self, other: "ReconnectingClient") -> None:
        """Goes on with the other's model and connection."""
        self.model, self._client, other._client = other.model, other._client, self._client

    def expect_images(self) -> None:
        from tokend.daemon.shell.encoder_download import download_encoder

        if "images" in self.ready.features:
            download_encoder(self.model)

    def call(self, command: Command, on_progress: Callable[[Progress], None] = lambda _: None) -> Done:
        return self._run(command, lambda event: on_progress(event) if isinstance(event, Progress) else None)

    def stream(self, command: Generate, on_token: Callable[[Token], None], *, resumes: bool) -> Done:
        """Shows a bar on a terminal while a long input is read."""
        messages = command.messages or ()
        length = len(command.text or "") + sum(len(text_in(each)) for each in messages)
        if shows_image := any(map(has_images, messages)):
            self.expect_images()
        if (length < _LONG_CHARS and not shows_image) or not sys.stderr.isatty():
            return self._run(command, lambda event: on_token(event) if isinstance(event, Token) else None, resumes)
        from tokend.models.progress import progress

        with progress("reading", length, unit="token", delay=BAR_DELAY_SECONDS) as bar:

            def show(event: Token | Progress) -> None:
                if isinstance(event, Token):
                    bar.close()
                    on_token(event)
                else:  # encoding takes most of the time of a prompt with images, so their tiles move the bar too
                    encoded = event.total * (event.tiles_done or 0) // ((event.tiles or 0) + 1)
                    bar.reach(max(bar.done, event.done, encoded), event.total)

            return self._run(replace(command, progress=True), show, resumes)

    def _run(self, command: Command, on_event: Callable[[Token | Progress], None], resumes: bool = True) -> Done:
        """If the daemon leaves, a new one gets the command: even in the middle of the reply, if it `resumes`."""
        if isinstance(command, Generate) and command.seed is None:
            command = replace(command, seed=int.from_bytes(os.urandom(6)))  # so that another daemon draws the same
        seen: list[int] = []
        for _ in range(1 + _RETRIES):
            try:
                reply = self.connect().submit(command)
                if _pass_on(reply.events(), seen, on_event):
                    return reply.result()
                break
            except (ShuttingDown, Disconnected):
                self.hang_up()
                if seen and not resumes:
                    break
            except TokendError as error:
                if self._client is None or not isinstance(command, Generate):
                    raise
                raise about_images(error, command.messages or (), self._client.ready) from None
        self.hang_up()
        raise Disconnected("the daemon went away before it had answered")


def _pass_on(events: Iterable[Token | Progress], seen: list[int], on_event: Callable[[Token | Progress], None]) -> bool:
    """Skips the tokens that were `seen` before. False if others come in their place, as from another device."""
    repeats = seen[::-1]
    for event in events:
        if isinstance(event, Progress):
            on_event(event)
        elif not repeats:
            seen.append(event.token)
            on_event(event)
        elif event.token != repeats.pop():
            return False
    return True
