"""A chat's conversation, and what can be done to it. Whatever fails leaves it as it was."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokend.daemon.defaults import CHAT_MAX_TOKENS
from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.shell.advice import no_template
from tokend.daemon.shell.answers import answer_in, shortfall
from tokend.daemon.shell.chat.display import ReplyDisplay, note
from tokend.daemon.shell.console import remark
from tokend.daemon.shell.conversations import conversation, read_conversation
from tokend.daemon.shell.inputs import Document, read_documents
from tokend.daemon.shell.questions import as_plain_chat, content_of, files_in, sampling_fields, with_system
from tokend.daemon.shell.reconnecting import ReconnectingClient
from tokend.kernels.errors import BadRequest

_RETRY_TEMPERATURE = 0.8  # where the likeliest tokens would only give the same reply again


class Dialogue:
    """With a session, its file is the truth: each change reads it anew, under its lock, since `ask` may add to it."""

    def __init__(self, arguments: argparse.Namespace, *, interactive: bool) -> None:
        self._sampling = _checked(sampling_fields(arguments))
        self._interactive = interactive
        self._num_retries = 0
        self.client = ReconnectingClient(arguments.model, daemon_options(arguments))
        self.session: str | None = arguments.session
        self.system: str | None = arguments.system  # if set, it replaces the conversation's own at the next turn
        self.messages = [] if self.session is None else read_conversation(self.session)
        self.files: list[Document] = []  # for the next message
        self.unanswered: str | None = None  # the last message, if it got no reply

    def use_model(self, model: str | None) -> None:
        with ReconnectingClient(model, self.client.options) as client:
            if "chat" not in client.ready.features:
                raise no_template()
            self.client.take_over(client)

    def attach(self, paths: list[str]) -> None:
        self.files += read_documents(paths, self.files, images=True)

    def file_names(self) -> list[str]:
        """Of those that the model has been given, or is about to be."""
        sent = [name for each in self.messages for name in files_in(each)]
        return sent + [str(file.name) for file in self.files]

    def say(self, words: str) -> None:
        self.unanswered = words
        with self._latest() as messages:
            asked = [*with_system(messages, self.system), {"role": "user", "content": content_of(self.files, words)}]
            if (reply := self._reply(self._command(asked))) is None:
                return
            messages[:] = [*asked, reply]
        self.files, self.unanswered, self.system = [], None, None

    def retry(self) -> None:
        if self.unanswered is not None:
            self.say(self.unanswered)
            return
        with self._latest(unchanged=True) as messages:
            asked = with_system(messages[: _last_question(messages, "retry") + 1], self.system)
            if (reply := self._reply(self._varied(self._command(asked)))) is not None:
                messages[:] = [*asked, reply]

    def undo(self) -> str:
        """Says what it took back."""
        if self.unanswered is not None or self.files:
            pending = ["the message that got no reply"] * (self.unanswered is not None)
            pending += [str(file.name) for file in self.files]
            self.files, self.unanswered = [], None
            return " and ".join(pending)
        with self._latest(unchanged=True) as messages:
            del messages[_last_question(messages, "undo") :]
        return "the last message and its reply"

    def begin_anew(self) -> None:
        """Keeps the system prompt. A session is left as it is on disk."""
        self.messages = [each for each in self.messages if each.get("role") == "system"]
        self.session = None

    def save_as(self, name: str) -> None:
        if name == self.session:
            return
        with conversation(name) as messages:
            if messages:
                raise BadRequest(f"there is a session {name} already; choose another name")
            messages += self.messages
        self.session = name

    @contextlib.contextmanager
    def _latest(self, *, unchanged: bool = False) -> Iterator[list[JsonObject]]:
        """If it must be `unchanged`, a turn that the user has not seen is not touched."""
        stored = contextlib.nullcontext(list(self.messages)) if self.session is None else conversation(self.session)
        with stored as messages:
            if messages != self.messages:
                self.messages = list(messages)
                changed = f"another command has changed the session {self.session}"
                if unchanged:
                    raise BadRequest(f"{changed}, so nothing was done; repeat this to act on its last turn")
                note(f"{changed}; going on from there")
            yield messages
        self.messages = messages

    def _command(self, messages: list[JsonObject]) -> Generate:
        ready = self.client.ready
        advice = {name: value for name, value in ready.model.sampling.items() if name in Generate.__struct_fields__}
        max_tokens = CHAT_MAX_TOKENS + max(0, self._sampling.get("reasoning_budget", 0))
        command = replace(Generate(messages=messages, max_tokens=max_tokens), **advice | self._sampling)
        if command.reasoning_budget is not None:
            command = replace(command, template_args={"enable_thinking": command.reasoning_budget > 0})
        return as_plain_chat(command, ready)

    def _varied(self, command: Generate) -> Generate:
        self._num_retries += 1
        return replace(
            command,
            seed=None if command.seed is None else (command.seed + self._num_retries) % 2**64,
            temperature=command.temperature or _RETRY_TEMPERATURE,
            top_k=0 if command.top_k == 1 else command.top_k,
        )

    def _reply(self, command: Generate) -> JsonObject | None:
        """One that is stopped with Ctrl-C is kept as far as it got. None if it was stopped before its answer."""
        display = ReplyDisplay()
        try:
            with contextlib.closing(display):
                done = self.client.stream(command, display.add, resumes=True)
                display.finish(answer_in(done))
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            self.client.hang_up()
            note("stopped" if display.answer else "stopped; /retry asks again")
            return {"role": "assistant", "content": display.answer} if display.answer else None
        if done.finish == "context":
            remark("the reply was cut short because the model's context is full; /undo or /new makes room")
        elif problem := shortfall(done):
            remark(problem)
        return {"role": "assistant", "content": answer_in(done)}


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """The daemon would refuse a value out of range too, but only once a message had been typed."""
    for name, value in fields.items():
        try:
            msgspec.convert({name: value}, Generate)
        except msgspec.ValidationError as error:
            raise BadRequest(f"--{name.replace('_', '-')}: {str(error).partition(' - at ')[0]}") from None
    return fields


def _last_question(messages: list[JsonObject], action: str) -> int:
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            return index
    raise BadRequest(f"there is nothing to {action} yet")
