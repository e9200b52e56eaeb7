"""The JSON Schema agrees with the parser."""

import json

import jsonschema
import pytest

from tokend.daemon.protocol import commands
from tokend.daemon.protocol.parsing import Line, parse_line
from tokend.daemon.protocol.schema import protocol_schema

SCHEMA = protocol_schema()


def test_it_is_a_valid_schema():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(
    ("command", "valid"),
    [
        ({"op": "generate", "text": "x", "tokens": None, "max_tokens": 8.0, "temperature": None, "regex": "a"}, True),
        ({"op": "prefill", "infill": {"prefix": "a", "files": None}}, True),
        ({"op": "restore", "name": "a", "path": None}, True),
        ({"op": "decode", "logit_bias": {"3": -1}, "seed": 2**64 - 1}, True),
        ({"op": "drop"}, True),
        ({"op": "generate"}, False),
        ({"op": "generate", "text": "x", "tokens": [1]}, False),
        ({"op": "decode", "regex": "a", "grammar": "a"}, False),
        ({"op": "decode", "max_token": 1}, False),
        ({"op": "decode", "temperature": -1}, False),
        ({"op": "decode", "seed": 2**64}, False),
        ({"op": "decode", "logit_bias": {"a": 1}}, False),
        ({"op": "rewind", "position": None}, False),
        ({"op": "snapshot"}, False),
        ({"op": "nap"}, False),
        ({}, False),
    ],
)
def test_it_accepts_what_the_parser_does(command, valid):
    parsed = parse_line(Line(1, json.dumps(command).encode()))
    assert isinstance(parsed.result, commands.BaseCommand) is valid
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(command) is valid


def test_generate_has_the_fields_of_prefill_and_decode_and_two_of_its_own():
    prefill, decode, generate = (SCHEMA["$defs"][name]["properties"] for name in ("Prefill", "Decode", "Generate"))
    own = {name: generate[name] for name in ("announce", "prompt_logprobs")}
    assert prefill | decode | own | {"op": {"enum": ["generate"]}} == generate
