"""A shape: the values of one JSON type that meet some plain conditions, with no choice or negation among them."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from tokend.daemon.decoding.constraints.json_schema.document import ANYTHING, NOTHING, Schema
from tokend.daemon.decoding.constraints.json_schema.patterns import Condition, verdicts

Schemas = tuple[Schema, ...]  # all of which a value must satisfy


class Bound(NamedTuple):
    """Of two bounds on the same side, the greater tuple is the tighter, so an upper bound's value is negated."""

    value: float = -math.inf
    exclusive: bool = False

    def allows(self, number: float) -> bool:
        return number > self.value or (number == self.value and not self.exclusive)

    @property
    def opposite(self) -> "Bound":
        """The bound on the other side that allows just what this one does not."""
        return Bound(-self.value, not self.exclusive)


class Shape(NamedTuple):
    type: str
    values: tuple[Any, ...] | None = None  # of a scalar, where they are few enough to be listed
    integer: bool = False
    low: Bound = Bound()
    high: Bound = Bound()
    divisors: tuple[Fraction, ...] = ()
    min_size: int = 0  # in characters, items or properties
    max_size: float = math.inf
    patterns: tuple[Condition, ...] = ()
    formats: tuple[str, ...] = ()
    members: Schemas = ()  # whose keywords about items or properties apply
    implied: tuple[tuple[str | int, Schema], ...] = ()  # more schemas for single items or properties
    unique: str = ""  # the place of a `uniqueItems`
    required: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    names: Schemas = ()  # from `propertyNames`
    obstacle: str = ""  # why it cannot be enforced

    def where(self, **conditions: Any) -> list["Shape"]:
        """It with these fields replaced, or nothing if that plainly leaves no value."""
        shape = self._replace(**conditions)
        if shape.values is not None:
            values = tuple(filter(shape._allows, shape.values))
            return [Shape(shape.type, values, obstacle=shape.obstacle)] if values else []
        if max(shape.min_size, len(shape.required)) > shape.max_size or not shape.absent.isdisjoint(shape.required):
            return []
        return [shape] if shape.low.allows(-shape.high.value) and shape.high.allows(-shape.low.value) else []

    def sized(self, least: int = 0, most: float = math.inf) -> list["Shape"]:
        return self.where(min_size=max(self.min_size, least), max_size=min(self.max_size, most))

    def requiring(self, names: Iterable[str]) -> list["Shape"]:
        return self.where(required=extended(self.required, names))

    @property
    def listed(self) -> list[str]:
        """The names in `properties`, in their order."""
        return list(dict.fromkeys(name for member in self.members for name in member.get("properties", ())))

    def schemas_of(self, key: str | int) -> Schemas:
        """Those of the property with this name, or the item at this index."""
        if key in self.absent:
            return (NOTHING,)
        found = [schema for member in self.members for schema in applied_to(key, member)]
        return extended((), found + [schema for other, schema in self.implied if other == key])

    def _allows(self, value: Any) -> bool:
        if self.type == "string":
            fits = self.min_size <= len(value) <= self.max_size
            return fits and all(verdicts(pattern, value) == {wanted} for pattern, wanted in self.patterns)
        if self.type == "number":
            divisors = self.divisors + (Fraction(1),) * self.integer
            return self.low.allows(value) and self.high.allows(-value) and all(exact(value) % d == 0 for d in divisors)
        return True


EVERY_SHAPE = [
    Shape("object"),
    Shape("array"),
    Shape("string"),
    Shape("number"),
    Shape("boolean", (True, False)),
    Shape("null", (None,)),
]


def applied_to(key: str | int, schema: Schema, surely: bool = False) -> list[Schema]:
    """The subschemas that may apply to one property or item; with `surely`, those that every validator applies."""
    if isinstance(key, int):
        prefix, rest = items_of(schema)
        return [prefix[key] if key < len(prefix) else rest]
    found = [schema["properties"][key]] if key in schema.get("properties", ()) else []
    additional = {not found}
    for pattern, subschema in schema.get("patternProperties", {}).items():
        matches = verdicts(pattern, key)
        found += [subschema] * (all if surely else any)(matches)
        additional = {before and not match for before in additional for match in matches}
    if "additionalProperties" in schema and (all if surely else any)(additional):
        found.append(schema["additionalProperties"])
    return [schema.child(value) for value in found]


def items_of(schema: Schema) -> tuple[list[Schema], Schema]:
    """The schemas of the first items, and that of the rest, as any draft writes them."""
    if isinstance(schema.get("items"), list):
        return schema.branches("items"), schema.child(schema.get("additionalItems", ANYTHING))
    return schema.branches("prefixItems"), schema.child(schema.get("items", ANYTHING))


def extended(items: tuple[Any, ...], more: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys((*items, *more)))


def exact(number: float) -> Fraction:
    """As it was written in decimal."""
    return Fraction(str(number))


def type_of(value: object) -> str:
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", Schema: "object"}
    return names.get(type(value), "number")
