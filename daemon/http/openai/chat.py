"""`/v1/chat/completions`."""

# ruff: noqa: RUF012 (a Body is a Struct, which gives each instance its own empty defaults)

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.http.answers import Answer, Choice
from tokend.daemon.http.bodies import NumAlternatives, convert
from tokend.daemon.http.conversation import (
    Content,
    Effort,
    add_call,
    built_in_tool,
    function_call,
    part_texts,
    thinking_fields,
    with_images,
)
from tokend.daemon.http.errors import Refusal, unsupported
from tokend.daemon.http.openai.common import (
    ChoicesAnswer,
    ChoicesBody,
    ToolChoice,
    token_logprob,
    tool_fields,
)
from tokend.daemon.http.sampling import Limit, first_given
from tokend.daemon.protocol import limits as protocol_limits
from tokend.daemon.protocol.commands import JsonObject
from tokend.daemon.protocol.events import Token, ToolCallPiece


class Function(Struct):
    name: str
    arguments: str | JsonObject | None = None


class Call(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    """Clients send back all that they were given, and more. Only these fields reach the template."""

    role: str
    content: Content | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    prefix: bool | None = None  # DeepSeek's and Mistral's way to ask that the last message be continued
    audio: object = None
    function_call: object = None
    images: list[object] | None = None  # ollama's


class Prediction(Struct):
    content: Content


class Reasoning(Struct):
    """OpenRouter's form of `reasoning_effort`."""

    effort: Effort | None = None
    max_tokens: Limit | None = None
    enabled: bool | None = None


class Thinking(Struct):
    """Anthropic's and DeepSeek's form of it."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Limit | None = None


class ChatBody(ChoicesBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChoicesBody.REFUSED,
        "audio": (),
        "best_of": (1,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "reasoning_format": ("auto", "deepseek"),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=protocol_limits.LIST_ITEMS)]
    tools: list[JsonObject] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    prediction: Prediction | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: Limit | None = None  # the protocol's name, and then llama.cpp's two
    reasoning_budget_tokens: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def template_args(self) -> JsonObject:
        given: JsonObject = (
            {"continue_final_message": True} if self.continue_final_message or self.messages[-1].prefix else {}
        )
        if self.add_generation_prompt is not None:
            given["add_generation_prompt"] = self.add_generation_prompt
        return self.chat_template_kwargs | given

    def effort_and_budget(self) -> tuple[Effort | None, int | None]:
        reasoning, thinking = self.reasoning or Reasoning(), self.thinking or Thinking("adaptive")
        if reasoning.enabled is False or thinking.type == "disabled":
            return "none", None
        unlimited = -1 if reasoning.enabled or self.thinking else None
        effort = self.reasoning_effort or reasoning.effort
        named = self.reasoning_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        budget = first_given(*named, reasoning.max_tokens, thinking.budget_tokens)
        return effort, first_given(budget, None if effort else unlimited)


async def translate(body: ChatBody, model: str, client: AsyncClient) -> Answer:
    for index, tool in enumerate(body.tools):
        if tool.get("type", "function") != "function":
            raise built_in_tool(f"tools[{index}]", tool["type"])
        convert(tool.get("function"), Function, f"tools[{index}].function")
    if body.top_logprobs and not body.logprobs:
        raise Refusal("`top_logprobs` applies only if `logprobs` is true")
    commands = body.commands(
        client.ready,
        messages=[_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)],
        json_schema=body.schema(),
        logprobs=body.top_logprobs if body.logprobs else None,
        prediction=body.prediction and "".join(part_texts(body.prediction.content, "prediction.content")),
        **tool_fields(body.tools, body.tool_choice, body.parallel_tool_calls),
        **thinking_fields(client.ready, *body.effort_and_budget(), body.template_args()),
    )
    return ChatAnswer(body, model, commands)


def _message(message: Message, where: str) -> JsonObject:
    for field in ("audio", "function_call"):
        if getattr(message, field) is not None:
            raise unsupported(f"{where}.{field}")
    if message.images:
        raise unsupported(f"{where}.images", "give each image as a part of the content, of type image_url")
    content = first_given(message.content, message.refusal)
    if content is None and message.role not in ("assistant", "tool"):
        raise Refusal(f"`{where}.content` is missing")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
    }
    given, here = content or "", f"{where}.content"
    shown = "".join(part_texts(given, here)) if message.role == "assistant" else with_images(given, here, "")
    fields = {"role": message.role, "content": shown} | {name: value for name, value in optional.items() if value}
    for call in message.tool_calls or ():
        add_call(fields, call.id, call.function.name, call.function.arguments or "")
    return fields


class ChatAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        return b"".join(self.chunk(each, {"delta": {"role": "assistant", "content": ""}}) for each in self.choices)

    def piece(self, choice: Choice, token: Token) -> bytes:
        delta = {"reasoning_content": token.reasoning} if token.reasoning else {}
        if token.content:
            delta["content"] = token.content
        if token.logprob is not None:
            return self.chunk(choice, {"delta": delta, "logprobs": {"content": [token_logprob(token)]}})
        return self.chunk(choice, {"delta": delta}) if delta else b""

    def call_piece(self, choice: Choice, piece: ToolCallPiece) -> bytes:
        call: JsonObject = {"function": {"arguments": piece.arguments}}
        if piece.name is not None:
            call = function_call(piece.id, piece.name, piece.arguments)
        return self.chunk(choice, {"delta": {"tool_calls": [{"index": piece.index, **call}]}})

    def ending(self, choice: Choice) -> bytes:
        return self.chunk(choice, {"delta": {}}, _finish_reason(choice))

    def whole_choice(self, choice: Choice) -> JsonObject:
        done = choice.done
        message: JsonObject = {"role": "assistant", "content": done.content or (None if choice.calls else "")}
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        if choice.calls:
            message["tool_calls"] = choice.calls
        logprobs = (
            None if choice.command.logprobs is None else {"content": list(map(token_logprob, choice.scored_tokens))}
        )
        return {"message": message, "logprobs": logprobs, "finish_reason": _finish_reason(choice)}


def _finish_reason(choice: Choice) -> str:
    return "length" if choice.cut_short else "tool_calls" if choice.calls else "stop"
