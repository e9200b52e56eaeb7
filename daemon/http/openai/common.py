"""What OpenAI's dialects share."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from msgspec import Struct

from tokend.daemon.http.answers import Answer, Choice, data_event
from tokend.daemon.http.bodies import NumChoices
from tokend.daemon.http.conversation import named_tool
from tokend.daemon.http.errors import Refusal, unsupported
from tokend.daemon.http.sampling import SamplingBody
from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Alternative, Token

ToolChoice = Literal["auto", "none", "required", "any"] | JsonObject


class OpenAIBody(SamplingBody, kw_only=True):
    IGNORED: ClassVar[frozenset[str]] = SamplingBody.IGNORED | {
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier"),
    }
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {**SamplingBody.REFUSED, "moderation": ()}


class Schema(Struct):
    schema: JsonObject | None = None


class Format(Struct):
    """Chat nests the schema in `json_schema`. Responses, and llama.cpp's `json_object`, give it directly."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    schema: JsonObject | None = None

    def constraint(self, where: str) -> JsonObject | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise Refusal(f"`{where}` is of type json_schema, but has no schema; give one")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(OpenAIBody, kw_only=True):
    NAMES: ClassVar[Mapping[str, str]] = {
        "json_schema": "response_format",
        "template_args": "chat_template_kwargs",
        "tokens": "prompt",
        "text": "prompt",
    }

    n: NumChoices = 1
    response_format: Format | None = None
    stream_options: StreamOptions | None = None

    @property
    def num_copies(self) -> int:
        return self.n

    def schema(self) -> JsonObject | None:
        return self.response_format.constraint("response_format") if self.response_format else None


class ChoicesAnswer(Answer):
    """The frame of a completion and of a chat completion: a list of choices, and the usage."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: ChoicesBody, model: str, commands: Sequence[Generate]) -> None:
        super().__init__(body, model, commands)
        self._n = body.n
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._frame = {
            "id": self.ID_PREFIX + self.id,
            "object": self.CHUNK_OBJECT,
            "created": self.created,
            "model": model,
        }

    def whole_choice(self, choice: Choice) -> JsonObject:
        raise NotImplementedError

    def chunk(self, choice: Choice, fields: JsonObject, finish_reason: str | None = None) -> bytes:
        chunk = {**self._frame, "choices": [{"index": choice.index, **fields, "finish_reason": finish_reason}]}
        return data_event(chunk | self.remarks() if finish_reason else chunk)

    def closing(self) -> bytes:
        usage = data_event({**self._frame, "choices": [], "usage": self._usage()}) if self._include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def whole(self) -> object:
        choices = [{"index": choice.index, **self.whole_choice(choice)} for choice in self.choices]
        return {**self._frame, "object": self.OBJECT, "choices": choices, "usage": self._usage(), **self.remarks()}

    def _usage(self) -> JsonObject:
        prompts = self.choices[:: self._n]  # each counts once, however many choices it has
        prompt = sum(choice.num_prompt_tokens for choice in prompts)
        completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.num_reasoning_tokens for each in self.choices)},
        }


def tool_fields(tools: list[JsonObject], choice: ToolChoice, parallel: bool) -> JsonObject:
    """A command's fields for `tools`, which are in the protocol's shape already."""
    chosen: object = "required" if choice == "any" else choice
    if isinstance(choice, dict):
        if choice.get("type") == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            match allowed:
                case {"mode": "auto" | "required" as chosen, "tools": list(named)}:
                    names = {_function_name(each) for each in named}
                    tools = [tool for tool in tools if tool["function"]["name"] in names]
                case _:
                    raise Refusal("`tool_choice` of type allowed_tools needs a mode and a list of tools")
        else:
            chosen = named_tool(_function_name(choice))
    return {"tools": tools or None, "tool_choice": chosen, "parallel_tool_calls": parallel}


def _function_name(choice: object) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name), "namespace": str(namespace)}:
            return qualified(namespace, name)
        case {"type": "function", "name": str(name)}:
            return name
    raise unsupported("tool_choice", 'give "auto", "none", "required", or a function by its name')


def qualified(namespace: str | None, name: str) -> str:
    """The one name by which the model knows a function in a namespace."""
    return f"{namespace}__{name}" if namespace else name


def token_logprob(token: Token) -> JsonObject:
    """As chat completions and responses give it."""
    return _scored(token) | {"top_logprobs": [_scored(alternative) for alternative in token.top or ()]}


def _scored(token: Token | Alternative) -> JsonObject:
    data = token.text.encode() if token.bytes is None else bytes(token.bytes)
    return {"token": data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(data)}
