"""Reads a chat's lines, and acts on each."""

import argparse
import contextlib
import sys
from collections.abc import Collection

from tokend.daemon.client import Disconnected
from tokend.daemon.shell import console
from tokend.daemon.shell.advice import reworded
from tokend.daemon.shell.chat.dialogue import Dialogue
from tokend.daemon.shell.chat.display import note
from tokend.daemon.shell.chat.slash_commands import COMMANDS, obey, unescaped
from tokend.daemon.shell.inputs import STDIN, files_named_in, read_lines, stdin_is_piped
from tokend.daemon.shell.questions import text_in
from tokend.kernels.errors import BadRequest, TokendError

_IF_TOO_LONG = "nothing is lost: /undo takes this back, /new begins again, and /retry sends it after /new or /model"
_RECALLED_CHARS = 400  # of each of the last two messages of a session


def chat(arguments: argparse.Namespace) -> int:
    interactive = sys.stdin is not None and not stdin_is_piped()
    dialogue = Dialogue(arguments, interactive=interactive)
    flags = arguments.flags
    with dialogue.client:
        try:
            if STDIN in arguments.file:
                raise BadRequest("stdin holds the chat, so `-f -` cannot read it too")
            dialogue.attach(arguments.file)
            dialogue.use_model(arguments.model)
        except TokendError as error:
            raise reworded(error, flags) from None
        return _at_terminal(dialogue, flags) if interactive else _from_pipe(dialogue, flags)


def _from_pipe(dialogue: Dialogue, flags: Collection[str]) -> int:
    status = 0
    with contextlib.suppress(EOFError):
        for line in read_lines():
            if not _act(dialogue, line, flags):
                status = 1
    return status


def _at_terminal(dialogue: Dialogue, flags: Collection[str]) -> int:
    from tokend.daemon.shell.chat.keyboard import Keyboard

    keyboard = Keyboard(COMMANDS)
    _greet(dialogue)
    while True:
        try:
            text, quoted = keyboard.read()
            _act(dialogue, text, flags, quoted=quoted)
            if text.strip():
                note("")
        except KeyboardInterrupt:  # while a model was loading, or a session was busy
            note("stopped")
        except EOFError:
            return 0


def _greet(dialogue: Dialogue) -> None:
    session = "" if dialogue.session is None else f", session {dialogue.session}"
    note(f"{dialogue.client.ready.model.name}{session}. /help lists the commands, and Ctrl-D leaves.")
    for message in [each for each in dialogue.messages if each.get("role") != "system"][-2:]:
        text = text_in(message)
        mark = ">>> " if message.get("role") == "user" else ""
        note(f"{mark}{'…' * (len(text) > _RECALLED_CHARS)}{text[-_RECALLED_CHARS:]}")


def _act(dialogue: Dialogue, line: str, flags: Collection[str], *, quoted: bool = False) -> bool:
    """False if it failed."""
    try:
        if line.strip() and (quoted or not obey(dialogue, line)):
            _hint_at_files(dialogue, line)
            dialogue.say(line if quoted else unescaped(line))
    except Disconnected as error:
        console.remark(f"{error.message}; nothing is lost, and /retry asks again")
    except TokendError as error:
        console.remark(reworded(error, flags, _IF_TOO_LONG).message)
    else:
        return True
    return False


def _hint_at_files(dialogue: Dialogue, line: str) -> None:
    for name in files_named_in([line], dialogue.file_names())[:1]:
        console.remark(f"the model sees only the name of {name}; to send it: /file {name}")
