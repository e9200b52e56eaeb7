import json
import os
import re
import signal

import jsonschema
import pytest
from decoding_driver import Run, babbling, decoders_of, reciting, tokenizer_of
from tiny_models import CONTROL, VOCAB

from tokend.daemon.decoding.decoder import Decoders
from tokend.kernels.errors import BadRequest
from tokend.models.sandbox.pool import SPARE_WORKERS, Worker, WorkerPool

END = CONTROL["<|im_end|>"]
SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "required": ["temperament", "legs", "calls"],
    "properties": {
        "temperament": {"enum": ["placid as a millpond", "grün vor Neid"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "calls": {"type": "array", "maxItems": 3, "items": {"$ref": "#/$defs/call"}},
    },
    "$defs": {"call": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]}},
}
LARK = """
start: item ("," item){2,4} ";"
item: WORD | "(" WORD ")"
WORD: /[a-c]{1,3}/
"""
GBNF = r"""
# Two of the rules have awkward names, and the first must not swallow the second's "x".
root ::= start root-2 "\u00e9[\"\]" [\x41-\u0043/&&] [^\x00-\x60\u0063-\U0010FFFF] "."
start ::= "x"{1,3}
root-2 ::= "xy" | "root"
"""
FORCES_A_BILLION_BYTES = 'f: g{1000}\ng: h{1000}\nh: i{100}\ni: "aaaaaaaaaa"'
CASES = {
    "json_schema": ({"json_schema": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "regex": ({"regex": r" \d{2,4}-(ab|é)+/"}, re.compile(r" [0-9]{2,4}-(ab|é)+/").fullmatch),
    "lark": ({"grammar": LARK}, re.compile(r"(?:(?:[a-c]{1,3}|\([a-c]{1,3}\))(?:,|;$)){3,5}").fullmatch),
    "gbnf": ({"grammar": GBNF}, re.compile(r'x{1,3}(xy|root)é\["\][A-C/&][ab]\.').fullmatch),
    "choices": ({"choices": ["a", "a b", '"/\\.*\n', "🦉", ""]}, ["a", "a b", '"/\\.*\n', "🦉", ""].__contains__),
}


@pytest.fixture
def start(tiny_model):
    def start(constraint, context=(62,), seed=0, model=None, path=None, bias=None, **options):
        path = path or tiny_model()
        model = model or babbling(tokenizer_of(path).size)
        sampling = {"temperature": 2.0, "seed": seed, "repeat_penalty": 1.1, "logit_bias": bias}
        return Run(decoders_of(path), model, context, **constraint, **sampling, **options)

    return start


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("vocabulary", ["bytes", "trained"])
def test_the_text_obeys_with_the_same_tokens_however_it_is_drafted_or_cut(start, smol, case, vocabulary):
    (constraint, obeys), texts = CASES[case], set()
    common = {"path": smol if vocabulary == "trained" else None}
    for seed in range(8):
        common["seed"] = seed
        plain = start(constraint, speculate=False, **common).finish()
        assert plain.finish == "eos" and obeys(plain.text), plain.text
        texts.add(plain.text)
        flawed = [token + (index % 7 == seed) for index, token in enumerate(plain.tokens)]
        for prediction, keep in [((), None), (flawed, None), (plain.tokens, 2)]:
            assert start(constraint, prediction=prediction, **common).finish(keep=keep).tokens == plain.tokens
        first = start(constraint, max_tokens=len(plain.tokens) * seed // 8, **common).finish()
        rest = start({**constraint, "constraint_from": 1}, [62, *first.tokens], **common).finish()
        assert (first.finish, rest.finish) == ("length", "eos")
        assert (first.tokens + rest.tokens, first.text + rest.text) == (plain.tokens, plain.text)
        again = start({**constraint, "constraint_from": 1}, [62, *plain.tokens], **common).finish()
        assert (again.tokens, again.finish) == ([], "eos")
    assert len(texts) > 1


@pytest.mark.parametrize(
    "grammar, text",
    [
        ('root ::= a b\na ::= "x"+\nb ::= "xy"', "xxxy"),
        ('root ::= . . "!"', "\né!"),
        ('root ::= "(" root ")" | "0"', "((0))"),
        ('start: "a" <|im_start|> "b"', "a<|im_start|>b"),
        ("root ::= <|im_start|> (!<|im_start|>)* <|im_start|> <[98-99]>", "<|im_start|>xy<|im_start|>c"),
    ],
)
def test_a_grammar_allows_what_it_describes(start, tiny_model, grammar, text):
    tokens = tokenizer_of(tiny_model()).encode(text, special=True)
    decoded = start({"grammar": grammar}, model=reciting([62, *tokens], VOCAB)).finish()
    assert (decoded.tokens, decoded.finish) == (tokens, "eos")


def test_forced_tokens_are_drafts(start, smol):
    text = "The quick brown fox jumps over the lazy dog, again and again."
    run = start({"choices": [text]}, path=smol)
    decoded = run.finish()
    assert decoded.tokens == tokenizer_of(smol).encode(text)
    assert decoded.drafted == decoded.accepted == len(decoded.tokens) - 2 and len(run.ticks) == 2


def test_whitespace_is_bounded(start):
    schema = {"type": "array", "minItems": 2, "maxItems": 2, "items": {"const": {"a": 1}}}
    decoded = start({"json_schema": schema}, bias=dict.fromkeys(b" \n\t\r", 100.0)).finish()
    assert (decoded.text, decoded.finish) == ('[{"a": 1}, {"a": 1}]', "eos")


def test_an_end_token_is_allowed_only_where_the_text_may_end(start):
    eager = {END: 100.0}
    decoded = start({"regex": "[0-9]{3,}"}, bias=eager).finish()
    assert (len(decoded.text), decoded.tokens[-1], decoded.finish) == (3, END, "eos")
    decoded = start({"regex": "[0-9]{3,5}"}, bias=eager, ignore_eos=True).finish()
    assert (len(decoded.text), len(decoded.tokens), decoded.finish) == (5, 5, "eos")


def test_a_constraint_completed_by_the_last_token_allowed_is_not_cut_short(start):
    assert [start({"regex": "[0-9]{3}"}, max_tokens=count).finish().finish for count in (2, 3)] == ["length", "eos"]


def test_a_cut_character_before_the_constraint_stays_out_of_its_text(start):
    assert start({"choices": ["yes"]}, [62, 0xE2]).finish().text == "yes"


def test_the_schema_true_allows_any_value(start):
    decoded = start({"json_schema": True}, model=reciting(list(b'>[1,{"a": null}]'), VOCAB)).finish()
    assert decoded.text == '[1,{"a": null}]'


@pytest.mark.parametrize(
    "constraint, named",
    [
        ({"json_schema": False}, "false"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "pattern": r"(a)\1", "x-guidance": {"lenient": True}}}, "back-references"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 4}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"$ref": "#"}}, "json_schema"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "regex"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "regex"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        ({"grammar": ""}, "grammar"),
        ({"grammar": 'word ::= "a"'}, "root"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"grammar": 'root ::= "a'}, "grammar"),
        ({"grammar": 'root ::= "\\q"'}, "escape"),
        ({"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        ({"grammar": "root ::= <absent>"}, "<absent> is not one token"),
        ({"grammar": "root ::= <[999999]>"}, "ids below"),
        ({"choices": []}, "choices"),
        ({"regex": "a+", "constraint_from": 2}, "constraint_from"),
        ({"regex": "a+", "constraint_from": 0}, "position 0"),
        ({"grammar": "start: T\nT: " + " & ".join(f"/.*{each}.{{24}}/" for each in "etaoins")}, "smaller counts"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_at_once(start, constraint, named):
    with pytest.raises(BadRequest, match=named):
        start(constraint)


def test_a_grammar_that_counts_tokens_takes_drafts(start):
    constraint = {"grammar": 'start: body "!"\nbody[max_tokens=12]: /[a-z]+/'}
    plain = start(constraint, speculate=False, bias={33: -100.0}).finish()
    flawed = [*plain.tokens[:2], *b"qqqq"]
    drafted = start(constraint, prediction=flawed, bias={33: -100.0}).finish()
    assert drafted.tokens == plain.tokens and drafted.drafted > drafted.accepted


def test_a_constraint_that_fails_midway_spoils_no_other(start):
    # Each of many characters opens many ways to go on: too many for one of llguidance's masks, once it gets there.
    characters = " | ".join(f'"\\u{code:04x}"' for code in range(1, 128))
    ways = " | ".join(f'"{way};" way?' for way in range(600))
    first = f'start: /[x-z]/ /[x-z]/ ("a" /[x-z]/ /[x-z]/ | "c" /[ab]/ /[0-9]/ ({characters}) way)'
    constraint = {"grammar": f"{first}\nway: {ways}"}
    with pytest.raises(BadRequest, match=r"`grammar` cannot be enforced.*items"):
        start(constraint, model=reciting(list(b">xxcb1."), VOCAB)).finish()
    run = start(constraint, model=reciting(list(b">xxayy"), VOCAB), prediction=list(b"xxcb1."))
    assert run.finish().text == "xxayy"


def test_a_grammar_stays_compiled_in_its_worker_until_others_crowd_it_out(tiny_model, monkeypatch):
    forks, fork = [], WorkerPool._fork
    monkeypatch.setattr(WorkerPool, "_fork", lambda pool, key: forks.append(key) or fork(pool, key))
    decoders = Decoders(tokenizer_of(tiny_model()))

    def texts(*regexes):
        return [Run(decoders, babbling(VOCAB), [62], regex=regex).finish().text for regex in regexes]

    assert texts("ab", "c", "ab") == ["ab", "c", "ab"] and len(forks) == 2
    texts(*map(str, range(SPARE_WORKERS)), "ab")
    assert len(forks) == 3 + SPARE_WORKERS


def test_a_draft_that_runs_into_a_limit_costs_only_time(start):
    constraint = {"grammar": 'start: /[x-z]/ ("a" /[x-z]/ /[x-z]/ | "c" f)\n' + FORCES_A_BILLION_BYTES}
    run = start(constraint, model=reciting(list(b">xayy"), VOCAB), prediction=list(b"xcaaaa"))
    assert run.finish().text == "xayy"


@pytest.mark.parametrize("speculate", [False, True])
def test_a_worker_that_is_killed_is_replaced(start, speculate):
    plain = start({"json_schema": SCHEMA}, speculate=False).finish()
    run = start({"json_schema": SCHEMA}, speculate=speculate, prediction=plain.tokens)
    for _ in range(2):
        run.tick()
    os.kill(run.decoder._steering._worker.pid, signal.SIGKILL)
    assert run.finish().tokens == plain.tokens


def test_only_a_new_worker_may_refuse_a_constraint(start, monkeypatch):
    run = start({"regex": "q[a-c]{5}"})
    pid = run.decoder._steering._worker.pid
    tokens = run.finish().tokens
    os.kill(pid, signal.SIGKILL)  # as if what it had kept of that decode took it past a limit in the next
    monkeypatch.setattr(Worker, "is_reusable", True)
    assert start({"regex": "q[a-c]{5}"}).finish().tokens == tokens
