"""The chat behind a session's tokens, kept so that later messages can join it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import Count, JsonObject, WithInput
from tokend.daemon.protocol.events import Done
from tokend.kernels.errors import BadRequest, BadSnapshot, TooLarge
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.models.text.chat import Chat
    from tokend.models.text.replies import Reply


class Conversation(Struct, kw_only=True, omit_defaults=True):
    """Stored as JSON in snapshot files, which must open for ever: add fields with defaults, and change none."""

    version: Literal[1]
    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    template_args: JsonObject | None = None
    reply_start: Count  # the position from which tokens were decoded, not rendered
    reply_text: str = ""  # what the client was sent of them, which leaves out a stop string


class Conversations:
    """Its methods may be slow, and any thread may call them."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer

    def render(
        self, command: WithInput, tokens: Sequence[int], stored: bytes | None, limit: int | None
    ) -> tuple[list[int], bytes]:
        """A session's new tokens and conversation, from a command's `messages` and those that the session holds."""
        messages, tools, template_args = command.messages or [], command.tools, command.template_args
        if command.append and tokens:
            earlier = _required(stored)
            replies = [self._reply(earlier, tokens).message()] if len(tokens) > earlier.reply_start else []
            messages = [*earlier.messages, *replies, *messages]
            tools = earlier.tools if tools is None else tools
            template_args = (earlier.template_args or {}) | (template_args or {}) or None
        rendered = self._chat.encode(messages, tools, template_args, limit)
        conversation = Conversation(
            version=1, messages=messages, tools=tools, template_args=template_args, reply_start=len(rendered)
        )
        # The context does not bound this, because a template may leave out most of what it is given.
        if len(stored := msgspec.json.encode(conversation)) > limits.CONVERSATION_BYTES:
            raise TooLarge(f"the conversation would pass {limits.CONVERSATION_BYTES // limits.MIB} MiB; begin another")
        return rendered, stored

    def record_reply(self, stored: bytes, tokens: Sequence[int], done: Done) -> bytes:
        """Adds a decode, with which `tokens` end, to a conversation. `done` gets the whole reply so far, in parts."""
        conversation = _readable(stored)
        if conversation is None:
            return stored
        # Healing may have taken back the prompt's last tokens.
        conversation.reply_start = min(conversation.reply_start, len(tokens) - len(done.tokens or ()))
        conversation.reply_text += done.text or ""
        reply = self._reply(conversation, tokens)
        done.content, done.reasoning, done.tool_calls = reply.content, reply.reasoning, reply.tool_calls or None
        return msgspec.json.encode(conversation)

    @cached_property
    def _chat(self) -> "Chat":
        from tokend.models.text.chat import Chat

        return Chat(self._file, self._tokenizer)

    def _reply(self, conversation: Conversation, tokens: Sequence[int]) -> "Reply":
        from tokend.models.text.replies import parse_reply

        start = conversation.reply_start
        return parse_reply(self._tokenizer, tokens[:start], tokens[start:], conversation.reply_text, conversation.tools)


def _readable(stored: bytes) -> Conversation | None:
    try:
        return msgspec.json.decode(stored, type=Conversation)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None


def _required(stored: bytes | None) -> Conversation:
    if stored is None:
        raise BadRequest(
            "`messages` cannot be appended, because the session holds no conversation (a `rewind`, or a `prefill` "
            "of anything but messages, ends one); send all the messages without `append`"
        )
    if conversation := _readable(stored):
        return conversation
    raise BadSnapshot(
        "the conversation in the restored snapshot is damaged, or from a later version of tokend; "
        "send all the `messages` without `append`"
    )
