"""Code actions that rewrite a selection or fix a diagnostic, and the request that gives a rewrite for preview."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams

from tokend.daemon.link import Disconnected
from tokend.daemon.lsp import extensions
from tokend.daemon.lsp.connection import Connection
from tokend.daemon.lsp.document import Document, Point, Selection, Span
from tokend.daemon.lsp.editor import Editor, range_of, span_of
from tokend.daemon.lsp.rewriting import CONTEXT_CHARS, MOST_CHARS, Passage, rewrite
from tokend.daemon.lsp.suggester import Suggester
from tokend.kernels.errors import TokendError

COMMAND = "tokend.rewrite"

_KINDS = [types.CodeActionKind.QuickFix, types.CodeActionKind.RefactorRewrite]
_MOST_FIXES = 8
_OFFERS_REMEMBERED = 256
_TITLE_CHARS = 80


class _Job(NamedTuple):
    document: Document
    selection: Selection
    before: str
    after: str
    instruction: str


class _Failed(JsonRpcException):
    CODE = types.LSPErrorCodes.RequestFailed.value


class Actions:
    def __init__(self, editor: Editor, connection: Connection, suggester: Suggester) -> None:
        self._editor, self._connection, self._suggester = editor, connection, suggester
        self._offers: dict[int, _Job] = {}  # by the number that stands for each in its action
        self._numbers = itertools.count(1)

    def offer(self, params: types.CodeActionParams) -> list[types.CodeAction | types.Command]:
        """Editors ask wherever the cursor rests, so this leaves the model alone."""
        document = self._editor.document(params.text_document.uri)
        span = span_of(document, params.range)
        self._suggester.visit(document, span.end)
        actions = []
        for diagnostic in params.context.diagnostics[:_MOST_FIXES]:
            message = " ".join(getattr(diagnostic.message, "value", diagnostic.message).split())
            title = "Fix: " + (message if len(message) <= _TITLE_CHARS else message[: _TITLE_CHARS - 1] + "…")
            job = _job(
                document, _whole_lines(document, span_of(document, diagnostic.range)), f"Fix this error: {message}"
            )
            actions.append((title, types.CodeActionKind.QuickFix, job, [diagnostic]))
        if span.start.row != span.end.row or span.end.column - span.start.column > 1:  # Helix's cursor selects one
            selected = _job(document, span, "")
            for title, instruction in self._editor.settings.rewrites.items():
                job = selected._replace(instruction=instruction)
                actions.append((title, types.CodeActionKind.RefactorRewrite, job, []))
        return [
            self._action(f"{title} (tokend)", kind, job, diagnostics)
            for title, kind, job, diagnostics in actions
            if _wanted(kind, params.context.only)
            and job.selection.text.strip()
            and len(job.selection.text) <= MOST_CHARS
        ]

    async def resolve(self, action: types.CodeAction) -> types.CodeAction:
        action.edit, action.command = await self._edit(action.data), None
        return action

    async def execute(self, params: types.ExecuteCommandParams) -> None:
        if params.command != COMMAND or len(params.arguments or ()) != 1:
            raise JsonRpcInvalidParams(f"the one command is {COMMAND}, with the argument that its code action gave")
        assert params.arguments is not None
        if (edit := await self._edit(params.arguments[0])) is not None:
            outcome = await self._editor.server.workspace_apply_edit_async(
                types.ApplyWorkspaceEditParams(edit, "tokend")
            )
            if outcome is not None and not outcome.applied:
                self._editor.say(
                    f"the editor did not apply the rewrite: {outcome.failure_reason or 'it gave no cause'}"
                )

    async def preview(self, params: extensions.RewriteParams) -> dict[str, Any]:
        document = self._editor.document(params.text_document.uri)
        job = _job(document, span_of(document, params.range), params.instruction)
        try:
            text = await self._rewrite(job, self._editor.stream(params.token))
        except TokendError as error:
            raise _Failed(error.message) from None
        span = self._find(job)
        return {"text": text} if span is None else {"text": text, "range": range_of(document, span)}

    def _action(
        self, title: str, kind: types.CodeActionKind, job: _Job, diagnostics: list[types.Diagnostic]
    ) -> types.CodeAction | types.Command:
        number = next(self._numbers)
        self._offers[number] = job
        self._offers.pop(number - _OFFERS_REMEMBERED, None)
        resolves = "edit" in (self._editor.can("text_document.code_action.resolve_support.properties") or ())
        command = None if resolves else types.Command(title, COMMAND, arguments=[number])
        return types.CodeAction(title, kind=kind, diagnostics=diagnostics or None, command=command, data=number)

    async def _edit(self, number: object) -> types.WorkspaceEdit | None:
        """None if nothing is to change, and the user has been told why."""
        job = self._offers.get(number) if isinstance(number, int) else None
        try:
            if job is None or self._find(job) is None:
                raise TokendError("the text has changed since this action was offered; choose it again")
            text = await self._rewrite(job, None)
            if (span := self._find(job)) is None:
                raise TokendError("the text was edited during the rewrite, so nothing was changed")
            if text == job.selection.text:
                raise TokendError("the model left the text as it was")
        except TokendError as error:
            self._editor.say(error.message)
            return None
        document = job.document
        edit = types.TextEdit(range_of(document, span), document.with_line_endings(text, span.start.row))
        if not self._editor.can("workspace.workspace_edit.document_changes"):
            return types.WorkspaceEdit(changes={document.uri: [edit]})
        # With the version, the editor refuses the edit if a keystroke has crossed it on the way.
        versioned = types.OptionalVersionedTextDocumentIdentifier(uri=document.uri, version=document.version)
        return types.WorkspaceEdit(document_changes=[types.TextDocumentEdit(versioned, [edit])])

    async def _rewrite(self, job: _Job, show: Callable[[str], None] | None) -> str:
        passage, task = Passage(job.selection.text, job.before, job.after), asyncio.current_task()
        assert task is not None
        with self._suggester.hold_warming(), self._editor.progress("Rewriting", cancel=task.cancel):
            try:
                client = await self._connection.client(insist=True)
                return await rewrite(client, passage, job.document.language, job.instruction, show)
            except Disconnected:
                client = await self._connection.client(insist=True)
                return await rewrite(client, passage, job.document.language, job.instruction, show)

    def _find(self, job: _Job) -> Span | None:
        document = job.document
        return document.find(job.selection) if self._editor.documents.get(document.uri) is document else None


def add_actions(editor: Editor, actions: Actions) -> None:
    @editor.server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions(_KINDS, resolve_provider=True))
    def code_action(params: types.CodeActionParams) -> list[types.CodeAction | types.Command]:
        return actions.offer(params)

    @editor.server.feature(types.CODE_ACTION_RESOLVE)
    async def resolve(action: types.CodeAction) -> types.CodeAction:
        return await actions.resolve(action)

    @editor.server.command(COMMAND)  # which announces it
    @editor.server.feature(types.WORKSPACE_EXECUTE_COMMAND)
    async def execute(params: types.ExecuteCommandParams) -> None:
        await actions.execute(params)

    @editor.server.feature(extensions.REWRITE)
    async def preview(params: extensions.RewriteParams) -> dict[str, Any]:
        return await actions.preview(params)


def _job(document: Document, span: Span, instruction: str) -> _Job:
    before = document.before(span.start, min(span.start.column, MOST_CHARS) + CONTEXT_CHARS + 1)
    return _Job(document, document.select(span), before, document.after(span.end, CONTEXT_CHARS + 1), instruction)


def _whole_lines(document: Document, span: Span) -> Span:
    last = span.end.row - (span.end.column == 0 and span.end.row > span.start.row)
    return Span(Point(span.start.row, 0), Point(last, len(document.line(last))))


def _wanted(kind: types.CodeActionKind, only: Any) -> bool:
    """Asking for a kind, such as `refactor`, includes those below it."""
    return not only or any(
        f"{kind.value}.".startswith(f"{getattr(asked, 'value', asked)}.") or not asked for asked in only
    )
