"""Prepares a JSON Schema for llguidance.

Each node of the result is `{}`, an `anyOf`, a `$ref` into the root's `$defs`, or has one `type`. llguidance's options
are in the root's `x-guidance`, so the result serves alone and after Lark's `%json`.
"""

from typing import Any

from tokend.daemon.decoding.constraints.json_schema.document import Document
from tokend.daemon.decoding.constraints.json_schema.patterns import fault_in
from tokend.daemon.decoding.constraints.json_schema.writer import Writer
from tokend.models.text.conventions.base.grammar import JSON_LAYOUT

_STRICT = {"lenient": False, "coerce_one_of": False}
# Where other names are allowed, llguidance would take "\u0061" for one, though it spells the listed name "a".
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def prepare_schema(schema: Any, whole: bool = False) -> dict[str, Any]:
    """Raises ValueError with advice. Unless `whole`, optional properties that cannot be enforced are left out."""
    schema = _unwrapped(schema)
    if schema is False:
        raise ValueError("no value satisfies the schema `false`")
    try:
        document = Document(schema)
        writer = Writer(document, whole)
        prepared = writer.write()
    except RecursionError:
        raise ValueError(
            "it nests too deeply, or a `$ref` leads back to itself with no object or array between"
        ) from None
    options = JSON_LAYOUT | (_NO_UNICODE_ESCAPES if writer.has_listed_and_free_names else {})
    return {**prepared, "x-guidance": options | document.root.read("x-guidance", dict, {}) | _STRICT}


def enforceable_schema(parameters: Any) -> dict[str, Any] | None:
    """A tool's parameters, prepared, or None if that would leave the model unable to write one of them."""
    if isinstance(parameters, dict) and parameters.get("properties") == {} and not parameters.get("required"):
        combined = not parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
        parameters = parameters if combined else {"additionalProperties": False, **parameters}  # it takes none
    try:
        prepared = prepare_schema(parameters, whole=True)
    except (ValueError, TypeError, AttributeError, ArithmeticError):  # the last three, if it is malformed
        return None
    return None if fault_in(prepared) else prepared


def _unwrapped(schema: Any) -> Any:
    """The schema in OpenAI's `response_format`, or in the `{name, strict, schema}` within that."""
    if isinstance(schema, dict) and schema.get("type") == "json_schema":
        schema = schema.get("json_schema", {key: value for key, value in schema.items() if key != "type"})
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER_KEYS:
        return schema["schema"]
    return schema
