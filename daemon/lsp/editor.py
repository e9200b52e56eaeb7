"""The editor as the server sees it: its open documents and settings, and ways to tell the user something."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterator
from pathlib import PurePath
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from tokend.daemon.lsp.document import Document, Point, Span
from tokend.daemon.lsp.extensions import PARTIAL
from tokend.daemon.lsp.settings import Settings

Report = Callable[[str, int | None], None]  # what is happening, and how many percent of it are done


class Editor:
    def __init__(self, server: LanguageServer) -> None:
        self.server = server
        self.name: str | None = None  # if it gave one
        self.settings = Settings()
        self.documents: dict[str, Document] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def can(self, capability: str) -> Any:
        """The client's capability at a dotted path, or None."""
        found: object = self.server.client_capabilities
        for name in capability.split("."):
            found = getattr(found, name, None)
        return found

    def open(self, item: types.TextDocumentItem) -> Document:
        encoding = types.PositionEncodingKind(self.server.workspace.position_encoding).value
        language = getattr(item.language_id, "value", item.language_id)
        document = Document(item.uri, self._name(item.uri), item.text, language, item.version, encoding)
        self.documents[item.uri] = document
        return document

    def document(self, uri: str) -> Document:
        if uri not in self.documents:
            raise JsonRpcInvalidParams(f"{uri} is not open")
        return self.documents[uri]

    def say(self, message: str, kind: types.MessageType = types.MessageType.Warning) -> None:
        self.server.window_show_message(types.ShowMessageParams(kind, f"tokend: {message}"))

    def log(self, message: str) -> None:
        self.server.window_log_message(types.LogMessageParams(types.MessageType.Info, message))

    def stream(self, token: int | str | None) -> Callable[[str], None] | None:
        """Sends the text so far, to a plugin that gave a token for that."""
        if token is None:
            return None
        return lambda text: self.server.protocol.notify(PARTIAL, {"token": token, "text": text})

    @contextlib.contextmanager
    def progress(self, title: str, cancel: Callable[[], object] | None = None) -> Iterator[Report]:
        """Shows that something is going on, if the editor can. The work never waits for the editor's answer."""
        bar, token = self.server.work_done_progress, str(uuid.uuid4())
        latest, begun, over = types.WorkDoneProgressReport(), False, False

        async def begin() -> None:
            nonlocal begun
            with contextlib.suppress(JsonRpcException):
                await bar.create_async(token)
                if cancel is not None:
                    bar.tokens[token].add_done_callback(lambda _: cancel())
                bar.begin(token, types.WorkDoneProgressBegin(title, cancellable=cancel is not None, percentage=0))
                begun = True
                if over:
                    bar.end(token, types.WorkDoneProgressEnd())
                elif latest.message:
                    bar.report(token, latest)

        def report(message: str, percentage: int | None) -> None:
            nonlocal latest
            latest = types.WorkDoneProgressReport(message=message, percentage=percentage)
            if begun and not over:
                bar.report(token, latest)

        if self.can("window.work_done_progress"):
            self.start(begin())
        try:
            yield report
        finally:
            over = True
            if begun:
                bar.end(token, types.WorkDoneProgressEnd())

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs work that no request waits for. The event loop alone would not keep it alive."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            logging.getLogger(__name__).error("internal error in %s: %r", task.get_coro(), error)

    def _name(self, uri: str) -> str:
        """The path within its workspace folder, as models see it in training; otherwise the last part."""
        path, workspace = PurePath(to_fs_path(uri) or uri.partition(":")[2].partition("?")[0]), self.server.workspace
        for root in (*workspace.folders, workspace.root_uri):
            if root and (folder := to_fs_path(root)) and path.parent.is_relative_to(folder):
                return path.relative_to(folder).as_posix()
        return path.name


def point_at(document: Document, position: types.Position) -> Point:
    return document.point(position.line, position.character)


def span_of(document: Document, range: types.Range) -> Span:
    return Span(*sorted((point_at(document, range.start), point_at(document, range.end))))


def range_of(document: Document, span: Span) -> types.Range:
    return types.Range(*(types.Position(point.row, document.units(point)) for point in span))
