"""The ways in which models write a call. Each reader gives None for text that is not one."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokend.models.text.messages import JsonObject

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
# A value ends at the closing tag that the next parameter follows, so it may hold such tags itself.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Qwen's templates print them
_NOT_JSON = object()


class Call(msgspec.Struct, frozen=True):
    name: str
    arguments: dict[str, Any]


def read_arguments(name: str, text: str) -> Call | None:
    arguments = _json(text.strip() or "{}")
    return Call(name, arguments) if isinstance(arguments, dict) else None


def read_json_call(text: str) -> Call | None:
    """`{"name": ..., "arguments": {...}}`, which Llama 3 writes with "parameters"."""
    match call := _json(text):
        case {"name": str(name)}:
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                return read_arguments(name, arguments)
            return Call(name, arguments) if isinstance(arguments, dict) else None
    return None


def read_json_calls(text: str) -> list[Call] | None:
    """One or more, with semicolons or line breaks between them."""
    calls, start = [], 0
    for gap in re.finditer(r"(?<=\})[\s;]+(?=\{)|[\s;]*\Z", text):
        if call := read_json_call(text[start : gap.start()]):
            calls.append(call)
            start = gap.end()
    return calls if calls and start == len(text) else None


def read_function_tag(text: str, tools: Sequence[JsonObject]) -> Call | None:
    """`<function=name>`, around Qwen's `<parameter=key>` tags or Llama 3's JSON."""
    function = _FUNCTION.fullmatch(text)
    if function is None:
        return None
    name, body = function[1], function[2]
    arguments, done = {}, 0
    while parameter := _PARAMETER.match(body, done):
        arguments[parameter[1]] = _typed(parameter[2], _schema(tools, name, parameter[1]))
        done = parameter.end()
    return Call(name, arguments) if done == len(body) else read_arguments(name, body)


def read_python_call(text: str) -> Call | None:
    """`name.call(key="value")`, for Llama 3's built-in tools."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(func=ast.Attribute(value=ast.Name(name), attr="call"), args=[], keywords=keywords):
                arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return read_arguments(name, msgspec.json.encode(arguments).decode())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return None


def offers(tools: Sequence[JsonObject], name: str) -> JsonObject | None:
    """The definition of a function, if it is among the tools."""
    functions = (tool.get("function", tool) for tool in tools)
    return next((function for function in functions if function["name"] == name), None)


def _schema(tools: Sequence[JsonObject], name: str, key: str) -> object:
    match offers(tools, name):
        case {"parameters": {"properties": dict(properties)}}:
            return properties.get(key)
    return None


def _types(schema: object) -> list[object]:
    match schema:
        case {"type": list(kinds)}:
            return kinds
        case {"type": kind}:
            return [kind]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [kind for option in options for kind in _types(option)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


def _typed(text: str, schema: object) -> object:
    """Tags do not quote their values, so only the tool's schema can tell the string "42" from the number."""
    value = _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else _json(text)
    kinds = _types(schema)
    if value is _NOT_JSON or ("string" in kinds and not (value is None and "null" in kinds)):
        return text
    return value


def _json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return _NOT_JSON
