"""What a narrowed schema still allows, for the forms that pydantic and zod write, and what is refused."""

import json
import random

import jsonschema
import pytest
from grammar_walks import accepts, compiled, random_json

from tokend.daemon.decoding.constraints.schemas import enforceable_schema

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
SET = {"type": "array", "items": INTEGER, "uniqueItems": True}
A, B, AB = {"a": 1}, {"b": 2}, {"a": 1, "b": 2}


def record(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER), **more}


def tagged(tag, **properties):
    return {"type": "object", "properties": {"op": {"const": tag, "default": tag, **STRING}, **properties}}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}


def matching(pattern, **more):
    return {**STRING, "pattern": pattern, **more}


# A schema, values that it allows, and values that it does not.
CASES = {
    "decimal": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5", ".5"], ["", "-."]),
    "email": (matching(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$", format="email"), ["a.b@c.de"], ["a..b@c.de"]),
    "duration": (matching(r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"), ["P2W", "PT5M"], ["P", "P1DT"]),
    "two patterns": ({**STRING, "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, ["abz"], ["ab", "bz"]),
    "flags": (matching("(?i)^ab$"), ["aB"], ["ac"]),
    "not a word": (matching(r"^\W$"), ["-", "—"], ["a", "é"]),
    "unknown format": ({**STRING, "format": "path", "deprecated": True}, ["/a b"], [1]),
    "known format": ({**STRING, "format": "date"}, ["2024-02-03"], ["today"]),
    "open interval": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.5, 0.001], [0, 1]),
    "set of an enum": ({**SET, "items": {"enum": [1, 2, 3]}}, [[], [3, 1]], [[1, 1]]),
    "no uniqueness": ({**SET, "uniqueItems": False}, [[1, 1]], [["a"]]),
    "old tuple": ({"type": "array", "items": [STRING], "additionalItems": INTEGER}, [["a", 1, 2]], [["a", "b"]]),
    "record": (keyed(STRING), [{}, AB], [{"a": "b"}]),
    "record by enum": (keyed({"enum": ["a", "b"]}), [AB, B], [{"c": 1}]),
    "record by pattern": (keyed({"pattern": "^[ab]", "maxLength": 2}), [AB], [{"c": 1}, {"abc": 1}]),
    "listed only": (record("a", "b"), [{}, B, AB], [{"c": 1}]),
    "invited": (record("a", additionalProperties=True), [AB], [{"a": "b"}]),
    "nothing listed": ({"type": "object"}, [AB], [[]]),
    "intersection": ({"allOf": [record("a"), {"$ref": "#/$defs/b"}], "$defs": {"b": record("b")}}, [AB], [{"c": 1}]),
    "required, unlisted": (record("a", required=["b"]), [AB, {"b": "x"}], [A, {"b": 1, "c": 1}]),
    "a name more": (record("a", minProperties=2), [AB], [A]),
    "two of three": (record("a", "b", "c", minProperties=2, maxProperties=2), [AB, {**B, "c": 3}], [A, {**AB, "c": 3}]),
    "patterns": (record("a", patternProperties={"^b": INTEGER, "^c": NULL}), [{**AB, "c": None}], [{"d": 1}]),
    "never": ({"properties": {"a": INTEGER, "b": {"not": {}}}}, [A], [AB, 1]),
    "exactly one": (record("a", "b", oneOf=[{"required": ["a"]}, {"required": ["b"]}]), [A, B], [{}, AB]),
    "not, unnarrowed": (record("a", "b", **{"not": record("a", required=["a"])}), [B], [A, AB]),
    "dependent": (record("a", "b", dependentRequired={"a": ["b"]}), [B, AB], [A]),
    "condition": (
        record("a", "b", **{"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}),
        [AB, {"a": 2}],
        [A],
    ),
    "recursive union": (
        {"oneOf": [tagged("not", of={"$ref": "#"}), tagged("x")], "discriminator": {"propertyName": "op"}},
        [{"op": "not", "of": {"op": "x"}}],
        [{}, {"op": "not", "of": {}}],
    ),
    "titled constants": ({"oneOf": [{"const": n, "title": "n"} for n in range(600)]}, [0, 599], [600]),
    "by id": (
        {"items": {"$ref": "n"}, "$id": "https://a.test/", "$defs": {"n": {"$id": "n", **NULL}}},
        [[None]],
        [[1]],
    ),
    "branch left out": ({"anyOf": [SET, STRING]}, ["a"], [[1]]),
    "property left out": ({"properties": {"a": INTEGER, "b": SET}}, [A], [{"b": []}]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_schema_allows_what_was_meant_and_nothing_invalid(case):
    (schema, allowed, refused), rng = CASES[case], random.Random(0)
    matcher = compiled("json_schema", schema)
    assert [value for value in allowed + refused if accepts(matcher, json.dumps(value, ensure_ascii=False))] == allowed
    draft = jsonschema.Draft7Validator if "additionalItems" in schema else jsonschema.Draft202012Validator
    for text in filter(None, (random_json(matcher, rng, limit=200) for _ in range(5))):
        draft(schema).validate(json.loads(text))


@pytest.mark.parametrize(
    "schema, text",
    [
        (record("a", additionalProperties=STRING), r'{"\u0061":"x"}'),
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999999"),
    ],
)
def test_no_spelling_gets_round_a_schema(schema, text):
    assert not jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    assert not accepts(compiled("json_schema", schema), text)


def test_openais_wrappers_mean_their_schema():
    inner = {"name": "reply", "strict": True, "schema": NULL}
    for wrapped in (inner, {"type": "json_schema", "json_schema": inner}, {"type": "json_schema", **inner}):
        assert [accepts(compiled("json_schema", wrapped), text) for text in ("null", "1")] == [True, False]


def test_a_long_chain_of_references_is_followed():
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(150)} | {"150": NULL}
    matcher = compiled("json_schema", {"$ref": "#/$defs/0", "$defs": links})
    assert [accepts(matcher, "[" * depth + "null" + "]" * depth) for depth in (149, 150)] == [False, True]


@pytest.mark.parametrize(
    "schema, advice",
    [
        ({"properties": {"a": SET}}, "`uniqueItems` at #/properties/a .* remove it"),
        ({"type": "object", "minProperties": 2}, "list them in `required`"),
        (record("a", required=["b"], additionalProperties=False), "`b` .* add it to `properties`"),
        ({"oneOf": [STRING, STRING]}, "belong in `anyOf`"),
        ({"$ref": "https://a.test/b"}, "copy https://a.test/b into"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "without end"),
        (matching("(?<!a)b"), "without look-behind"),
        (matching("^(?!.*a.{20}$)"), "too intricate"),
        ({"properties": {"a": INTEGER, "b": {"type": "text"}}}, "`type` at #/properties/b is text"),
    ],
)
def test_a_refusal_says_what_to_change(schema, advice):
    with pytest.raises(ValueError, match=advice):
        compiled("json_schema", schema)


def test_a_tools_schema_is_enforced_only_if_every_argument_can_still_be_written():
    assert enforceable_schema({"properties": {"a": INTEGER, "b": SET}}) is None
    assert enforceable_schema({"properties": {"b": {"anyOf": [SET, NULL]}}}) is None
    matcher = compiled("grammar", f"start: %json {json.dumps(enforceable_schema(record()))}")
    assert [accepts(matcher, text) for text in ("{}", '{"a":1}')] == [True, False]
