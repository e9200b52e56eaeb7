"""A schema as it was written: its subschemas, where each stands, and what its references point to."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_DATA = {"const", "enum", "default", "examples"}
_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"}
_DRAFT = re.compile(r"json-schema\.org/draft(?:-0|/)([0-9]+)")
_ROOT = "file:///schema"


class Unenforceable(ValueError):
    """A valid part of a schema that llguidance cannot enforce. Where that part is optional, it can be left out."""


class Schema(dict[str, Any]):
    """Any object in the document. It is equal only to itself, so that sets of them are cheap keys."""

    path = "#"
    base = _ROOT  # the URI against which its `$ref` is resolved

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    @cached_property
    def negation(self) -> "Schema":
        return self.derived({"not": self})

    def derived(self, keywords: dict[str, Any]) -> "Schema":
        """A schema that is not in the document, and whose faults are reported at this one's place."""
        schema = Schema(keywords)
        schema.path = self.path
        return schema

    def read(self, keyword: str, kind: Any, default: Any = None) -> Any:
        value = self.get(keyword, default)
        if keyword in self and (not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool)):
            raise ValueError(f"`{keyword}` at {self.path} cannot be {str(value)[:40]}")
        return value

    def child(self, value: object) -> "Schema":
        if isinstance(value, bool):
            return ANYTHING if value else NOTHING
        if not isinstance(value, Schema):
            raise ValueError(
                f"{self.path} has {str(value)[:40]} where a schema, which is an object or a boolean, belongs"
            )
        return value

    def branches(self, keyword: str) -> list["Schema"]:
        return [self.child(value) for value in self.read(keyword, list, [])]


ANYTHING = Schema()
NOTHING = ANYTHING.negation


class Document:
    def __init__(self, source: object) -> None:
        named = _DRAFT.search(str(source.get("$schema"))) if isinstance(source, dict) else None
        self.draft = int(named[1]) if named else 2020  # 3, 4, 6, 7, 2019 or 2020
        self._by_uri: dict[str, Schema] = {}
        self._targets: dict[Schema, Schema] = {}
        self.root = ANYTHING.child(self._copy(source, "#", _ROOT))
        self._by_uri[_ROOT] = self.root

    def target(self, schema: Schema) -> Schema:
        """What its `$ref` points to."""
        if schema not in self._targets:
            self._targets[schema] = self._resolve(schema, schema.read("$ref", str))
        return self._targets[schema]

    def _resolve(self, schema: Schema, reference: str) -> Schema:
        uri, fragment = _joined(schema.base, reference)
        if uri not in self._by_uri:
            raise Unenforceable(f"`$ref` at {schema.path} points to another document; copy {reference} into `$defs`")
        try:
            if fragment and not fragment.startswith("/"):
                return self._by_uri[f"{uri}#{fragment}"]
            found: Any = self._by_uri[uri]
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"`$ref` at {schema.path} points to {reference}, which is not in the schema") from None
        return schema.child(found)

    def _copy(self, value: object, path: str, base: str, role: str = "schema") -> Any:
        """`role` is that of an object here: a schema, a map of names to schemas, or data."""
        if isinstance(value, list):
            return [self._copy(item, f"{path}/{index}", base, role) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        schema = Schema()
        if role == "schema":
            name = value.get("id" if self.draft <= 4 else "$id")
            if isinstance(name, str) and (self.draft > 7 or "$ref" not in value or path == "#"):
                base, anchor = _joined(base, name)
                self._by_uri.setdefault(f"{base}#{anchor}" if anchor else base, schema)
            for keyword in value.keys() & {"$anchor", "$dynamicAnchor"}:
                self._by_uri[f"{base}#{value[keyword]}"] = schema
        if path == "#":
            self._by_uri[base] = schema
        schema.path, schema.base = path, base
        for key, item in value.items():
            if role == "schema":
                inner = "data" if key in _DATA else "map" if key in _MAPS else "schema"
            else:
                inner = "schema" if role == "map" else "data"
            schema[key] = self._copy(item, f"{path}/{key}", base, inner)
        return schema


def _joined(base: str, reference: str) -> tuple[str, str]:
    """The document and the fragment. `urljoin` alone would not put a fragment on a URN."""
    return (base, reference[1:]) if reference.startswith("#") else urldefrag(urljoin(base, reference))
