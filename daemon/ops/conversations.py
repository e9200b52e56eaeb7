"""The chat behind a session's tokens, kept so that later messages can join it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from tokend.daemon.lazy import shared_property
from tokend.daemon.protocol import limits
from tokend.daemon.protocol.commands import Count, JsonObject, NamedToolChoice, SamplingCommand, WithInput
from tokend.daemon.protocol.events import Done
from tokend.daemon.protocol.rules import forces_call
from tokend.kernels.errors import BadRequest, BadSnapshot, TooLarge
from tokend.models.gguf_file import GGUFFile
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.replies import ReplySetting
    from tokend.models.text.chat import Chat, ImageLayouts, Rendered
    from tokend.models.text.conventions import Convention

_CONTINUE = "continue_final_message"


class Conversation(Struct, kw_only=True, omit_defaults=True):
    """Stored as JSON in snapshot files, which must open for ever: add fields with defaults, and change none."""

    version: Literal[1]
    messages: list[JsonObject]  # an image is a bare part, whose picture the session has
    tools: list[JsonObject] | None = None
    template_args: JsonObject | None = None
    reply_start: Count  # the position from which tokens were decoded, not rendered
    reply_text: str = ""  # their text, less any stop string
    reply_overlap: Count = 0  # their first bytes, which spell again what healing took off the prompt
    reply: JsonObject | None = None  # as a message, with the parts that the last `done` gave


class Conversations:
    """Its methods may be slow, and any thread may call them."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer
        template = file.metadata.get("tokenizer.chat_template.tool_use") or file.metadata.get("tokenizer.chat_template")
        self.template = template if isinstance(template, str) else ""  # the one that shows the model's convention

    def render(
        self,
        command: WithInput,
        tokens: Sequence[int],
        stored: bytes | None,
        limit: int | None,
        images: "ImageLayouts | None" = None,
    ) -> tuple["Rendered", bytes]:
        """A session's new tokens and conversation, from a command's `messages` and those that the session holds."""
        messages, tools, template_args = command.messages or [], command.tools, command.template_args
        if command.append and tokens:
            earlier = _required(stored)
            messages = [*self._with_reply(earlier, tokens), *messages]
            tools = earlier.tools if tools is None else tools
            lasting = {name: value for name, value in (earlier.template_args or {}).items() if name != _CONTINUE}
            template_args = lasting | (template_args or {}) or None
        rendered = self._chat.render(messages, tools, template_args, limit, images)
        conversation = Conversation(
            version=1, messages=messages, tools=tools, template_args=template_args, reply_start=len(rendered.tokens)
        )
        # The context does not bound this, because a template may leave out most of what it is given.
        if len(stored := msgspec.json.encode(conversation)) > limits.CONVERSATION_BYTES:
            raise TooLarge(f"the conversation would pass {limits.CONVERSATION_BYTES // limits.MIB} MiB; begin another")
        return rendered, stored

    def setting(self, command: SamplingCommand, stored: bytes | None, resumable: bool) -> "ReplySetting | None":
        """For a decode of a session's reply. None if the session holds no conversation."""
        conversation = None if stored is None else _readable(stored)
        if conversation is None:
            if forces_call(command) or command.reasoning_budget is not None:
                field = "tool_choice" if forces_call(command) else "reasoning_budget"
                raise BadRequest(f"`{field}` applies only in a conversation; give `messages`, or leave it out")
            return None
        tools = conversation.tools or []
        if forces_call(command) and not tools:
            raise BadRequest("`tool_choice` asks for a call, but the conversation has no `tools`; give some")
        if isinstance(choice := command.tool_choice, NamedToolChoice):
            tools = [tool for tool in tools if tool.get("function", tool)["name"] == choice.function.name]
            if not tools:
                raise BadRequest(f"`tool_choice` names {choice.function.name[:80]!r}, which is not among the `tools`")
        return self._setting(conversation, tools, resumable)

    def record_reply(self, stored: bytes, before: Sequence[int], lead: Sequence[int], done: Done) -> bytes:
        """Adds a decode to a conversation. It began with the context `before`, which ends in the decoder's `lead`."""
        from tokend.models.text.conventions import Reply

        conversation = _readable(stored)
        if conversation is None:
            return stored
        # Healing may have taken back the prompt's last tokens.
        start = min(conversation.reply_start, len(before) - (done.healed or 0))
        conversation.reply_overlap += len(self._spell(before[start : conversation.reply_start]))
        conversation.reply_start = start
        conversation.reply_text += self._spell(lead).decode(errors="replace") + (done.text or "")
        conversation.reply = Reply(done.content or "", done.reasoning, done.tool_calls or []).message()
        return msgspec.json.encode(conversation)

    @shared_property
    def _convention(self) -> "Convention":
        from tokend.models.text.conventions import choose_convention

        return choose_convention(self._tokenizer, self.template)

    @shared_property
    def _chat(self) -> "Chat":
        from tokend.models.text.chat import Chat

        return Chat(self._file, self._tokenizer)

    def _setting(self, conversation: Conversation, tools: list[JsonObject], resumable: bool) -> "ReplySetting":
        from tokend.daemon.decoding.replies import ReplySetting

        return ReplySetting(self._convention, tools, conversation.reply_start, conversation.reply_overlap, resumable)

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.piece, tokens))

    def _with_reply(self, conversation: Conversation, tokens: Sequence[int]) -> list[JsonObject]:
        """Its messages, and whatever has been decoded since."""
        if len(tokens) <= conversation.reply_start:
            return conversation.messages
        reply = conversation.reply or self._parse_reply(conversation, tokens)
        if conversation.messages and (conversation.template_args or {}).get(_CONTINUE):
            return [*conversation.messages[:-1], _continued(conversation.messages[-1], reply)]
        return [*conversation.messages, reply]

    def _parse_reply(self, conversation: Conversation, tokens: Sequence[int]) -> JsonObject:
        """For a conversation from a release that stored only the reply's text."""
        setting = self._setting(conversation, conversation.tools or [], resumable=False)
        parser, texts = setting.parser(tokens, SamplingCommand()), list(setting.texts(tokens))
        whole = "".join(text for _, text in texts)
        room = len(conversation.reply_text if whole.startswith(conversation.reply_text) else whole)
        for token, text in texts:
            parser.feed(token, text[: max(room, 0)])
            room -= len(text)
        parser.finish()
        return parser.reply().message()


def _continued(given: JsonObject, reply: JsonObject) -> JsonObject:
    """A message, with the reply that went on from its end."""
    from tokend.models.text.history import REASONING_FIELDS
    from tokend.models.text.messages import prepare_messages

    [message] = prepare_messages([given])
    message = {name: value for name, value in message.items() if name not in REASONING_FIELDS[1:]}
    if isinstance(message["content"], list):
        reply = reply | {"content": [{"type": "text", "text": reply.get("content") or ""}]}
    added = [name for name in ("content", "reasoning_content", "tool_calls") if name in reply]
    return message | {name: message[name] + reply[name] if name in message else reply[name] for name in added}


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
