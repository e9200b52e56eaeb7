"""Writes a schema again from its shapes, in the few keywords that llguidance enforces exactly."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import combinations, islice, permutations
from typing import Any

from tokend.daemon.decoding.constraints.json_schema.document import ANYTHING, NOTHING, Document, Schema, Unenforceable
from tokend.daemon.decoding.constraints.json_schema.logic import MAX_CASES, Logic
from tokend.daemon.decoding.constraints.json_schema.patterns import (
    Condition,
    fault_in,
    joint_pattern,
    may_overlap,
    one_of,
    verdicts,
)
from tokend.daemon.decoding.constraints.json_schema.scalars import Node, listed_values, number_node, sizes, string_node
from tokend.daemon.decoding.constraints.json_schema.shapes import EVERY_SHAPE, Schemas, Shape, extended, items_of

MAX_SETS = 256  # arrays that are listed in full to enforce `uniqueItems`
MAX_WIDTH = 400  # optional properties in the branches of a choice, whose next keys llguidance must follow at once
_MAX_DEPTH = 12  # of values written in place. Deeper ones go to `$defs`, since llguidance's JSON reader has a limit
_MAX_COPIED_CHARS = 1000  # and so does a longer one that is used again
_FORMAT_PATTERNS = {"uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"}  # for the names of properties
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}


class Unsatisfiable(ValueError):
    """No value is left."""


class Writer:
    """With `whole`, an optional property that cannot be enforced is an error; without, it is left out."""

    def __init__(self, document: Document, whole: bool) -> None:
        self._document, self._logic, self._whole = document, Logic(document), whole
        self._faults: dict[Schemas, Unenforceable | Unsatisfiable] = {}
        self._nodes: dict[Schemas, Node] = {}
        self._open: list[Schemas] = []
        self._defined: dict[Schemas, str] = {}
        self.has_listed_and_free_names = False

    def write(self) -> Node:
        """A reference is written on trust that its target can be. If that proves wrong, all is written again."""
        while True:
            self._nodes, self._defined = {}, {}
            root = self._node((self._document.root,))
            while waiting := [key for key in self._defined if key not in self._nodes and key not in self._faults]:
                for key in waiting:
                    self._attempt(key)
            if self._faults.keys().isdisjoint(self._defined):
                definitions = {name: self._nodes[key] for key, name in self._defined.items()}
                endless = _endless(definitions)
                if not endless:
                    return {**root, "$defs": definitions} if definitions else root
                for key in (key for key, name in self._defined.items() if name in endless):
                    self._faults[key] = Unsatisfiable(
                        f"{key[0].path} must contain itself without end; make that optional"
                    )

    def _node(self, schemas: Schemas) -> Node:
        key = extended((), (self._dereferenced(schema) for schema in schemas if schema))
        if key in self._faults:
            raise self._faults[key].with_traceback(None)
        if key in self._nodes:
            if key not in self._defined and len(json.dumps(self._nodes[key])) <= _MAX_COPIED_CHARS:
                return self._nodes[key]
        elif key not in self._open and len(self._open) < _MAX_DEPTH:
            self._open.append(key)
            try:
                self._nodes[key] = self._choice(key)
            except (Unenforceable, Unsatisfiable) as fault:
                self._faults[key] = fault
                raise
            finally:
                self._open.pop()
            return self._nodes[key]
        return {"$ref": f"#/$defs/{self._defined.setdefault(key, str(len(self._defined)))}"}

    def _dereferenced(self, schema: Schema) -> Schema:
        return self._document.target(schema) if schema.keys() - _ANNOTATIONS == {"$ref"} else schema

    def _attempt(self, schemas: Schemas) -> Node | Unenforceable | Unsatisfiable:
        try:
            return self._node(schemas)
        except (Unenforceable, Unsatisfiable) as fault:
            return fault

    def _choice(self, schemas: Schemas) -> Node:
        shapes = self._logic.shapes(schemas)
        if set(shapes) >= set(EVERY_SHAPE):
            return {}
        if set(shapes) >= set(EVERY_SHAPE[1:]) and any(shape.type == "object" and shape.listed for shape in shapes):
            objects = [shape for shape in shapes if shape.type == "object"]
            shapes = objects  # it lists properties but has no `type`: an object is what was meant
        options: list[Node] = []
        values: dict[str, dict[Any, None]] = {}
        faults: list[ValueError] = []
        width = 0
        for shape in shapes:
            try:
                if shape.obstacle:
                    raise Unenforceable(shape.obstacle)
                if shape.values is None:
                    for option in self._options(shape) if width <= MAX_WIDTH or shape.type != "object" else ():
                        width += _width(option)
                        options += [option] * (width <= MAX_WIDTH or _width(option) in (0, width))
                else:
                    values.setdefault(shape.type, {}).update(dict.fromkeys(listed_values(shape)))
            except (Unenforceable, Unsatisfiable) as fault:
                faults.append(fault)
        for kind, listed in values.items():
            every = len(listed) == {"null": 1, "boolean": 2}.get(kind)
            kind = "integer" if all(type(value) is int for value in listed) else kind
            options.append({"type": kind} if every else {"type": kind, "enum": list(listed)})
        faults.sort(key=lambda fault: isinstance(fault, Unsatisfiable))
        if faults and (not options or (self._whole and options == [{"type": "null"}])):
            raise faults[0]
        if not options:
            raise Unsatisfiable(_why_empty(schemas))
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _options(self, shape: Shape) -> list[Node]:
        if shape.type == "object":
            return self._objects(shape)
        if shape.type == "array":
            return self._arrays(shape)
        node = string_node(shape) if shape.type == "string" else number_node(shape)
        return [node] if node else []

    def _arrays(self, shape: Shape) -> list[Node]:
        counts = [len(items_of(member)[0]) for member in shape.members] + [int(key) + 1 for key, _ in shape.implied]
        items: list[Node] = []  # the last stands for all the rest
        for index in range(max(counts, default=0) + 1):
            if index >= shape.max_size:
                break
            try:
                items.append(self._node(shape.schemas_of(index)))
            except Unsatisfiable:
                if index < shape.min_size:
                    raise
                shape = shape._replace(max_size=index)
        if shape.unique and shape.max_size > 1:
            return _sets(shape, items)
        node = {"type": "array", **sizes(shape, "Items")}
        if len(items) == shape.max_size and any(counts):
            return [node | {"prefixItems": items}]
        return [node | ({"prefixItems": items[:-1]} if items[1:] else {}) | ({"items": items[-1]} if items else {})]

    def _objects(self, shape: Shape) -> list[Node]:
        name_shapes = self._logic.meet([Shape("string")], *shape.names)
        finite = [name for names in name_shapes for name in names.values or ()]
        properties: dict[str, Any] = {}
        left_out: list[Unenforceable] = []
        for name in extended((), [*shape.listed, *finite, *shape.required]):
            named = self._logic.meet([Shape("string", (name,))], *shape.names)
            schemas = shape.schemas_of(name) if any(not found.obstacle for found in named) else (NOTHING,)
            node = self._attempt(schemas)
            if isinstance(node, dict):
                properties[name] = node
            elif name in shape.required and NOTHING in schemas:
                raise Unsatisfiable(f"the property `{name}` is required, but not allowed; add it to `properties`")
            elif name in shape.required or (self._whole and isinstance(node, Unenforceable)):
                raise node
            elif isinstance(node, Unenforceable):
                left_out.append(node)
        if left_out and not properties:
            raise left_out[0]
        known = extended((), [*shape.listed, *finite, *shape.required, *sorted(shape.absent)])
        others = self._other_names(shape, name_shapes, known, len(properties) < shape.min_size)
        if any(others.values()) or others["additionalProperties"] == {}:
            properties |= {name: False for name in known if name not in properties}
            self.has_listed_and_free_names |= bool(known)
        return _counted(shape, {"type": "object", "properties": properties, "required": list(shape.required), **others})

    def _other_names(self, shape: Shape, name_shapes: list[Shape], known: tuple[str, ...], needed: bool) -> Node:
        """`patternProperties` and `additionalProperties`. A name may match one pattern at most."""
        patterns = extended(
            (), (pattern for member in shape.members for pattern in member.get("patternProperties", ()))
        )
        invited = any("additionalProperties" in member for member in shape.members)
        regions = [*patterns, *[None] * (invited or needed or not (shape.listed or patterns))]
        written: dict[str, Node] = {}
        for pattern in regions:
            try:
                value = self._node(tuple(_of_unlisted(member, pattern) for member in shape.members))
                if pattern is None and not patterns and name_shapes == [Shape("string")]:
                    return {"additionalProperties": value}
                conditions = [] if pattern is None else [(pattern, True)]
                conditions += [
                    (p, False) for p in patterns if p != pattern and (pattern is None or may_overlap(pattern, p))
                ]
                free = next((names for names in name_shapes if names.values is None), None)
                if free:
                    conditions += _conditions_on_names(free)
                    # llguidance would hold a listed name that matches to this value as well.
                    clashing = [name for name in known if all(wanted in verdicts(p, name) for p, wanted in conditions)]
                    conditions += [(one_of(clashing), False)] * bool(clashing)
                    plain = joint_pattern(extended((), conditions))
                    # It also refuses patterns that it cannot quickly prove to be disjoint.
                    together = {"patternProperties": dict.fromkeys([*written, plain], True)}
                    if string_node(Shape("string", patterns=((plain, True),))) and not fault_in(together):
                        written[plain] = value
            except Unsatisfiable:
                pass
            except Unenforceable:
                if self._whole or not (known or written or pattern != regions[-1]):
                    raise
        return {"additionalProperties": False} | ({"patternProperties": written} if written else {})


def _width(option: Node) -> int:
    """How many optional properties an object has before a tag sets it apart from other branches."""
    width = 0
    for name, value in option.get("properties", {}).items():
        if name not in option["required"]:
            width += value is not False
        elif len(value.get("enum", ())) == 1:
            break
    return width


def _of_unlisted(member: Schema, pattern: str | None) -> Schema:
    """The schema of a property that is not listed, and whose name matches this pattern alone, or none."""
    return member.child(member.get("patternProperties", {}).get(pattern, member.get("additionalProperties", ANYTHING)))


def _conditions_on_names(names: Shape) -> list[Condition]:
    if names.obstacle:
        raise Unenforceable(names.obstacle)
    conditions = list(names.patterns)
    if sizes(names, "Length"):
        most = "" if names.max_size == math.inf else names.max_size
        conditions.append((rf"^(?:.|\n){{{names.min_size},{most}}}$", True))
    for name in names.formats if not names.patterns else ():
        if name not in _FORMAT_PATTERNS:
            raise Unenforceable(f"`propertyNames` cannot have the format {name}; give it a `pattern`")
        conditions.append((_FORMAT_PATTERNS[name], True))
    return conditions


def _counted(shape: Shape, node: Node) -> list[Node]:
    """The object, with its `minProperties` and `maxProperties`."""
    required = node["required"]
    optional = [name for name, value in node["properties"].items() if value is not False and name not in required]
    closed = node["additionalProperties"] is False and "patternProperties" not in node
    needed, room = max(0, shape.min_size - len(required)), shape.max_size - len(required)
    if not needed and room >= (len(optional) if closed else math.inf):
        return [node]
    if needed > len(optional) and closed:
        return []
    if needed > len(optional) + 1:  # a name that is written twice would count once
        raise Unenforceable(f"`minProperties` of {shape.min_size} needs names to count; list them in `required`")
    if needed > len(optional) or not optional:
        return [node | {"required": required + optional} | sizes(shape, "Properties")]
    if closed and needed <= 1 and (room == 1 or room >= len(optional)):  # which llguidance does by itself
        return [node | sizes(shape if room == 1 else shape._replace(max_size=math.inf), "Properties")]

    def cases() -> Iterator[Node]:
        for kept in combinations(optional, int(min(room, len(optional)))):
            properties = {name: value for name, value in node["properties"].items() if name in (*required, *kept)}
            fewer = {"type": "object", "properties": properties, "additionalProperties": False}
            for chosen in combinations(kept, needed):
                yield (node if room == math.inf else fewer) | {"required": [*required, *chosen]}

    return list(islice(cases(), MAX_CASES))


def _sets(shape: Shape, items: list[Node]) -> list[Node]:
    """Arrays with no item twice, listed in full: in any order if those are few, or else in the order of the `enum`."""
    values = items[0].get("enum") if len(items) == 1 else None
    arrangements: list[Callable[[Any, int], Iterator[Any]]] = [permutations, combinations]
    for arrange in arrangements if values else ():
        lengths = range(shape.min_size, int(min(shape.max_size, len(values or ()))) + 1)
        arrays = list(islice((list(array) for length in lengths for array in arrange(values, length)), MAX_SETS + 1))
        if len(arrays) <= MAX_SETS:
            return [{"type": "array", "enum": arrays}] if arrays else []
    raise Unenforceable(
        f"`uniqueItems` at {shape.unique} needs items from an `enum` of up to {MAX_SETS.bit_length() - 1} values; "
        "otherwise remove it (for a set, use a list), and drop repeats afterwards"
    )


def _why_empty(schemas: Schemas) -> str:
    keywords = [key for key in extended((), (key for schema in schemas for key in schema)) if key not in _ANNOTATIONS]
    advice = "; branches of `oneOf` that overlap belong in `anyOf`" if "oneOf" in keywords else ""
    return f"no value was found that satisfies {', '.join(f'`{key}`' for key in keywords)} at {schemas[0].path}{advice}"


def _endless(definitions: dict[str, Node]) -> set[str]:
    """The definitions that have no finite value."""
    endless = set(definitions)

    def ends(node: Node) -> bool:
        if "$ref" in node:
            return node["$ref"].removeprefix("#/$defs/") not in endless
        if "anyOf" in node:
            return any(map(ends, node["anyOf"]))
        items = [*node.get("prefixItems", ()), node.get("items", {})][: node.get("minItems", 0)]
        return all(map(ends, items + [node["properties"][name] for name in node.get("required", ())]))

    while ending := {name for name in endless if ends(definitions[name])}:
        endless -= ending
    return endless
