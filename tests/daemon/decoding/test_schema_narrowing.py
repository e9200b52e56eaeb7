"""Whatever a schema's grammar lets through is valid for the schema as it was written, says the jsonschema package."""

import itertools
import json
import random
import re

import jsonschema
import pytest
from grammar_walks import accepts, compiled, random_json

NAMES = ["a", "b", "ab", "c"]
VALUES = [None, True, False, 0, 1, 2, 1.5, -3, "", "a", "ab", "é", [], [1], [1, "a"], {}, {"a": 1}, {"a": {"b": None}}]
PATTERNS = ["a", "^a", "b$", "^[ab]*$", r"^\w+$", r"\W", r"^[^\d]", "^(?!a)", "^(?=.*b)a", "^(a|b$)", r"^\S?$", "^.b"]
TYPES = ["object", "object", "array", "string", "number", "integer", "boolean", "null"]
DRAFTS = [None, None, "http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2019-09/schema"]


def random_schema(rng, depth, may_refer=False):
    if rng.random() < 0.08:
        return rng.random() < 0.7

    def same():
        return random_schema(rng, depth - 1, may_refer)

    def inner():
        return random_schema(rng, depth - 1, True)

    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    kind = rng.choice(TYPES)
    counts, bounds = lambda: rng.randint(0, 3), lambda: rng.choice([-2, -0.5, 0, 1, 1.5, 10])
    plain = {
        "object": {"required": lambda: some(NAMES), "minProperties": counts, "maxProperties": counts},
        "array": {"minItems": counts, "maxItems": counts, "uniqueItems": lambda: rng.random() < 0.5},
        "string": {"minLength": counts, "maxLength": counts, "pattern": lambda: rng.choice(PATTERNS)},
        "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bounds),
        "integer": {"minimum": bounds, "exclusiveMaximum": bounds, "multipleOf": lambda: rng.choice([2, 3, 0.5])},
    }
    nested = {
        "object": {
            "properties": lambda: {name: inner() for name in some(NAMES)},
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
            "propertyNames": lambda: rng.choice([{"pattern": rng.choice(PATTERNS)}, {"enum": some(NAMES)}, inner()]),
            "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
            "dependencies": lambda: {rng.choice(NAMES): same()},
            "additionalProperties": inner,
            "unevaluatedProperties": inner,
        },
        "array": {"prefixItems": lambda: [inner(), inner()], "minContains": counts, "maxContains": counts}
        | dict.fromkeys(["items", "contains", "unevaluatedItems"], inner),
    }
    schema = {"type": rng.choice([kind, kind, [kind, "null"][: 1 + (kind != "null")]])} if rng.random() < 0.7 else {}
    for keyword, draw in (plain.get(kind, {}) | (nested.get(kind, {}) if depth else {})).items():
        if rng.random() < (0.8 if keyword == "properties" else 0.25):
            schema[keyword] = draw()
    if rng.random() < 0.15:
        schema |= rng.choice([{"const": rng.choice(VALUES)}, {"enum": rng.sample(VALUES, 7)}])
    if may_refer and rng.random() < 0.1:
        schema["$ref"] = rng.choice(["#", "#/$defs/shared"])
    if depth and rng.random() < 0.6:
        keyword = rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "not", "if"])
        schema[keyword] = same() if keyword in ("not", "if") else [same() for _ in range(rng.randint(2, 3))]
        schema |= {branch: same() for branch in some(["then", "else"]) if keyword == "if"}
    return schema


def random_document(rng):
    root = {"allOf": [random_schema(rng, rng.randint(1, 3))], "$defs": {"shared": random_schema(rng, 1)}}
    return root | ({"$schema": draft} if (draft := rng.choice(DRAFTS)) else {})


@pytest.mark.parametrize("seed", [*range(7), 116])
def test_every_walk_through_a_random_schema_is_valid(seed):
    rng, num_finished = random.Random(seed), 0
    for _ in range(60):
        schema = random_document(rng)
        try:
            matcher = compiled("json_schema", schema)
        except ValueError:
            continue
        validator = jsonschema.validators.validator_for(schema)(schema)
        texts = [text for _ in range(10) if (text := random_json(matcher, rng, limit=150))]
        num_finished += len(texts)
        for text in texts + [text for text in map(json.dumps, VALUES) if accepts(matcher, text)]:
            assert validator.is_valid(json.loads(text)), (json.dumps(schema), text)
    assert num_finished > 300


def random_pattern(rng, depth):
    atoms = ["a", "b", "a", "b", ".", "[^a]", "^", "$", r"\w", "[a-]"]
    if not depth or rng.random() < 0.2:
        return rng.choice(atoms)
    forms = ["{}{}", "{}{}", "{}{}", "(?:{}|{})", "({})*", "({}){{1,2}}", "({})?", "(?={}){}", "(?!{}){}"]
    return rng.choice(forms).format(random_pattern(rng, depth - 1), random_pattern(rng, depth - 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_pattern_and_its_negation_match_as_in_python(seed):
    rng = random.Random(seed)
    texts = ["".join(text) for length in range(5) for text in itertools.product("ab-", repeat=length)]
    for _ in range(40):
        pattern, wanted = rng.choice(["", "^"]) + random_pattern(rng, 3), rng.random() < 0.6
        string = {"type": "string"} | ({"pattern": pattern} if wanted else {"not": {"pattern": pattern}})
        matcher = compiled("json_schema", {"anyOf": [string, {"type": "null"}]})
        allowed = [text for text in texts if accepts(matcher, f'"{text}"')]
        assert allowed == [text for text in texts if bool(re.search(pattern, text)) == wanted], string
