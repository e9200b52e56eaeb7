"""Builds a grammar for calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokend.models.text.conventions.base.literals import quoted
from tokend.models.text.conventions.base.scanner import Markers
from tokend.models.text.conventions.base.writer import JSON_ARGUMENTS, JSON_CALL, NATIVE

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}
ANY_TEXT = "/(?s:.*)/"
# A model that may write any whitespace can go on doing so for good.
SPACE = r"/[ \n]{1,4}/?"
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    """Its methods return expressions, which a space joins in sequence."""

    def __init__(self, markers: Markers, tools: Mapping[str, Schema | None], parallel: bool) -> None:
        self.markers = markers
        self._tools = {name: _of_an_object(schema) for name, schema in tools.items()}
        self._parallel = parallel
        self._names: dict[str, str] = {}  # by definition, so that tools share what they have in common
        self._lines: list[str] = []

    def lark(self, native: str) -> str:
        """Besides a convention's own calls it takes the rest of one in JSON, once the parser has seen its name."""
        named = self.any_tool(lambda name, schema: f"{self.text(quoted(name))} {SPACE} {self.json(schema)}")
        forms = {
            NATIVE: native,
            # The parser lets go where the call ends, which may be in the middle of a token.
            JSON_CALL: f'{named} {SPACE} "}}" {ANY_TEXT}',
            JSON_ARGUMENTS: f"{named} {ANY_TEXT}",
        }
        start = self.either(f"{self.rule(self.text(form))} {self.rule(rest)}" for form, rest in forms.items())
        return "\n".join([f"start: {start}", *self._lines, ""])

    def rule(self, definition: str, prefix: str = "r") -> str:
        if (key := f"{prefix}:{definition}") not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key], definition)
        return self._names[key]

    def terminal(self, definition: str) -> str:
        return self.rule(definition, "T")

    def new_name(self, prefix: str = "r") -> str:
        self._lines.append("")
        return f"{prefix}{len(self._lines)}"

    def define(self, name: str, definition: str) -> None:
        self._lines.append(f"{name}: {definition}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def text(self, text: str) -> str:
        """Text in which markers may be spelled."""
        parts = (f"<[{part}]>" if isinstance(part, int) else literal(part) for part in self.markers.split(text))
        return " ".join(parts) or '""'

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT}))

    def any_tool(self, call: Callable[[str, Schema], str]) -> str:
        """`call` gives the expression for a tool's name and schema."""
        return self.either(call(name, schema) for name, schema in self._tools.items())

    def several(self, call: str, between: str) -> str:
        return f"{call} ({between} {call})*" if self._parallel else call

    def json_call(self, arguments_key: str = "arguments", more: str = "") -> str:
        """`{"name": ..., "arguments": {...}}`, with `more` before its closing brace."""
        key = f'"," {SPACE} {literal(quoted(arguments_key) + ":")} " "?'
        named = self.any_tool(lambda name, schema: f"{literal(quoted(name))} {key} {self.json(schema)}")
        return self.rule(f'"{{" {SPACE} "\\"name\\":" " "? {named} {more} {SPACE} "}}"')


def literal(text: str) -> str:
    return quoted(text).replace("\x7f", "\\u007f")


def _of_an_object(schema: Schema | None) -> Schema:
    """Arguments are an object, whatever else the schema allows."""
    kinds = (schema or {}).get("type", "object")
    return {**schema, "type": "object"} if schema is not None and "object" in kinds else ANY_OBJECT
