"""Reduces schemas to a choice among shapes, one level of nesting at a time.

Each step may lose values but adds none. `not`, `oneOf` and `if` need the values that fail a schema. Those are worked
out from the schema as it was written, since the complement of a narrowed schema would be too wide.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from tokend.daemon.decoding.constraints.json_schema.document import ANYTHING, Document, Schema, Unenforceable
from tokend.daemon.decoding.constraints.json_schema.keywords import constant, failing, names_in, satisfying
from tokend.daemon.decoding.constraints.json_schema.patterns import one_of
from tokend.daemon.decoding.constraints.json_schema.shapes import (
    EVERY_SHAPE,
    Bound,
    Schemas,
    Shape,
    applied_to,
    extended,
    items_of,
    type_of,
)

MAX_CASES = 64  # that are kept when conditions multiply the shapes of one value
MAX_STEPS = 150_000
_MAX_LOOKAHEAD = 3  # levels of properties that are opened to tell cases apart

# The draft in which a keyword appeared. Under an older one a value is still made to satisfy it, but cannot fail it.
_SINCE = {"const": 6, "if": 7}
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef")
_UNSUPPORTED_OF_DRAFT_3 = ("extends", "disallow", "divisibleBy")


class Logic:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._shapes: dict[Schemas, list[Shape]] = {}
        self._steps = self._depth = 0
        self._constants = cache(_constants)
        self._implied_by = cache(self._implied_by_uncached)

    def shapes(self, schemas: Schemas) -> list[Shape]:
        if schemas not in self._shapes:
            self._depth += 1
            try:
                self._shapes[schemas] = self.meet(EVERY_SHAPE, *schemas)
            finally:
                self._depth -= 1
        return self._shapes[schemas]

    def meet(self, shapes: list[Shape], *schemas: Schema) -> list[Shape]:
        """The parts of the shapes that satisfy the schemas."""
        try:
            parts = [part for schema in schemas for part in self._conjuncts(schema)]
        except Unenforceable as error:
            return [shape._replace(obstacle=str(error)) for shape in shapes]
        # Plain keywords go first, so that the choices below know all the properties that are listed.
        for part in parts:
            self._count(len(shapes))
            shapes = [narrower for shape in shapes for narrower in satisfying(shape, part)]
            for keyword in ("const", "enum"):
                if keyword in part:
                    shapes = [narrower for shape in shapes for narrower in self._among(shape, part, keyword)]
            for extra in self._implied_by(part):
                shapes = [narrower for shape in shapes for narrower in satisfying(shape, extra)]
        for part in parts:
            shapes = self._choose(shapes, part) if shapes else []
        return shapes

    def without(self, shapes: list[Shape], schema: Schema) -> list[Shape]:
        """The parts of the shapes that fail the schema."""
        result = []
        for shape in shapes:
            self._count(1)
            ways = []
            for way in self._ways_to_fail(shape, schema):
                if way == shape:
                    ways = [shape]
                    break
                ways.append(way)
            result += ways
        return _distinct(result)[: max(MAX_CASES, len(shapes))]

    def _conjuncts(self, schema: Schema) -> list[Schema]:
        """It and all that it takes in by `$ref` and `allOf`, in the order in which their properties were written."""
        self._count(1)
        for keyword in _UNSUPPORTED + _UNSUPPORTED_OF_DRAFT_3 * (self._document.draft == 3):
            if keyword in schema:
                raise Unenforceable(
                    f"`{keyword}` at {schema.path} is not supported; use `$ref`, `allOf` or `multipleOf`"
                )
        parts = []
        for keyword in schema:
            if keyword == "properties":
                parts.append(schema)
            elif keyword == "$ref":
                parts += self._conjuncts(self._document.target(schema))
            elif keyword == "allOf":
                parts += [part for branch in schema.branches(keyword) for part in self._conjuncts(branch)]
        return parts if "properties" in schema else [schema, *parts]

    def _among(self, shape: Shape, schema: Schema, keyword: str) -> list[Shape]:
        constants = self._constants(schema, keyword)[shape.type]
        if shape.type in ("array", "object"):
            return [narrower for value in constants for narrower in self.meet([shape], value)]
        return shape.where(
            values=tuple(constants if shape.values is None else filter(constants.__contains__, shape.values))
        )

    def _implied_by_uncached(self, schema: Schema) -> list[Schema]:
        """Plainer schemas that stand in for keywords which depend on other items or properties."""
        extras: list[dict[str, Any]] = []
        if "contains" in schema:  # the items that it asks for come first
            wanted, count = schema.child(schema["contains"]), schema.read("minContains", int, 1)
            count = max(count, self._document.draft < 2019)
            self._count(count)
            rest = wanted.negation if "maxContains" in schema else ANYTHING
            extras.append({"items": [wanted] * count, "additionalItems": rest, "minItems": count})
            extras += [{"maxItems": -1}] * (count > schema.read("maxContains", int, count))
        if "prefixItems" in schema and "items" in schema and self._document.draft < 2020:
            extras.append({"items": schema["items"]})  # which these drafts apply to the first items too
        if schema.get("unevaluatedItems", True) is not True:
            known = [items_of(part) for part in self._conjuncts(schema)]
            if all(rest is ANYTHING for _, rest in known):
                first = [True] * max(len(prefix) for prefix, _ in known)
                extras.append({"items": first, "additionalItems": schema["unevaluatedItems"]})
        if "unevaluatedProperties" in schema:
            parts = self._conjuncts(schema)
            # Under draft 2019, the jsonschema package does not count what `additionalProperties` has evaluated.
            if self._document.draft == 2019 or not any("additionalProperties" in part for part in parts):
                evaluated = {
                    keyword: {name: True for part in parts for name in part.read(keyword, dict, {})}
                    for keyword in ("properties", "patternProperties")
                }
                extras.append({**evaluated, "additionalProperties": schema["unevaluatedProperties"]})
        return [schema.derived(extra) for extra in extras]

    def _choose(self, shapes: list[Shape], schema: Schema) -> list[Shape]:
        if "anyOf" in schema or "oneOf" in schema:
            # pydantic reads a union by its tag, so it needs the tag even where the tag has a default.
            tag = schema["discriminator"].get("propertyName") if isinstance(schema.get("discriminator"), dict) else None
            if isinstance(tag, str):
                shapes = [
                    s for shape in shapes for s in (shape.requiring([tag]) if shape.type == "object" else [shape])
                ]
        if "anyOf" in schema:
            shapes = self._cases(shapes, [self.meet(shapes, branch) for branch in schema.branches("anyOf")])
        if "oneOf" in schema:
            shapes = self._cases(shapes, self._exclusive(shapes, schema.branches("oneOf")))
        if "not" in schema:
            shapes = self.without(shapes, schema.child(schema["not"]))
        if "if" in schema and ("then" in schema or "else" in schema):
            test, then, otherwise = (schema.child(schema.get(keyword, True)) for keyword in ("if", "then", "else"))
            cases = [self.meet(self.without(shapes, test), otherwise), self.meet(shapes, test, then)]
            shapes = self._cases(shapes, cases)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.read(keyword, dict, {}).items():
                objects = [shape for shape in shapes if shape.type == "object"]
                lacking = [s for shape in objects for s in shape.where(absent=shape.absent | {name})]
                having = [s for shape in objects for s in shape.requiring([name])]
                having = self.meet(
                    having, schema.child(schema.derived({"required": needs}) if isinstance(needs, list) else needs)
                )
                shapes = self._cases(shapes, [[shape for shape in shapes if shape.type != "object"], lacking, having])
        return shapes

    def _exclusive(self, shapes: list[Shape], branches: list[Schema]) -> list[list[Shape]]:
        # A long list of constants, each with its title, is common. They need not be compared in pairs.
        listing = self._document.draft >= _SINCE["const"]
        holders, others = defaultdict(list), []
        for index, branch in enumerate(branches):
            if listing and isinstance(branch.get("const"), str | int) and "$ref" not in branch:
                holders[branch["const"]].append(index)
            else:
                others.append(index)
        cases = []
        for index, branch in enumerate(branches):
            for shape in self.meet(shapes, branch):
                alike = holders.values() if shape.values is None else [holders.get(v, []) for v in shape.values]
                case = [shape]
                for other in sorted({*others, *(holder for group in alike for holder in group)} - {index}):
                    case = self.without(case, branches[other])
                cases.append(case)
        return cases

    def _cases(self, before: list[Shape], cases: list[list[Shape]]) -> list[Shape]:
        """One choice may have any number of branches. The product of several is cut."""
        shapes = [shape for shape in _distinct(s for case in cases for s in case) if self._seems_possible(shape)]
        multiplied = len(before) > len({shape.type for shape in before})
        return shapes[: max(MAX_CASES, len(before), len(cases))] if multiplied else shapes

    def _seems_possible(self, shape: Shape) -> bool:
        if self._depth > _MAX_LOOKAHEAD:
            return True
        self._count(len(shape.required) * len(shape.members) // 8)
        return all(len(schemas) < 2 or self.shapes(schemas) for schemas in map(shape.schemas_of, shape.required))

    def _ways_to_fail(self, shape: Shape, schema: Schema) -> Iterator[Shape]:
        draft = self._document.draft
        if "$ref" in schema:
            try:
                target = self._document.target(schema)
            except Unenforceable as error:
                yield shape._replace(obstacle=str(error))
            else:
                yield from self.without([shape], target)
            if draft <= 7:
                return  # these drafts ignore what stands beside a `$ref`
        yield from failing(shape, schema)
        for keyword in ("const", "enum"):
            if keyword in schema and draft >= _SINCE.get(keyword, 0):
                yield from self._apart_from(shape, self._constants(schema, keyword)[shape.type])
        if shape.type == "object":
            yield from self._ways_for_an_object(shape, schema)
        elif shape.type == "array" and (draft >= 2020 or "prefixItems" not in schema):
            for index in range(len(items_of(schema)[0]) + 1):
                for longer in shape.sized(least=index + 1):
                    yield from self._failing_at(longer, index, schema)
        for branch in schema.branches("allOf"):
            yield from self.without([shape], branch)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                rest = [shape]
                for branch in schema.branches(keyword):
                    rest = self.without(rest, branch)
                yield from rest
        if "not" in schema:
            yield from self.meet([shape], schema.child(schema["not"]))
        if "if" in schema and draft >= _SINCE["if"]:
            test, then, otherwise = (schema.child(schema.get(keyword, True)) for keyword in ("if", "then", "else"))
            yield from self.without(self.meet([shape], test), then)
            yield from self.without(self.without([shape], test), otherwise)

    def _apart_from(self, shape: Shape, constants: dict[Any, None]) -> list[Shape]:
        if shape.values is not None:
            return shape.where(values=tuple(value for value in shape.values if value not in constants))
        if shape.type == "string" and constants:
            return shape.where(patterns=extended(shape.patterns, [(one_of(constants), False)]))
        shapes = [shape]
        for value in constants:
            if shape.type == "number":
                below = [s for part in shapes for s in part.where(high=max(part.high, Bound(-value, True)))]
                shapes = below + [s for part in shapes for s in part.where(low=max(part.low, Bound(value, True)))]
                self._count(len(shapes))
            else:
                shapes = self.without(shapes, value)
        return shapes

    def _ways_for_an_object(self, shape: Shape, schema: Schema) -> Iterator[Shape]:
        needed, known = names_in(schema, "required"), extended(shape.required, shape.listed)
        if not shape.absent.isdisjoint(needed):
            yield shape
        ways = []
        for name in known:
            for having in self._present(shape, name, schema):
                yield from [having] * (having == shape)
                ways.append(having)
        if unlisted := [name for name in needed if name not in known]:
            # It would not have been written anyway, so this costs nothing.
            yield shape._replace(absent=shape.absent | {unlisted[0]})
            return
        ways += [way for name in needed for way in shape.where(absent=shape.absent | {name})]
        # Only as a last resort is a property brought in for the sake of being wrong.
        others = (name for name in schema.read("properties", dict, {}) if name not in known)
        yield from ways or (way for name in others for way in self._present(shape, name, schema))

    def _present(self, shape: Shape, name: str, schema: Schema) -> list[Shape]:
        """With a value for this property that the schema does not allow."""
        return [way for failed in self._failing_at(shape, name, schema) for way in failed.requiring([name])]

    def _failing_at(self, shape: Shape, key: str | int, schema: Schema) -> Iterator[Shape]:
        for subschema in applied_to(key, schema, surely=True):
            if subschema and subschema not in (own := shape.schemas_of(key)):
                if self._depth <= _MAX_LOOKAHEAD:
                    before, after = self.shapes(own), self.shapes((*own, subschema.negation))
                    if not after:
                        continue
                    if after == before:
                        yield shape
                        return
                yield shape._replace(implied=extended(shape.implied, [(key, subschema.negation)]))

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError("it has too many cases; use fewer of `oneOf`, `if` and `not`, or ask for a part at a time")


def _constants(schema: Schema, keyword: str) -> dict[str, dict[Any, None]]:
    """The values of `const` or `enum` by type, in order. An array or an object is given as a schema."""
    by_type: dict[str, dict[Any, None]] = defaultdict(dict)
    for value in [schema["const"]] if keyword == "const" else schema.read("enum", list):
        by_type[type_of(value)][constant(value, schema) if isinstance(value, list | dict) else value] = None
    return by_type


def _distinct(shapes: Iterable[Shape]) -> list[Shape]:
    return list(dict.fromkeys(shapes))
