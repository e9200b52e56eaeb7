"""What the conventions need to know of a tool's JSON schema, where its arguments are not written as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokend.models.text.messages import JsonObject

Schema = Mapping[str, Any]

_MAX_VISITS = 256  # parts of a schema looked at for one value. A parser does so on the engine's thread
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ANNOTATIONS = {"$defs", "definitions", "$schema", "x-guidance", "title", "description", "default", "examples"}


class Unenforceable(Exception):
    """The convention cannot write this schema's values, and no others."""


def parameters_by_name(tools: Iterable[JsonObject]) -> dict[str, Any]:
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") for function in functions}


def branches(schema: object, root: object) -> Iterator[Schema]:
    """A schema's alternatives. Each has one `type`, or an `enum` of one type, or allows values of any type."""
    todo = [schema]
    for _ in range(_MAX_VISITS):
        if not todo:
            return
        match node := todo.pop():
            case {"$ref": str(reference)}:
                todo.append(resolve(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
                todo += reversed(options)
            case {"const": value}:
                todo.append({"enum": [value]})
            case {"enum": list(values)}:
                for kind in dict.fromkeys(map(kind_of, values)):
                    yield {"type": kind, "enum": [value for value in values if kind_of(value) == kind]}
            case {"type": list(kinds)} if isinstance(node, dict):
                todo += [node | {"type": kind} for kind in reversed(kinds)]
            case _ if node is not False:
                yield node if isinstance(node, dict) else {}
    if todo:
        raise Unenforceable


def standing_alone(branch: Schema, root: Schema) -> Schema:
    """With what it needs of its root, to be given to llguidance."""
    shared = ("$defs", "x-guidance") if branch.get("type") in ("array", "object") else ()
    return {**branch, **{key: root[key] for key in shared if key in root}}


def resolve(reference: str, root: Any) -> object:
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~"), {}) if isinstance(root, dict) else {}
    return root


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


def require_only(schema: Schema, *keywords: str) -> None:
    if schema.keys() - _ANNOTATIONS - {"type", *keywords}:
        raise Unenforceable
