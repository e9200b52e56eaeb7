"""What `/v1/responses` is sent: items, which become messages, and tools."""

# ruff: noqa: RUF012 (a Body is a Struct, which gives each instance its own empty defaults)

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from tokend.daemon.http import limits
from tokend.daemon.http.bodies import NumAlternatives, convert
from tokend.daemon.http.conversation import (
    Content,
    Effort,
    add_call,
    built_in_tool,
    function_tool,
    part_texts,
    thinking_fields,
    unseal_thought,
    with_images,
)
from tokend.daemon.http.errors import Refusal, unsupported
from tokend.daemon.http.openai.common import Format, OpenAIBody, ToolChoice, qualified, tool_fields
from tokend.daemon.http.openai.store import ResponseStore
from tokend.daemon.http.sampling import Limit
from tokend.daemon.protocol import limits as protocol_limits
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Ready


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Struct):
    content: list[JsonObject] = []
    summary: list[JsonObject] = []
    encrypted_content: str | None = None


class CallItem(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class OutputItem(Struct):
    output: Content
    call_id: str | None = None  # Codex also reports on functions that the model never called
    name: str | None = None
    namespace: str | None = None


class FunctionTool(Struct):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Namespace(Struct):
    name: str
    tools: list[JsonObject]


class Reasoning(Struct):
    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: Literal["standard"] | None = None


class Text(Struct):
    format: Format | None = None
    verbosity: str | None = None


class ResponsesBody(OpenAIBody, kw_only=True):
    NAMES: ClassVar[Mapping[str, str]] = {"json_schema": "text.format", "messages": "input"}
    IGNORED: ClassVar[frozenset[str]] = OpenAIBody.IGNORED | {
        *("access_programs", "background_options", "client_metadata", "image", "storage_routing"),
        "max_tool_calls",  # it counts only calls of built-in tools
    }
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **OpenAIBody.REFUSED,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[JsonObject], Meta(max_length=protocol_limits.LIST_ITEMS)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Limit | None = None
    tools: list[JsonObject] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: JsonObject = {}
    include: list[str] = []
    top_logprobs: NumAlternatives = 0
    metadata: JsonObject = {}
    prompt_cache_options: JsonObject = {}
    chat_template_kwargs: JsonObject = {}

    def items(self, store: ResponseStore) -> list[tuple[str, JsonObject]]:
        """The whole conversation, each item with its path in the request."""
        items = []
        if self.previous_response_id is not None:
            history = store.conversation(self.previous_response_id, "`previous_response_id`")
            items = [("previous_response_id", item) for item in history]
        room = limits.BODY_BYTES  # for the items that it only names
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(given):
            where = f"input[{index}]"
            if (item.get("type") or ("message" if "role" in item else "item_reference")) == "item_reference":
                stored = store.item(convert(item.get("id"), str, f"{where}.id"), f"`{where}`")
                if (room := room - len(stored)) < 0:
                    raise Refusal("the items that `input` refers to are larger than a body may be", 413)
                item = msgspec.json.decode(stored)
            items.append((where, item))
        return items

    def functions(self) -> Iterator[tuple[str | None, FunctionTool]]:
        """Each with its namespace."""
        for index, tool in enumerate(self.tools):
            where = f"tools[{index}]"
            if tool.get("type") == "namespace":
                namespace = convert(tool, Namespace, where)
                yield from (
                    (namespace.name, _function(each, f"{where}.tools[{at}]")) for at, each in enumerate(namespace.tools)
                )
            else:
                yield None, _function(tool, where)

    def command(self, ready: Ready, items: list[tuple[str, JsonObject]]) -> Generate:
        text = convert(self.text, Text, "text")
        if text.verbosity not in (None, "medium"):
            raise unsupported("text.verbosity")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        self.note_origin(len(messages), "instructions")
        for where, item in items:
            _add_item(messages, item, where)
            self.note_origin(len(messages), where)
        if not messages:
            raise Refusal("`input` is missing or empty; give a text, or at least one item")
        tools = [
            function_tool(qualified(namespace, each.name), each.description, each.parameters)
            for namespace, each in self.functions()
        ]
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        [command] = self.commands(
            ready,
            0 if self.prompt_cache_options.get("prewarm") else self.max_output_tokens,
            messages=messages,
            json_schema=text.format.constraint("text.format") if text.format else None,
            logprobs=self.top_logprobs if scored else None,
            **tool_fields(tools, self.tool_choice, self.parallel_tool_calls),
            **thinking_fields(
                ready, self.reasoning.effort if self.reasoning else None, None, self.chat_template_kwargs
            ),
        )
        return command


def _function(tool: JsonObject, where: str) -> FunctionTool:
    if tool.get("type") != "function":
        raise built_in_tool(where, tool.get("type"))
    return convert(tool, FunctionTool, where)


def _add_item(messages: list[JsonObject], item: JsonObject, where: str) -> None:
    """The items of one reply become one message again, so that it renders as the tokens that are in the cache."""
    match item.get("type") or "message":
        case "message":
            message = convert(item, MessageItem, where)
            content, here = message.content, f"{where}.content"
            if message.role != "assistant":
                messages.append({"role": message.role, "content": with_images(content, here, "\n")})
            elif messages and "tool_calls" in messages[-1]:  # it followed the calls, whose results must come next
                messages[-1]["content"] += "".join(part_texts(content, here))
            else:
                _reply(messages, lacking="content")["content"] = "".join(part_texts(content, here))
        case "reasoning":
            reasoning = convert(item, ReasoningItem, where)
            given = "".join(part_texts(reasoning.content, f"{where}.content"))
            summary = "\n\n".join(part_texts(reasoning.summary, f"{where}.summary"))
            if thought := given or unseal_thought(reasoning.encrypted_content) or summary:
                _reply(messages, lacking="reasoning_content")["reasoning_content"] = thought
        case "function_call" if item.get("status") == "incomplete":
            pass  # it was cut short, and the message after it has its text
        case "function_call":
            call = convert(item, CallItem, where)
            add_call(_reply(messages), call.call_id, qualified(call.namespace, call.name), call.arguments)
        case "function_call_output":
            output = convert(item, OutputItem, where)
            result = with_images(output.output, f"{where}.output", "\n")
            named = {"name": qualified(output.namespace, output.name)} if output.name else {}
            messages.append(
                {"role": "tool", "content": result} | ({"tool_call_id": output.call_id} if output.call_id else named)
            )
        case kind:
            raise unsupported(where, f"an item of type {str(kind)[:60]!r} has no meaning to this server")


def _reply(messages: list[JsonObject], lacking: str = "") -> JsonObject:
    """The assistant's last message, or a new one if that has the field already."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
