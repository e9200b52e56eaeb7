import math
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from reply_cases import GLM, HELD, TOOLS, XML, own_call
from speakers import END, MARKER_KINDS, SPEAKERS, Listener, Speakers, tool

from tokend.daemon.decoding.constraints.schemas import enforceable_schema
from tokend.daemon.decoding.constraints.worker import _LIMITS, _TokenSource
from tokend.models.text.messages import prepare_messages

TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
SMALL = {"type": "integer", "minimum": -3, "maximum": 40}
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "long": {"type": "string", "minLength": 3, "maxLength": 45},
    "code": {"type": "string", "pattern": r"^[A-Z]{2}/\d+$|^x"},
    "day": {"type": "string", "format": "date"},
    "choice": {"enum": ["a", "a b", "", "7", "it's", 8, None, True]},
    "count": SMALL,
    "flag": {"type": "boolean"},
    "optional": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "some": {"anyOf": [{"type": "string"}, {"type": "array", "items": SMALL, "minItems": 1}, SMALL]},
    "pair": {"type": "array", "prefixItems": [SMALL, {"const": {"k": [1, "v"]}}], "items": False, "minItems": 2},
    "record": {"type": "object", "additionalProperties": SMALL},
    "odd key": {
        "type": "object",
        "properties": {"a:b": SMALL, "c": SMALL},
        "required": ["c"],
        "additionalProperties": False,
    },
    "tree": {"$ref": "#/$defs/tree"},
}
DEFINITIONS = {"$defs": {"tree": TREE | {"additionalProperties": False}}, "additionalProperties": False}
VARIED = [
    *(
        tool(f"f{at}", properties={key: PROPERTIES[key]}, required=[key], **DEFINITIONS)
        for at, key in enumerate(PROPERTIES)
    ),
    tool("f", properties=PROPERTIES, required=["flag", "count"], **DEFINITIONS),
    tool("f.none", properties={}, additionalProperties=False),
]
ENDINGS = [
    '"',
    "'",
    "}",
    "]",
    ")",
    "\n</parameter>\n<",
    "</parameter><",
    "</arg_value>",
    "</｜DSML｜parameter>",
    '" string="false">',
    '<|"|>',
    "/function>",
    ":",
    ">",
]


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    return Speakers(tmp_path_factory)


@cache
def _llguidance_tokens(tokenizer):
    return LLTokenizer(TokenizerWrapper(_TokenSource(tokenizer)))


def compiled(convention, tools, schema_of=enforceable_schema, **options):
    lark, _ = convention.grammar(tools, schema_of, **options)
    matcher = LLMatcher(_llguidance_tokens(convention.tokenizer), lark, limits=_LIMITS)
    assert not matcher.get_error() and not matcher.get_grammar_warnings()
    return matcher


class Held(Listener):
    """Keeps to a grammar while a call is open, as the daemon does."""

    def __init__(self, convention, tools, start, tool_choice="auto"):
        super().__init__(convention, tools, tool_choice=tool_choice)
        self.matcher, self._start, self._opening = None, start, None
        self._bytes = {piece: token for token, piece in enumerate(self.tokenizer.pieces)}

    def allows(self, token):
        if self.matcher is None:
            return True
        return (
            self.matcher.is_accepting() if token in self.tokenizer.end_tokens else self.matcher.validate_tokens([token])
        )

    def write(self, tokens):
        for token in self.tokenizer.encode(tokens, True) if isinstance(tokens, str) else tokens:
            if not self.allows(token):
                return False
            if self.matcher and token not in self.tokenizer.end_tokens:
                self.matcher.consume_token(token)
            if (opening := self.feed([token]).parser.opening) is not self._opening:
                self._opening, self.matcher = opening, opening and self._start.deep_copy()
                assert not opening or self.matcher.consume_tokens([self._bytes[bytes([byte])] for byte in opening.text])
        return True

    def walk(self, choose):
        """Writes a forced call. `choose` is given the tokens that are allowed."""
        assert self.write(self.parser.to_call()) and self.matcher
        for _ in range(3000):
            if self.matcher is None or self.matcher.is_stopped():
                return self.finish()
            mask = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert self.write(choose(np.flatnonzero(mask[: self.tokenizer.size]).tolist())), self.matcher.get_error()
        pytest.fail(f"the call never ended: {self.pieces[-40:]}")


def random_call(convention, tools, start, rng):
    held = Held(convention, tools, start, "required")
    endings = [held.tokenizer.encode(ending, True) for ending in ENDINGS]

    def choose(allowed):
        fitting = [ending for ending in endings if held.matcher.validate_tokens(ending) == len(ending)]
        return rng.choice(fitting) if fitting and rng.random() < 0.3 else [rng.choice(allowed)]

    return held.walk(choose)


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("speaker", SPEAKERS)
def test_the_grammar_lets_a_model_write_as_it_does(speakers, speaker, kind):
    convention = speakers.get(speaker, kind)
    start = compiled(convention, TOOLS)
    for case, (text, *expected) in (HELD["all"] | HELD[speaker]).items():
        if (case, kind) == ("a tag in an argument", "control"):
            continue  # a string is text, and holds no control token
        held = Held(convention, TOOLS, start)
        assert held.write(text if "cut short" in case else text + END), case
        assert list(held.finish()) == expected, case


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_a_tool_may_have_any_name(speakers, speaker):
    names = ["get", "get tide", "get tide (v2)", "mcp:a/b.c-é"]
    convention, tools = speakers.get(speaker), [tool(name, properties={}) for name in names]
    for name in names:
        start = compiled(convention, tools, name=name, parallel=False)
        assert random_call(convention, tools, start, random.Random(0)) == ("", None, [(name, {})])


@pytest.mark.parametrize("speaker", ["qwen-json", "qwen-xml", "glm"])
def test_a_thought_may_speak_of_the_opener(speakers, speaker):
    convention, thought = speakers.get(speaker), "No <tool_call> will be needed."
    held = Held(convention, TOOLS, compiled(convention, TOOLS))
    assert held.write(f"<think>{thought}</think>Hi") and held.finish() == ("Hi", thought, [])


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_every_form_of_call_is_held_to_the_schema(speakers, speaker):
    convention = speakers.get(speaker)
    tools = [tool("weather", properties={"zip": {"enum": ["a"]}}, required=["zip"], additionalProperties=False)]
    start = compiled(convention, tools)
    for case, (text, _, _, calls) in (HELD["all"] | HELD[speaker]).items():
        if calls and calls[0][0] == "weather" and (speaker, case) != ("plain", "xml"):
            assert not Held(convention, tools, start).write(text), case


@pytest.mark.parametrize("kind", ["control", "text"])
@pytest.mark.parametrize("speaker", SPEAKERS)
def test_random_walks_give_calls_that_fit_their_schemas(speakers, speaker, kind):
    convention, rng = speakers.get(speaker, kind), random.Random(0)
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in VARIED}
    for name, schema in schemas.items():
        start = compiled(convention, VARIED, name=name)
        for _ in range(2):
            content, _, calls = random_call(convention, VARIED, start, rng)
            assert calls and not content, content
            for called, arguments in calls:
                assert called == name
                jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_one_call_is_all_that_is_allowed_and_junk_weights_finish_it(speakers, speaker):
    tools = [tool(name, properties={"port": {"enum": ["Brest", "Cork"]}}, required=["port"]) for name in "ab"]
    convention = speakers.get(speaker)
    start = compiled(convention, tools, lambda schema: schema | {"additionalProperties": False}, parallel=False)
    for pick in (min, max):
        [(_, arguments)] = Held(convention, tools, start, "required").walk(lambda allowed, pick=pick: [pick(allowed)])[
            2
        ]
        assert arguments in ({"port": "Brest"}, {"port": "Cork"})


@pytest.mark.parametrize("speaker", ["qwen-xml", "glm", "gemma4", "lfm"])
def test_many_generous_length_limits_are_within_llguidances_means(speakers, speaker):
    convention = speakers.get(speaker, "user-defined")
    limited = ({"zip": {"type": "string", "minLength": 1, "maxLength": 5000 + at}} for at in range(50))
    tools = [tool("weather" + "x" * at, properties=properties) for at, properties in enumerate(limited)]
    held = Held(convention, tools, compiled(convention, tools))
    for token in held.tokenizer.encode(own_call(speaker), True):
        assert held.write([token])
        if held.matcher:
            held.matcher.compute_bitmask()
            assert not held.matcher.is_error()


@pytest.mark.parametrize(("speaker", "closing"), [("qwen-xml", "</parameter><"), ("glm", "</arg_value>")])
def test_a_string_between_tags_has_just_the_lengths_of_its_schema(speakers, speaker, closing):
    convention = speakers.get(speaker, "text")
    tools = [tool("weather", properties={"zip": {"type": "string", "minLength": 20, "maxLength": 80}})]
    start, own = compiled(convention, tools), {"qwen-xml": XML, "glm": GLM}[speaker]
    for length in 19, 20, 80, 81:
        held, text = Held(convention, tools, start), "<</b>".ljust(length, "x")
        assert held.write(own.replace("é", text)) == (20 <= length <= 80)
        assert length in (19, 81) or held.finish()[2] == [("weather", {"zip": text})]
    assert not Held(convention, tools, start).write(own.partition("é")[0] + "x" + closing)


@pytest.mark.parametrize("gap", [" " * 17, "\x1c", "\u2003"])
def test_the_reader_and_the_grammar_agree_on_where_a_string_ends(speakers, gap):
    convention, text = speakers.get("qwen-xml"), f"a</parameter>{gap}<parameter=days>b"
    held = Held(convention, TOOLS, compiled(convention, TOOLS))
    assert held.write(XML.replace("é", text)) and held.finish()[2] == [("weather", {"zip": text})]


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_a_number_that_no_float_holds_is_still_an_argument(speakers, speaker):
    convention = speakers.get(speaker)
    tools = [tool("f", properties={"n": {"type": "number"}}, required=["n"])]
    held = Held(convention, tools, compiled(convention, tools, parallel=False), "required")
    number, rng = held.tokenizer.encode("1e999", True), random.Random(0)
    digits = {token for token, piece in enumerate(held.tokenizer.pieces) if re.search(rb"\d", piece)}

    def choose(allowed):
        is_value = held.matcher.validate_tokens(number) == len(number) and not held.allows(
            held.tokenizer.encode("x")[0]
        )
        if is_value and not written:
            written.append(number)
            return number
        return [rng.choice([token for token in allowed if token not in digits] or allowed)]

    written = []
    assert held.walk(choose) == ("", None, [("f", {"n": math.inf})])
    [call] = prepare_messages([held.parser.reply().message()])[0]["tool_calls"]
    assert call["function"]["arguments"] == {"n": "1e999"}


@pytest.mark.parametrize("speaker", SPEAKERS)
def test_a_tool_that_cannot_be_enforced_spoils_no_other(speakers, speaker):
    convention = speakers.get(speaker)
    own = own_call(speaker)
    odd = {"zip": {"type": "string", "pattern": "(?<=a)b"}}
    strict = tool("strict", properties={"n": SMALL}, required=["n"], additionalProperties=False)
    tools = [
        tool("weather", properties=odd, required=["zip"]),
        tool("inner", properties={"a": {"pattern": "(^a)"}}),
        strict,
    ]
    start = compiled(convention, tools)
    assert Held(convention, tools, start).write(own)
    assert not Held(convention, tools, start).write(own.replace("weather", "strict"))
