"""Code actions that rewrite a selection or fix a diagnostic, and the request that gives a rewrite for preview."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams

from tokend.daemon.link import Disconnected
from tokend.daemon.lsp import extensions
from tokend.daemon.lsp.connection import Connection
from tokend.daemon.lsp.document import Document, Point, Selection, Span
from tokend.daemon.lsp.editor import Editor, range_of, span_of
from tokend.daemon.lsp.rewriting import CONTEXT_CHARS, MOST_CHARS, Passage, rewrite, split_comment
from tokend.daemon.lsp.suggester import Suggester
from tokend.kernels.errors import TokendError

COMMAND = "tokend.rewrite"

_KINDS = [types.CodeActionKind.QuickFix, types.CodeActionKind.RefactorRewrite]
_ANSWER_SECONDS = 8  # after which a command is answered, and its rewrite goes on
_MOST_FIXES = 8
_OFFERS_REMEMBERED = 256
_TITLE_CHARS = 80


class _Job(NamedTuple):
    document: Document
    selection: Selection  # what is replaced
    text: str  # what is rewritten to replace it
    before: str
    after: str
    instruction: str
    fixes: types.Diagnostic | None = None


class _Failed(JsonRpcException):
    CODE = types.LSPErrorCodes.RequestFailed.value


class Actions:
    def __init__(self, editor: Editor, connection: Connection, suggester: Suggester) -> None:
        self._editor, self._connection, self._suggester = editor, connection, suggester
        self._offers: dict[int, _Job] = {}  # by the number that stands for each in its action
        self._numbers = itertools.count(1)

    def offer(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        """Editors ask wherever the cursor rests, so this leaves the model alone."""
        document = self._editor.document(params.text_document.uri)
        span = span_of(document, params.range)
        self._suggester.visit(document, span.end)
        jobs = [
            *_fixes(document, params.context.diagnostics),
            *_rewrites(document, span, self._editor.settings.rewrites),
        ]
        return [
            self._action(title, job)
            for title, job in jobs
            if _wanted(_kind(job), params.context.only) and job.text.strip() and len(job.text) <= MOST_CHARS
        ]

    async def resolve(self, action: types.CodeAction) -> types.CodeAction:
        if action.data is not None:
            action.edit, action.command = await self._edit(action.data), None
        return action

    async def execute(self, params: types.ExecuteCommandParams) -> None:
        if params.command != COMMAND or len(params.arguments or ()) != 1:
            raise JsonRpcInvalidParams(f"the one command is {COMMAND}, with the argument that its code action gave")
        assert params.arguments is not None
        work = self._editor.start(self._apply(params.arguments[0]))
        try:
            await asyncio.wait(
                [work], timeout=answer_seconds(self._editor.name, self._editor.can("workspace.apply_edit"))
            )
        except asyncio.CancelledError:
            work.cancel()
            raise

    async def preview(self, params: extensions.RewriteParams) -> dict[str, Any]:
        document = self._editor.document(params.text_document.uri)
        job = _job(document, span_of(document, params.range), params.instruction)
        try:
            text = await self._rewrite(job, self._editor.stream(params.token))
        except TokendError as error:
            raise _Failed(error.message) from None
        span = self._find(job)
        return {"text": text} if span is None else {"text": text, "range": range_of(document, span)}

    def _action(self, title: str, job: _Job) -> types.CodeAction:
        number = next(self._numbers)
        self._offers[number] = job
        self._offers.pop(number - _OFFERS_REMEMBERED, None)
        title = (title if len(title) <= _TITLE_CHARS else title[: _TITLE_CHARS - 1] + "…") + " (tokend)"
        action = types.CodeAction(title, kind=_kind(job), diagnostics=[job.fixes] if job.fixes else None)
        # Resolving is meant to be quick: Helix freezes until it ends, and VS Code does it for an action that is merely
        # pointed at. So it is only for an editor that cannot take an edit from a command.
        applies = self._editor.can("workspace.apply_edit")
        if applies or "edit" not in (self._editor.can("text_document.code_action.resolve_support.properties") or ()):
            action.command = types.Command(title, COMMAND, arguments=[number])
        if not applies:
            action.data = number
        return action

    async def _apply(self, number: object) -> None:
        if (edit := await self._edit(number)) is None:
            return
        try:
            outcome = await self._editor.server.workspace_apply_edit_async(
                types.ApplyWorkspaceEditParams(edit, "tokend")
            )
        except JsonRpcException as refusal:
            outcome = types.ApplyWorkspaceEditResult(applied=False, failure_reason=refusal.message)
        if outcome is not None and not outcome.applied:
            self._editor.say(f"the editor did not apply the rewrite: {outcome.failure_reason or 'it gave no cause'}")

    async def _edit(self, number: object) -> types.WorkspaceEdit | None:
        """None if nothing is to change, and the user has been told why."""
        job = self._offers.get(number) if isinstance(number, int) else None
        try:
            if job is None or self._find(job) is None:
                raise TokendError("the text has changed since this action was offered; choose it again")
            text = await self._rewrite(job, None)
            if (span := self._find(job)) is None:
                raise TokendError("the text was edited during the rewrite, so nothing was changed")
            if text == job.text:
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
        passage, task = Passage(job.text, job.before, job.after), asyncio.current_task()
        assert task is not None

        async def attempt() -> str:
            client = await self._connection.client(insist=True)
            return await rewrite(client, passage, job.document.language, job.instruction, show)

        with self._suggester.hold_warming(), self._editor.progress("Rewriting", cancel=task.cancel):
            try:
                text = await attempt()
            except Disconnected:
                text = await attempt()
        if not text and job.fixes is None:  # a fix may be to delete the line
            raise TokendError("the model wrote nothing, so nothing was changed")
        return text

    def _find(self, job: _Job) -> Span | None:
        document = job.document
        return document.find(job.selection) if self._editor.documents.get(document.uri) is document else None


def add_actions(editor: Editor, actions: Actions) -> None:
    @editor.server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions(_KINDS, resolve_provider=True))
    def code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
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


def answer_seconds(editor: str | None, applies_edits: bool | None) -> float | None:
    """How long a command's answer may wait for its rewrite.

    Eglot stands still until it has the answer, and gives up after 10 s. Older versions give no name. But a client that
    has not said that it takes edits cannot be counted on to listen for one after the answer.
    """
    return None if not applies_edits else 0 if editor == "Eglot" else _ANSWER_SECONDS


def _fixes(document: Document, diagnostics: Sequence[types.Diagnostic]) -> Iterator[tuple[str, _Job]]:
    for diagnostic in diagnostics[:_MOST_FIXES]:
        message = " ".join(getattr(diagnostic.message, "value", diagnostic.message).split())
        job = _job(document, _whole_lines(document, span_of(document, diagnostic.range)), f"Fix this error: {message}")
        yield f"Fix: {message}", job._replace(fixes=diagnostic)


def _rewrites(document: Document, span: Span, instructions: dict[str, str]) -> Iterator[tuple[str, _Job]]:
    if span.start.row == span.end.row and span.end.column - span.start.column <= 1:  # Helix's cursor selects one
        return
    if len((selected := _job(document, span, "")).text) > MOST_CHARS:
        return
    for title, instruction in instructions.items():
        yield title, selected._replace(instruction=instruction)
    # Most editors cannot ask for an instruction, so the user writes it as a comment.
    lines = _job(document, _whole_lines(document, span), "")
    if (parts := split_comment(lines.text)) and parts[0]:
        yield f"Do: {parts[0]}", lines._replace(instruction=parts[0], text=parts[1])


def _job(document: Document, span: Span, instruction: str) -> _Job:
    selection, after = document.select(span), document.after(span.end, CONTEXT_CHARS + 1)
    before = document.before(span.start, min(span.start.column, MOST_CHARS) + CONTEXT_CHARS + 1)
    return _Job(document, selection, selection.text, before, after, instruction)


def _whole_lines(document: Document, span: Span) -> Span:
    ends_a_line = span.end.column == 0 and span.end.row > span.start.row
    return Span(Point(span.start.row, 0), span.end if ends_a_line else document.point(span.end.row + 1, 0))


def _kind(job: _Job) -> types.CodeActionKind:
    return types.CodeActionKind.QuickFix if job.fixes else types.CodeActionKind.RefactorRewrite


def _wanted(kind: types.CodeActionKind, only: Any) -> bool:
    """Asking for a kind, such as `refactor`, includes those below it."""
    return not only or any(
        f"{kind.value}.".startswith(f"{getattr(asked, 'value', asked)}.") or not asked for asked in only
    )
