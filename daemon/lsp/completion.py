"""The requests that ask for a suggestion, and the shapes in which editors take one."""

import re

from lsprotocol import types

from tokend.daemon.lsp import extensions
from tokend.daemon.lsp.document import Document, Point, Span
from tokend.daemon.lsp.editor import Editor, point_at, range_of
from tokend.daemon.lsp.suggester import Suggester
from tokend.daemon.protocol.commands import InfillFile

# Editors ask by themselves within a word. These are the other places where the rest of a line is worth a look.
_TRIGGERS = [" ", ".", "(", "[", "{", ",", ":", "="]
_LISPS = ("lisp", "clojure", "scheme", "racket", "fennel")
_WORD_CHARS = 100


def add_suggestions(editor: Editor, suggester: Suggester) -> None:
    @editor.server.feature(types.TEXT_DOCUMENT_INLINE_COMPLETION, types.InlineCompletionOptions())
    async def inline_completion(params: types.InlineCompletionParams) -> types.InlineCompletionList:
        document = editor.document(params.text_document.uri)
        point = point_at(document, params.position)
        suggester.visit(document, point)
        start, lead = point, ""
        if (chosen := params.context.selected_completion_info) is not None:
            # The editor's menu is open, and it shows only a suggestion that continues the item chosen there.
            start, lead = min(point, point_at(document, chosen.range.start)), chosen.text
        cursor = suggester.cursor(document, point)._replace(before=suggester.cursor(document, start).before + lead)
        replaced = range_of(document, Span(start, point))
        text = await suggester.suggest(cursor, params.context.trigger_kind == types.InlineCompletionTriggerKind.Invoked)
        item = types.InlineCompletionItem(lead + document.with_line_endings(text, point.row), range=replaced)
        return types.InlineCompletionList([item] if text else [])

    def locate(params: extensions.CursorParams) -> tuple[Document, Point, list[InfillFile] | None]:
        document = editor.document(params.text_document.uri)
        files = None if params.files is None else [InfillFile(file.name, file.text) for file in params.files]
        return document, point_at(document, params.position), files

    @editor.server.feature(extensions.CURSOR)
    def cursor_moved(params: extensions.CursorParams) -> None:
        if params.text_document.uri in editor.documents:
            suggester.visit(*locate(params))

    @editor.server.feature(extensions.SUGGEST)
    async def suggest(params: extensions.CursorParams) -> dict[str, str]:
        place = locate(params)
        suggester.visit(*place)
        return {"text": await suggester.suggest(suggester.cursor(*place), params.explicit, editor.stream(params.token))}


def add_completion_items(editor: Editor, suggester: Suggester) -> None:
    @editor.server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=_TRIGGERS))
    async def completion(params: types.CompletionParams) -> types.CompletionList:
        document = editor.document(params.text_document.uri)
        point = point_at(document, params.position)
        suggester.visit(document, point)
        cursor = suggester.cursor(document, point)
        word = _last_word(cursor.before, document.language)
        replaced = range_of(document, Span(point._replace(column=point.column - len(word)), point))
        # `Invoked` does not mean that the user asked: editors also send it for each letter of a word.
        text = await suggester.suggest(cursor, explicit=False)
        choices = [choice for choice in dict.fromkeys([text.partition("\n")[0], text]) if choice.strip()]
        items = [
            _item(word + choice, rank, types.TextEdit(replaced, document.with_line_endings(word + choice, point.row)))
            for rank, choice in enumerate(choices)
        ]
        return types.CompletionList(is_incomplete=True, items=items)  # so the editor asks again at the next key


def _last_word(before: str, language: str) -> str:
    """Editors hide an item unless it begins with the word before the cursor, so it replaces that word."""
    letter = r"""[^\s()\[\]{}"'`,;]""" if any(lisp in language for lisp in _LISPS) else r"\w"
    word = re.search(rf"{letter}*\Z", before[-_WORD_CHARS:])
    return word[0] if word else ""


def _item(text: str, rank: int, edit: types.TextEdit) -> types.CompletionItem:
    first, *more = text.strip().split("\n")
    return types.CompletionItem(
        label=f"{first} … ({len(more) + 1} lines)" if more else first,
        kind=types.CompletionItemKind.Text,
        detail="tokend",
        documentation=text if more else None,
        filter_text=first,
        sort_text=str(rank),
        text_edit=edit,
        insert_text_format=types.InsertTextFormat.PlainText,
        insert_text_mode=types.InsertTextMode.AsIs,  # its later lines are indented already
    )
