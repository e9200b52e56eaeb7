"""Prepares a JSON Schema for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

# A model that may write any whitespace can go on doing so for good.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_STRICT = {"lenient": False, "coerce_one_of": False}


def prepare_schema(schema: Mapping[str, Any] | bool) -> dict[str, Any]:
    """With llguidance's options in it."""
    if schema is False:
        raise ValueError("no value satisfies the schema `false`")
    schema = {} if schema is True else schema
    return {**schema, "x-guidance": {**_SPACING, **schema.get("x-guidance", {}), **_STRICT}}


def enforceable_schema(schema: Mapping[str, Any] | bool) -> dict[str, Any] | None:
    """The schema as Lark's `%json` takes it, or None if it cannot be enforced."""
    try:
        prepared = prepare_schema(schema)
    except (ValueError, TypeError):
        return None
    grammar = LLMatcher.grammar_from_lark(f"start: %json {json.dumps(prepared)}")
    return None if LLMatcher.validate_grammar(grammar) else prepared
