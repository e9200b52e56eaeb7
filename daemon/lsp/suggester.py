"""Answers a cursor with a suggestion, and computes the likely next prompt while nobody is waiting."""

import asyncio
import contextlib
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.link import Disconnected
from tokend.daemon.lsp.connection import Connection, Unavailable
from tokend.daemon.lsp.document import Document, Point
from tokend.daemon.lsp.editor import Editor
from tokend.daemon.lsp.generation import Generation
from tokend.daemon.lsp.recent import RecentFiles
from tokend.daemon.lsp.trimming import Trimmed, indentation, trim
from tokend.daemon.lsp.window import Window
from tokend.daemon.protocol.commands import Drop, Generate, Infill, InfillFile, Prefill, Priority
from tokend.daemon.protocol.limits import STOPS
from tokend.kernels.errors import ContextOverflow, ShuttingDown, TokendError

IDLE_SECONDS = 0.4


class Cursor(NamedTuple):
    """The text around a point, as it was when the editor asked."""

    document: Document
    before: str
    after: str
    files: list[InfillFile] | None = None  # the editor's choice, in place of the recent ones


class _Buffer:
    """What is kept for each document."""

    def __init__(self) -> None:
        self.session = f"lsp-{uuid.uuid4().hex}"  # editors share a daemon
        self.window: Window | None = None
        self.files: list[InfillFile] | None = None  # those of the last request


class _Load(NamedTuple):
    key: int
    task: asyncio.Task[None]


class Suggester:
    def __init__(self, editor: Editor, connection: Connection) -> None:
        self._editor, self._connection = editor, connection
        self._recent = RecentFiles()
        self._buffers: dict[Document, _Buffer] = {}
        self._requests = 0
        self._generation: Generation | None = None
        self._load: _Load | None = None  # the one prompt that is being computed ahead of its answer
        self._loaded: deque[int] = deque(maxlen=32)
        self._warming: asyncio.Task[None] | None = None
        self._holds = 0
        self._reported: set[str] = set()  # codes of errors since the last answer, which each key would meet again

    def cursor(self, document: Document, point: Point, files: list[InfillFile] | None = None) -> Cursor:
        reach = self._editor.settings.limits().reach
        return Cursor(document, document.before(point, reach), document.after(point, reach), files)

    def visit(self, document: Document, point: Point, files: list[InfillFile] | None = None) -> None:
        """The user is here. If nothing else happens for a moment, the prompt is computed."""
        document.cursor = point
        self._recent.use(document)
        self._stop_warming()
        if self._editor.settings.warm:
            self._connection.start_once()
            self._warming = self._editor.start(self._warm(document, files))

    async def suggest(self, cursor: Cursor, explicit: bool, show: Callable[[str], None] | None = None) -> str:
        """The text to insert, if any. `show` is given it as it grows."""
        self._requests += 1
        request, retries = self._requests, 1
        while True:
            try:
                client = await self._connection.client()
                if request != self._requests or not self._is_open(cursor.document):
                    return ""
                return await self._answer(client, cursor, explicit, show)
            except Unavailable:
                return ""
            except TokendError as error:
                if request != self._requests:
                    return ""  # the later one deals with it
                if isinstance(error, Disconnected | ShuttingDown) and retries:
                    retries -= 1
                elif not (isinstance(error, ContextOverflow) and self._shrink(cursor.document)):
                    if not isinstance(error, ShuttingDown) and error.code not in self._reported:
                        self._reported.add(error.code)
                        self._editor.say(error.message)
                    return ""

    @contextlib.contextmanager
    def hold_warming(self) -> Iterator[None]:
        """Even background work slows a decode that it shares a batch with."""
        self._holds += 1
        self._stop_warming()
        self._stop_loading()
        try:
            yield
        finally:
            self._holds -= 1

    async def forget(self, document: Document) -> None:
        self._recent.close(document)
        if (buffer := self._buffers.pop(document, None)) and (client := self._connection.running):
            with contextlib.suppress(TokendError):  # such as that this daemon never saw the session
                await client.call(Drop(session=buffer.session, supersede=True))

    async def _answer(
        self, client: AsyncClient, cursor: Cursor, explicit: bool, show: Callable[[str], None] | None
    ) -> str:
        can_infill = "infill" in client.ready.features
        if not cursor.before.strip() and not (can_infill and (explicit or cursor.after.strip())):
            return ""  # the model would have nothing to go by
        buffer, window = self._buffer(cursor.document, client)
        # Other files come first in the prompt, so a change in them costs all of it. That waits for an idle moment.
        files = self._files(cursor)
        if explicit or cursor.files is not None or buffer.files is None or len(files) > len(buffer.files):
            buffer.files = files
        infill = window.prompt(cursor.before, cursor.after, cursor.document.name or None, buffer.files)
        line, rest = cursor.before.rpartition("\n")[2], cursor.after.partition("\n")[0]
        block = (explicit or not line.strip()) and not rest.strip()
        generation = self._generation
        if generation is None or not _answers(generation, infill, cursor, block):
            generation = self._generate(client, buffer, infill, block, len(indentation(line)))
        shown = ""
        with generation.reading():
            while not (suggestion := _read(generation, infill, cursor, block)).final:
                if generation.error is not None:
                    raise generation.error
                if generation.finish is not None:
                    return ""  # a later request has taken its place
                if show is not None and suggestion.text != shown:
                    show(shown := suggestion.text)
                await generation.changed()
        if generation.finish == "context" and self._shrink(cursor.document):
            self._generation = None
            return await self._answer(client, cursor, explicit, show)
        self._reported.clear()
        return suggestion.text

    def _generate(self, client: AsyncClient, buffer: _Buffer, infill: Infill, block: bool, indent: int) -> Generation:
        if self._generation is not None:
            self._generation.cancel()
        self._start_loading(client, buffer, infill, "interactive")
        settings = self._editor.settings
        # For a model with no marker between files, a name on a line of its own is how the next one begins.
        names = filter(None, [infill.name, *(file.name for file in infill.files)])
        command = Generate(
            session=buffer.session,
            priority="interactive",
            infill=infill,
            disk_cache=False,
            heal=True,
            max_tokens=settings.max_tokens,
            max_lines=settings.max_lines if block else 1,
            min_indent=indent,
            stop=[f"\n{name}\n" for name in names][:STOPS] if block else None,
        )
        self._generation = Generation(client, command)
        return self._generation

    def _start_loading(self, client: AsyncClient, buffer: _Buffer, infill: Infill, priority: Priority) -> None:
        """Computes an anchor in a command of its own. Keystrokes cancel their answers, and would otherwise throw away
        the chunk in hand again and again. If it is a background one, an answer that queues behind it makes it urgent.
        """
        key = hash((client.ready.pid, buffer.session, msgspec.json.encode(replace(infill, typed=""))))
        if self._load is not None and self._load.key == key and not self._load.task.done():
            return
        self._stop_loading()

        async def load() -> None:
            lines = replace(infill, typed=infill.typed[: infill.typed.rfind("\n") + 1])
            command = Prefill(session=buffer.session, priority=priority, infill=lines, disk_cache=False)
            with contextlib.suppress(TokendError):  # the answer meets the same error, and reports it
                if (await client.call(command)).finish != "cancelled":
                    self._loaded.append(key)

        if key not in self._loaded:
            self._load = _Load(key, self._editor.start(load()))

    def _stop_loading(self) -> None:
        if self._load is not None:
            self._load.task.cancel()
            self._load = None

    def _stop_warming(self) -> None:
        if self._warming is not None:
            self._warming.cancel()

    async def _warm(self, document: Document, files: list[InfillFile] | None) -> None:
        with contextlib.suppress(Unavailable):
            await self._connection.started()
        await asyncio.sleep(IDLE_SECONDS)
        if self._generation is not None:
            await asyncio.wait([self._generation.task])
        # Typing most often goes on at the end of the line or on a new one below it, and these share an anchor.
        row = document.cursor.row
        for point in (Point(row, len(document.line(row))), document.cursor):
            client = self._connection.running
            if client is None or self._holds or not self._is_open(document):
                return
            cursor, (buffer, window) = self.cursor(document, point, files), self._buffer(document, client)
            fresh = self._files(cursor)
            infill = window.next_prompt(cursor.before, cursor.after, document.name or None, fresh)
            self._start_loading(client, buffer, infill, "background")
            if self._load is not None:
                await asyncio.wait([self._load.task])
            window.keep(infill)
            if buffer.files is not None:
                buffer.files = fresh

    def _buffer(self, document: Document, client: AsyncClient) -> tuple[_Buffer, Window]:
        if document not in self._buffers:
            self._buffers[document] = _Buffer()
        buffer, limits = self._buffers[document], self._editor.settings.limits(client.ready.model.context)
        if buffer.window is None or buffer.window.limits != limits:
            buffer.window = Window(limits)
            if "infill" not in client.ready.features:
                self._editor.log("the model has no fill-in-the-middle tokens, so it sees nothing after the cursor")
        return buffer, buffer.window

    def _files(self, cursor: Cursor) -> list[InfillFile]:
        if cursor.files is not None:
            return cursor.files
        return self._recent.beside(cursor.document, self._editor.settings.recent_files)

    def _shrink(self, document: Document) -> bool:
        buffer = self._buffers.get(document)
        return buffer is not None and buffer.window is not None and buffer.window.shrink()

    def _is_open(self, document: Document) -> bool:
        return self._editor.documents.get(document.uri) is document


def _answers(generation: Generation, infill: Infill, cursor: Cursor, block: bool) -> bool:
    """Whether an earlier generation has, or is about to have, the suggestion for this cursor."""
    if generation.after(infill) is None or generation.error is not None or (block and not generation.block):
        return False
    if generation.finish is None:
        return True
    suggestion = _read(generation, infill, cursor, block)
    # At the end of a line that the model finished there is nothing to ask. Elsewhere it may have more to say.
    nothing_more = generation.finish in ("eos", "stop") and (not block or infill == generation.infill)
    return suggestion.final and (bool(suggestion.text) or nothing_more)


def _read(generation: Generation, infill: Infill, cursor: Cursor, block: bool) -> Trimmed:
    return trim(
        generation.after(infill) or "",
        cursor.before,
        cursor.after,
        block=block or (generation.block and infill != generation.infill),  # a block stays as the user types along it
        ended=generation.finish not in (None, "cancelled"),
        cut_short=generation.finish in ("length", "context"),
    )
