"""The language server's life: its streams, the documents' comings and goings, and its end."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
from lsprotocol import types
from pygls.io_ import StdinAsyncReader, StdoutWriter, run_async
from pygls.lsp.server import LanguageServer

from tokend.daemon.log import log_to
from tokend.daemon.lsp import extensions
from tokend.daemon.lsp.actions import Actions, add_actions
from tokend.daemon.lsp.completion import add_completion_items, add_suggestions
from tokend.daemon.lsp.connection import Connection
from tokend.daemon.lsp.editor import Editor, span_of
from tokend.daemon.lsp.suggester import Suggester
from tokend.daemon.version import __version__
from tokend.kernels.errors import BadRequest

_FAREWELL_SECONDS = 5
# pygls would keep its own copy of each document, could not cancel a command, and would exit with sessions left behind.
_TAKEN_OVER = (
    types.TEXT_DOCUMENT_DID_OPEN,
    types.TEXT_DOCUMENT_DID_CHANGE,
    types.TEXT_DOCUMENT_DID_CLOSE,
    types.WORKSPACE_EXECUTE_COMMAND,
    types.EXIT,
)


class _Messages(StdinAsyncReader):
    """Neovim sends a buffer's bytes even if they are not UTF-8. To refuse such an edit would lose track of the text."""

    async def readexactly(self, n: int) -> bytes:
        return (await super().readexactly(n)).decode(errors="replace").encode()


class Server(LanguageServer):
    def __init__(
        self, model: str | None, rewrite_model: str | None, options: Sequence[str], command: Sequence[str]
    ) -> None:
        super().__init__("tokend", __version__, protocol_cls=extensions.Protocol)
        self._editor = editor = Editor(self)
        self._suggesting = Connection(editor, model, options, command)
        self._rewriting = Connection(editor, rewrite_model, options) if rewrite_model else self._suggesting
        self._suggester = Suggester(editor, self._suggesting)
        self._leaving = asyncio.Event()
        self._status = 1  # as LSP asks of an exit with no `shutdown`
        for method in _TAKEN_OVER:
            del self.protocol.fm.builtin_features[method]
        self._add_life_cycle()
        self._add_documents()
        add_suggestions(editor, self._suggester)
        add_actions(editor, Actions(editor, self._rewriting, self._suggester))

    def run(self) -> NoReturn:
        # Whatever else is printed, by any library or child process, goes to stderr.
        self.protocol.set_writer(StdoutWriter(os.fdopen(os.dup(1), "wb")))
        os.dup2(2, 1)
        log_to(sys.stderr)
        logging.getLogger("pygls").setLevel(logging.CRITICAL)  # its faults come to `report_server_error` too
        asyncio.run(self._serve())

    def report_server_error(self, error: Exception, source: object) -> None:
        logging.getLogger(__name__).error("%s", error)

    async def _serve(self) -> NoReturn:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._leaving.set)
        messages = _Messages(sys.stdin.buffer)
        reading = run_async(threading.Event(), messages, self.protocol, error_handler=self.report_server_error)
        self._editor.start(reading).add_done_callback(lambda _: self._leaving.set())
        await self._leaving.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._close()
        os._exit(self._status)  # a normal exit would wait for the threads that read stdin or download a model

    async def _close(self) -> None:
        documents = list(self._editor.documents.values())
        self._editor.documents.clear()
        await asyncio.gather(*map(self._suggester.forget, documents))
        await asyncio.gather(*(connection.close() for connection in {self._suggesting, self._rewriting}))

    def _configure(self, given: object) -> None:
        try:
            self._editor.settings = self._editor.settings.updated(given)
        except BadRequest as error:
            self._editor.say(error.message)

    def _add_life_cycle(self) -> None:
        editor = self._editor

        @self.feature(types.INITIALIZE)
        def initialize(params: types.InitializeParams) -> None:
            editor.name = params.client_info.name if params.client_info else None
            self._configure(params.initialization_options)
            wanted = editor.settings.completion_items
            if wanted or (wanted is None and editor.can("text_document.inline_completion") is None):
                add_completion_items(editor, self._suggester)

        @self.feature(types.INITIALIZED)
        def initialized(_: types.InitializedParams) -> None:
            # Too late to be announced, so no editor shows both kinds by itself. One that asks all the same is answered.
            if types.TEXT_DOCUMENT_COMPLETION not in self.protocol.fm.features:
                add_completion_items(editor, self._suggester)

        @self.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
        def configure(params: types.DidChangeConfigurationParams) -> None:
            if isinstance(params.settings, dict):  # which may hold other servers' sections too
                self._configure(params.settings.get("tokend"))

        @self.feature(extensions.STATUS)
        def status(_: None) -> dict[str, Any]:
            connection, client = self._suggesting, self._suggesting.running
            facts = {
                "version": __version__,
                "model": connection.name,
                "rewrite_model": self._rewriting.name,
                "state": connection.state,
                "error": connection.error,
                "ready": client and msgspec.to_builtins(client.ready),
            }
            return {name: fact for name, fact in facts.items() if fact is not None}

        @self.feature(types.SHUTDOWN)
        async def shutdown(_: None) -> None:
            self._status = 0
            with contextlib.suppress(TimeoutError):  # some editors kill the server as soon as they have the answer
                await asyncio.wait_for(self._close(), _FAREWELL_SECONDS)

        @self.feature(types.EXIT)
        def leave(_: None) -> None:
            self._leaving.set()

    def _add_documents(self) -> None:
        editor, suggester = self._editor, self._suggester

        def close(uri: str) -> None:
            if (document := editor.documents.pop(uri, None)) is not None:
                editor.start(suggester.forget(document))

        @self.feature(types.TEXT_DOCUMENT_DID_OPEN)
        def did_open(params: types.DidOpenTextDocumentParams) -> None:
            close(params.text_document.uri)
            document = editor.open(params.text_document)
            suggester.visit(document, document.cursor)

        @self.feature(types.TEXT_DOCUMENT_DID_CHANGE)
        def did_change(params: types.DidChangeTextDocumentParams) -> None:
            document = editor.document(params.text_document.uri)
            for change in params.content_changes:
                if isinstance(change, types.TextDocumentContentChangePartial):
                    document.edit(span_of(document, change.range), change.text)
                else:
                    document.set_text(change.text)
            document.version = params.text_document.version
            suggester.visit(document, document.cursor)

        @self.feature(types.TEXT_DOCUMENT_DID_CLOSE)
        def did_close(params: types.DidCloseTextDocumentParams) -> None:
            close(params.text_document.uri)
