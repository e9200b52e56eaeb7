"""The lines of a chat that begin with a slash."""

import glob
import os
import re
import shlex
from collections.abc import Callable

from msgspec import Struct

from tokend.daemon.shell.chat.dialogue import Dialogue
from tokend.daemon.shell.chat.display import note
from tokend.daemon.shell.sessions import sessions_table
from tokend.kernels.errors import BadRequest

_KEYS = '''Enter sends. Alt-Enter begins another line, and so does Enter between """ and """.
Ctrl-C stops a reply, and Ctrl-D leaves. Up and Ctrl-R find earlier messages.
To send a message that begins like a command, double its slash.'''


class SlashCommand(Struct, frozen=True):
    run: Callable[[Dialogue, str], None]
    help: str
    argument: str = ""  # in brackets, if it may be left out


def obey(dialogue: Dialogue, line: str) -> bool:
    """False if the line is a message. So is one that begins with a path, such as /etc/hosts."""
    if not (found := re.fullmatch(r"(/(?:\w+|\?))(?:\s+(.*))?", line.rstrip(), re.DOTALL)):
        return False
    name, argument = _ALIASES.get(found[1], found[1]), found[2] or ""
    if (command := COMMANDS.get(name)) is None:
        raise BadRequest(f"there is no command {name}; /help lists them, and /{name} sends it as a message")
    if bool(argument) != bool(command.argument) and not command.argument.startswith("["):
        raise BadRequest(f"write it as: {name} {command.argument}".rstrip())
    command.run(dialogue, argument)
    return True


def unescaped(line: str) -> str:
    """A doubled slash stands for one, except where it begins a comment."""
    return line[1:] if re.match(r"//[^/\s]", line) else line


def _file(dialogue: Dialogue, argument: str) -> None:
    count = len(dialogue.files)
    dialogue.attach(_paths(argument))
    note(f"{', '.join(str(file.name) for file in dialogue.files[count:])} will go with your next message")


def _paths(argument: str) -> list[str]:
    """One path as it is, spaces and all, or else several as a shell would read them."""
    if os.path.lexists(whole := os.path.expanduser(argument)):
        words = [whole]
    else:
        try:
            words = [os.path.expanduser(word) for word in shlex.split(argument)]
        except ValueError:
            words = [whole]
    paths = [
        path for word in words for path in ([word] if os.path.lexists(word) else sorted(glob.glob(word)) or [word])
    ]
    return ["./-" if path == "-" else path for path in paths]  # stdin holds the chat


def _model(dialogue: Dialogue, argument: str) -> None:
    if argument:
        dialogue.use_model(os.path.expanduser(argument))
    note(f"the model is {dialogue.client.ready.model.name}")


def _system(dialogue: Dialogue, argument: str) -> None:
    dialogue.system = argument or dialogue.system
    stored = next((each.get("content") for each in dialogue.messages if each.get("role") == "system"), None)
    note(f"the system prompt is: {system}" if (system := dialogue.system or stored) else "there is no system prompt")


def _new(dialogue: Dialogue, _: str) -> None:
    kept = "" if dialogue.session is None else f", and the session {dialogue.session} stays as it is"
    dialogue.begin_anew()
    note(f"this is a new conversation{kept}")


def _save(dialogue: Dialogue, name: str) -> None:
    dialogue.save_as(name)
    note(f"from now on this is kept as the session {name}")


def _help(_: Dialogue, __: str) -> None:
    rows = [f"{f'{name} {command.argument}':16}{command.help}" for name, command in COMMANDS.items()]
    note("\n".join([*rows, "", _KEYS]))


def _exit(_: Dialogue, __: str) -> None:
    raise EOFError


COMMANDS = {
    "/retry": SlashCommand(lambda dialogue, _: dialogue.retry(), "get another reply to the last message"),
    "/undo": SlashCommand(
        lambda dialogue, _: note(f"took back {dialogue.undo()}"), "take back what is unsent, or else the last turn"
    ),
    "/file": SlashCommand(_file, "add text files or images to the next message", "PATH..."),
    "/model": SlashCommand(_model, "show the model, or go on with another", "[M]"),
    "/system": SlashCommand(_system, "show or set the system prompt", "[TEXT]"),
    "/new": SlashCommand(_new, "begin a new conversation"),
    "/save": SlashCommand(_save, "keep this conversation as a session", "NAME"),
    "/sessions": SlashCommand(lambda *_: note(sessions_table().rstrip() or "there are none"), "list the sessions"),
    "/help": SlashCommand(_help, "show this"),
    "/exit": SlashCommand(_exit, "leave"),
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit", "/clear": "/new"}  # as other programs call them
