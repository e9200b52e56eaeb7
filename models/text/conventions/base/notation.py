"""The grammar of values in a notation that is JSON but for how it writes strings, keys and constants."""

import json
from typing import Any

from tokend.models.text.conventions.base.grammar import Grammar, literal
from tokend.models.text.conventions.base.schemas import Schema, branches, kind_of, require_only, resolve

COMMA = '"," " "?'
_TYPES = ("string", "number", "boolean", "null", "array", "object")


class Notation:
    """For one tool, whose schema is `root`."""

    def __init__(self, grammar: Grammar, root: Schema) -> None:
        self.grammar, self._root = grammar, root

    def string(self, schema: Schema) -> str:
        raise NotImplementedError

    def key(self, key: str | None, bare: str) -> str:
        """`bare` is the expression for the key as it is. `key` is None where the schema does not list it."""
        raise NotImplementedError

    def constant(self, value: bool | None) -> str:
        """As JSON writes it, or as a template prints it."""
        return f"({literal(json.dumps(value))} | {literal(str(value))})"

    def member(self, key: str | None, bare: str, schema: Schema) -> str:
        return f'{self.key(key, bare)} ":" " "? {self.value(schema)}'

    def value(self, schema: object) -> str:
        grammar = self.grammar
        match schema:
            case {"$ref": str(reference)}:
                return grammar.named((id(self._root), reference), lambda _: self.value(resolve(reference, self._root)))
            case {"anyOf": list(options)}:
                return grammar.either(map(self.value, options))
        return grammar.either(map(self._branch, branches(schema, self._root)))

    def _branch(self, schema: Schema) -> str:
        grammar = self.grammar
        match schema.get("type"):
            case "string":
                return self.string(schema)
            case _ if "enum" in schema:
                return grammar.either(map(self._exactly, schema["enum"]))
            case "number" | "integer":
                return grammar.json(schema)
            case "boolean":
                return grammar.either(map(self.constant, (True, False)))
            case "null":
                return self.constant(None)
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {grammar.members(schema, self.member, COMMA)} "}}"'
        require_only(schema)
        return grammar.named("any value", lambda _: self.value({"type": list(_TYPES)}))

    def _items(self, schema: Schema) -> str:
        require_only(schema, "items", "prefixItems", "minItems", "maxItems")
        least, most, others = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
        first = schema.get("prefixItems") or ([] if others is False else [others])
        first, rest = first[:most], '""'
        if others is not False and (most is None or most > len(first)):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f"({COMMA} {self.value(others)}){{{counts}}}"
        for at, item in reversed(list(enumerate(first))):
            rest = self.grammar.rule(f"{COMMA if at else ''} {self.value(item)} {rest}") + "?" * (at >= least)
        return rest

    def _exactly(self, value: Any) -> str:
        match kind_of(value):
            case "array":
                return self._branch(
                    {
                        "type": "array",
                        "prefixItems": [{"const": item} for item in value],
                        "items": False,
                        "minItems": len(value),
                    }
                )
            case "object":
                properties = {key: {"const": item} for key, item in value.items()}
                return self._branch({"type": "object", "properties": properties, "required": list(value)})
            case "number":
                return literal(json.dumps(value))
        return self.constant(value)
