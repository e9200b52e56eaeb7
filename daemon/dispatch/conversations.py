"""The chat behind a session's tokens, kept so that later messages can join it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from tokend.daemon.decoding.options import Decoded
from tokend.daemon.engine.requests import Context
from tokend.daemon.protocol.commands import Count, JsonObject, WithInput
from tokend.daemon.protocol.events import Done
from tokend.kernels.errors import BadRequest, BadSnapshot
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
    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer

    def render(self, command: WithInput, held: Context, limit: int | None) -> Context:
        """The whole context for a command's `messages`."""
        messages, tools, template_args = command.messages or [], command.tools, command.template_args
        if command.append and held.tokens:
            earlier = _required(held)
            replies = [self._reply(earlier, held.tokens).message()] if len(held.tokens) > earlier.reply_start else []
            messages = [*earlier.messages, *replies, *messages]
            tools = earlier.tools if tools is None else tools
            template_args = (earlier.template_args or {}) | (template_args or {}) or None
        tokens = self._chat.encode(messages, tools, template_args, limit)
        conversation = Conversation(
            version=1, messages=messages, tools=tools, template_args=template_args, reply_start=len(tokens)
        )
        return Context(tokens, msgspec.json.encode(conversation))

    def record(self, context: Context, decoded: Decoded) -> bytes | None:
        """The conversation to store after a decode, whose tokens `context` already holds."""
        conversation = _readable(context)
        if conversation is None:
            return context.conversation
        # Healing may have taken back the prompt's last tokens.
        conversation.reply_start = min(conversation.reply_start, len(context.tokens) - len(decoded.tokens))
        conversation.reply_text += decoded.text
        return msgspec.json.encode(conversation)

    def describe_reply(self, context: Context, done: Done) -> None:
        """Takes apart all that has been decoded since the last message, if the session is a chat."""
        if conversation := _readable(context):
            reply = self._reply(conversation, context.tokens)
            done.content = reply.content
            done.reasoning = reply.reasoning
            done.tool_calls = reply.tool_calls or None

    @cached_property
    def _chat(self) -> "Chat":
        from tokend.models.text.chat import Chat

        return Chat(self._file, self._tokenizer)

    def _reply(self, conversation: Conversation, tokens: Sequence[int]) -> "Reply":
        from tokend.models.text.replies import parse_reply

        start = conversation.reply_start
        return parse_reply(self._tokenizer, tokens[:start], tokens[start:], conversation.reply_text, conversation.tools)


def _readable(context: Context) -> Conversation | None:
    try:
        return msgspec.json.decode(context.conversation, type=Conversation) if context.conversation else None
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None


def _required(context: Context) -> Conversation:
    if context.conversation is None:
        raise BadRequest(
            "`messages` cannot be appended, because the session holds no conversation (a `rewind`, or a `prefill` "
            "of anything but messages, ends one); send all the messages without `append`"
        )
    if conversation := _readable(context):
        return conversation
    raise BadSnapshot(
        "the conversation in the restored snapshot is damaged, or from a later version of tokend; "
        "send all the `messages` without `append`"
    )
