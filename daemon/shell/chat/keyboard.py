"""Reads messages from a terminal, with line editing, history and completion."""

import os
import sys
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.validation import Validator

from tokend.daemon.background import private
from tokend.daemon.shell.chat.display import note
from tokend.daemon.shell.console import remark
from tokend.daemon.shell.conversations import state_folder

_QUOTES = '"""'


class Keyboard:
    def __init__(self, commands: Iterable[str]) -> None:
        self._session = PromptSession[str](
            ">>> ",
            prompt_continuation="... ",
            multiline=True,
            key_bindings=_key_bindings(),
            history=_history(),
            completer=_Commands(commands),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            validator=Validator.from_callable(_is_unicode, "this is not valid UTF-8; check the terminal's encoding"),
            validate_while_typing=False,
            enable_suspend=True,
            output=None if sys.stdout.isatty() else create_output(sys.stderr),  # stdout is for replies
        )

    def read(self) -> tuple[str, bool]:
        """The text, and whether it was in quotes. Raises EOFError at Ctrl-D."""
        while True:
            try:
                text = self._session.prompt()
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    note("Ctrl-D or /exit leaves")
                continue
            if text.startswith(_QUOTES) and text.rstrip().endswith(_QUOTES):
                return text.rstrip()[len(_QUOTES) : -len(_QUOTES)].strip("\n"), True
            return text, False


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and _QUOTES not in buffer.text[len(_QUOTES) :]:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history() -> History:
    path = state_folder() / "chat-history"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path, "ab", opener=private) as file:  # prompt_toolkit would make it readable by all
            os.fchmod(file.fileno(), 0o600)
    except OSError as error:
        remark(f"cannot keep the history in {path}: {error.strerror}; it will last only for this chat")
        return InMemoryHistory()
    return FileHistory(path)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


class _Commands(Completer):
    """Completes a command's name, and the path after /file."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/file "):
            path = Document(typed.removeprefix("/file ").lstrip())
            return PathCompleter(expanduser=True).get_completions(path, complete_event)
        return [Completion(name, -len(typed)) for name in self._names if typed and name.startswith(typed)]
