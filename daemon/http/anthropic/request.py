"""What `/v1/messages` is sent: content blocks, which become messages, and tools."""

# ruff: noqa: RUF012 (a Body is a Struct, which gives each instance its own empty defaults)

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from tokend.daemon.http.bodies import convert
from tokend.daemon.http.conversation import (
    Content,
    Effort,
    built_in_tool,
    function_call,
    function_tool,
    inline_image,
    joined,
    named_tool,
    not_text,
    part_texts,
    thinking_fields,
    unseal_thought,
)
from tokend.daemon.http.errors import Refusal, unsupported
from tokend.daemon.http.sampling import SamplingBody
from tokend.daemon.protocol import limits as protocol_limits
from tokend.daemon.protocol.commands import Count, Generate, JsonObject
from tokend.daemon.protocol.events import Ready

# Claude Code opens its system prompt with this. It says nothing to a model, and changes with every request, so that
# nothing after it would ever be found in the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*(?:;|$))*\n*", re.MULTILINE)
_BETWEEN_BLOCKS = "\n\n"


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolUse(Struct):
    id: str
    name: str
    input: JsonObject


class ToolResult(Struct):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class Thought(Struct):
    thinking: str = ""
    signature: str = ""


class Tool(Struct):
    name: str
    input_schema: JsonObject
    description: str | None = None
    input_examples: list[JsonObject] = []


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None
    task_budget: object = None


class ContextManagement(Struct):
    edits: list[JsonObject] = []


class MessagesBody(SamplingBody, kw_only=True):
    NAMES: ClassVar[Mapping[str, str]] = {"json_schema": "output_config.format", "stop": "stop_sequences"}
    IGNORED: ClassVar[frozenset[str]] = SamplingBody.IGNORED | {
        *("betas", "billing_policy", "cache_control", "diagnostics", "fallback_credit_token", "fallbacks"),
        *("inference_geo", "server_timeout_minutes", "service_tier", "speed", "user_profile_id"),
        "workspace_id",
    }
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **SamplingBody.REFUSED,
        **dict.fromkeys(("compaction", "container", "resumption", "thread"), ()),
        "mcp_servers": ([],),
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=protocol_limits.LIST_ITEMS)]
    system: Content = ""
    stop_sequences: list[str] = []
    tools: list[JsonObject] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # its older name
    context_management: ContextManagement | None = None
    chat_template_kwargs: JsonObject = {}

    def command(self, ready: Ready) -> Generate:
        config, choice = self.output_config or OutputConfig(), self.tool_choice or ToolChoice()
        if config.task_budget is not None:
            raise unsupported("output_config.task_budget")
        for index, edit in enumerate(self.context_management.edits if self.context_management else ()):
            # Which earlier thoughts a model sees is its template's choice anyway.
            if not str(edit.get("type")).startswith("clear_thinking"):
                raise unsupported(f"context_management.edits[{index}]", "this server never edits a conversation")
        if choice.type == "tool" and choice.name is None:
            raise Refusal("`tool_choice.name` is missing")

        messages = self._messages()
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        template_args = self.chat_template_kwargs | ({"continue_final_message": True} if continues else {})
        # As at Anthropic, a model thinks only when it is asked to.
        if self.thinking is None or self.thinking.type == "disabled":
            thinking = thinking_fields(ready, "none", None, template_args)
        else:
            budget = self.thinking.budget_tokens
            thinking = thinking_fields(
                ready, config.effort, -1 if budget is None and not config.effort else budget, template_args
            )
        format = config.format or self.output_format
        [command] = self.commands(
            ready,
            messages=messages,
            stop=[stop for stop in self.stop_sequences if stop] or None,
            json_schema=format.schema if format else None,
            tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)] or None,
            tool_choice={"any": "required", "tool": named_tool(choice.name or "")}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            **thinking,
        )
        return command

    def _messages(self) -> list[JsonObject]:
        parts = (_BILLING_HEADER.sub("", text) for text in part_texts(self.system, "system"))
        system = _BETWEEN_BLOCKS.join(filter(None, parts))
        messages = [{"role": "system", "content": system}] if system else []
        self.note_origin(len(messages), "system")
        for index, given in enumerate(self.messages):
            blocks = [{"type": "text", "text": given.content}] if isinstance(given.content, str) else given.content
            where = f"messages[{index}].content"
            messages += [_reply(blocks, where)] if given.role == "assistant" else _turns(given.role, blocks, where)
            self.note_origin(len(messages), f"messages[{index}]")
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:  # there is nothing to continue
            messages.pop()
        return messages


def _tool(given: JsonObject, where: str) -> JsonObject:
    if given.get("type") not in (None, "custom"):
        raise built_in_tool(where, given["type"])
    tool = convert(given, Tool, where)
    schema = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
    return function_tool(tool.name, tool.description, schema)


def _reply(blocks: list[JsonObject], where: str) -> JsonObject:
    """The blocks of one reply become one message again, so that it renders as the tokens that are in the cache."""
    content = reasoning = ""
    calls = []
    for index, block in enumerate(blocks):
        here = f"{where}[{index}]"
        match block.get("type"):
            case "thinking" | "redacted_thinking":
                thought = convert(block, Thought, here)
                reasoning += thought.thinking or unseal_thought(thought.signature)
            case "tool_use":
                use = convert(block, ToolUse, here)
                calls.append(function_call(use.id, use.name, use.input))
            case _:
                content += _text(block, here)
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {name: value for name, value in optional.items() if value}


def _turns(role: str, blocks: list[JsonObject], where: str) -> Iterator[JsonObject]:
    """Each tool's result, and then the rest."""
    pieces = []
    for index, block in enumerate(blocks):
        here = f"{where}[{index}]"
        if block.get("type") == "tool_result":
            result = convert(block, ToolResult, here)
            yield {"role": "tool", "content": _outcome(result, f"{here}.content"), "tool_call_id": result.tool_use_id}
        else:
            pieces.append(_text_or_image(block, here))
    if pieces or not blocks:
        yield {"role": role, "content": joined(pieces, _BETWEEN_BLOCKS)}


def _outcome(result: ToolResult, where: str) -> Content:
    content = result.content
    if not isinstance(content, str):
        content = joined((_text_or_image(each, f"{where}[{at}]") for at, each in enumerate(content)), _BETWEEN_BLOCKS)
    if not result.is_error:
        return content
    mark = "Error: "  # templates have no field for that
    return mark + content if isinstance(content, str) else [{"type": "text", "text": mark}, *content]


def _text_or_image(block: JsonObject, where: str) -> str | JsonObject:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return inline_image(f"data:;base64,{data}", where)  # the daemon tells the format from the data
        case {"type": "image"}:
            return inline_image(source.get("url") if isinstance(source := block.get("source"), dict) else None, where)
    return _text(block, where)


def _text(block: JsonObject, where: str) -> str:
    match block:
        case {"type": "text"}:
            return convert(block.get("text"), str, f"{where}.text")
        case {"type": "document", "citations": {"enabled": True}}:
            raise unsupported(f"{where}.citations")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return "\n".join(str(part) for part in (block.get("title"), block.get("context"), text) if part)
    raise not_text(where, block.get("type"))
