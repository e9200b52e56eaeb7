"""What the keywords about one type of value say of a shape. Those that combine schemas are in logic.py."""

import math
from collections.abc import Iterator
from typing import Any

from tokend.daemon.decoding.constraints.json_schema.document import Schema
from tokend.daemon.decoding.constraints.json_schema.shapes import Bound, Shape, exact, extended, type_of

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_MEMBERS = {"array": {"items", "prefixItems"}, "object": {"properties", "patternProperties", "additionalProperties"}}


def satisfying(shape: Shape, schema: Schema) -> list[Shape]:
    types = _types(schema)
    if shape.type not in types and not (shape.type == "number" and "integer" in types):
        return []
    changes: dict[str, Any] = {}
    if shape.type in _SIZES:
        least, most = _sizes(shape, schema)
        changes |= {"min_size": max(shape.min_size, least), "max_size": min(shape.max_size, most)}
    if not schema.keys().isdisjoint(_MEMBERS.get(shape.type, ())):
        changes["members"] = extended(shape.members, [schema])
    match shape.type:
        case "number":
            low, high = _bounds(schema)
            changes |= {"low": max(shape.low, low), "high": max(shape.high, high)}
            changes["integer"] = shape.integer or "number" not in types
            if divisor := schema.read("multipleOf", int | float):
                changes["divisors"] = extended(shape.divisors, [abs(exact(divisor))])
        case "string":
            if pattern := schema.read("pattern", str):
                changes["patterns"] = extended(shape.patterns, [(pattern, True)])
            if schema.get("format") in FORMATS:
                changes["formats"] = extended(shape.formats, [schema["format"]])
        case "array" if schema.read("uniqueItems", bool):
            changes["unique"] = schema.path
        case "object":
            schema.read("properties", dict)
            schema.read("patternProperties", dict)
            changes["required"] = extended(shape.required, names_in(schema, "required"))
            if "propertyNames" in schema:
                changes["names"] = extended(shape.names, [schema.child(schema["propertyNames"])])
    return shape.where(**changes)


def failing(shape: Shape, schema: Schema) -> Iterator[Shape]:
    """Parts of the shape that fail the schema's type, bounds, size or pattern."""
    types = _types(schema)
    if shape.type == "number" and "number" not in types and "integer" in types:
        yield from shape.where(values=tuple(value for value in shape.values or () if value % 1))
    elif shape.type not in types:
        yield shape
    if shape.type == "number":
        low, high = _bounds(schema)
        if low != Bound():
            yield from shape.where(high=max(shape.high, low.opposite))
        if high != Bound():
            yield from shape.where(low=max(shape.low, high.opposite))
        if divisor := schema.read("multipleOf", int | float):
            yield from shape.where(values=tuple(value for value in shape.values or () if exact(value) % exact(divisor)))
    if shape.type in _SIZES:
        least, most = _sizes(shape, schema)
        if least:
            yield from shape.sized(most=least - 1)
        if most < math.inf:
            yield from shape.sized(least=int(most) + 1)
    if shape.type == "string" and (pattern := schema.read("pattern", str)):
        yield from shape.where(patterns=extended(shape.patterns, [(pattern, False)]))


def constant(value: Any, origin: Schema) -> Schema:
    """A schema for just this value, in which `const` has only scalars."""
    if isinstance(value, list):
        items = [constant(item, origin) for item in value]
        return origin.derived({"type": "array", "items": items, "minItems": len(items), "maxItems": len(items)})
    if isinstance(value, dict):
        properties = {name: constant(item, origin) for name, item in value.items()}
        closed = {"required": list(value), "maxProperties": len(value), "additionalProperties": False}
        return origin.derived({"type": "object", "properties": properties, **closed})
    return origin.derived({"type": type_of(value), "enum": [value]})


def names_in(schema: Schema, keyword: str) -> list[str]:
    names: list[str] = schema.read(keyword, list, [])
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"`{keyword}` at {schema.path} must be a list of strings")
    return names


def _types(schema: Schema) -> tuple[str, ...]:
    given = schema.get("type", TYPES)
    types = tuple(given) if isinstance(given, list | tuple) else (given,)
    for name in types:
        if name not in TYPES:
            raise ValueError(f"`type` at {schema.path} is {str(name)[:40]}, and must be among {', '.join(TYPES)}")
    return types


def _sizes(shape: Shape, schema: Schema) -> tuple[int, float]:
    unit = _SIZES[shape.type]
    most = schema.read(f"max{unit}", int | float, math.inf)
    return int(schema.read(f"min{unit}", int | float, 0)), most if most == math.inf else int(most)


def _bounds(schema: Schema) -> list[Bound]:
    bounds = []
    for sign, inclusive, exclusive in [(1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")]:
        bound = Bound()
        if inclusive in schema:  # in draft 4, the exclusive keyword is a flag on this one
            bound = Bound(sign * schema.read(inclusive, int | float), schema.get(exclusive) is True)
        if not isinstance(schema.get(exclusive, False), bool):
            bound = max(bound, Bound(sign * schema.read(exclusive, int | float), True))
        bounds.append(bound)
    return bounds
