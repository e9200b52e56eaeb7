import itertools
import random
import re

import pytest
from grammar_walks import accepts, compiled

from tokend.daemon.decoding.constraints.gbnf import lexemes
from tokend.daemon.decoding.constraints.gbnf.lark import gbnf_to_lark

LETTERS = "abéè"  # the last two begin with the same byte
SHORT_TEXTS = ["".join(text) for length in range(4) for text in itertools.product(LETTERS, repeat=length)]
COUNTS = {"*": (0, 99), "+": (1, 99), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 99)}
NESTED = r"""
root ::= gap item
item ::= (quoted | digits | "(" gap (item ("," gap item)*)? ")") gap
quoted ::= "'" ([^'\\] | "\\" .)* "'"
digits ::= [0-9]+
gap ::= [ \n]{0,8}
"""


def random_node(rng, names, depth):
    kind = rng.choice(["text", "text", "class", "rule", "rule"] + ["series", "series", "choice", "repeat"] * depth)
    if kind == "rule" and names:
        return kind, rng.choice(names)
    if kind in ("series", "choice"):
        return kind, [random_node(rng, names, depth - 1) for _ in range(rng.randint(2, 3))]
    if kind == "repeat":
        return kind, (random_node(rng, names, depth - 1), rng.choice(list(COUNTS)))
    if kind == "class":
        return kind, rng.choice(["", "^"]) + "".join(rng.sample(LETTERS, rng.randint(1, 2)))
    return "text", "".join(rng.choices(LETTERS, [4, 3, 1, 1], k=rng.choice([0, 1, 1, 1, 2, 3])))


def random_rules(rng):
    """The root has a way out of its recursion, and the last two rules have none."""
    inner = ("series", [random_node(rng, ["x", "y"], 1), ("rule", "root"), random_node(rng, ["x", "y"], 1)])
    root = ("choice", [random_node(rng, ["x", "y"], 2), inner, random_node(rng, ["root", "x", "y"], 1)])
    return {"root": root, "x": random_node(rng, ["y"], 2), "y": random_node(rng, [], 2)}


def spelled(node):
    kind, value = node
    if kind in ("series", "choice"):
        return "(" + (" | " if kind == "choice" else " ").join(map(spelled, value)) + ")"
    if kind == "repeat":
        return spelled(value[0]) + value[1]
    return {"text": '"{}"', "class": "[{}]", "rule": "{}"}[kind].format(value)


def derives(rules, text):
    """By the definition: the least sets of spans that the rules derive."""
    spans = {(name, start): set() for name in rules for start in range(len(text) + 1)}

    def ends(node, starts):
        kind, value = node
        if kind == "text":
            return {at + len(value) for at in starts if text.startswith(value, at)}
        if kind == "class":
            return {at + 1 for at in starts if at < len(text) and (text[at] in value) != (value[0] == "^")}
        if kind == "rule":
            return {end for at in starts for end in spans[value, at]}
        if kind == "choice":
            return {end for item in value for end in ends(item, starts)}
        if kind == "series":
            for item in value:
                starts = starts and ends(item, starts)
            return starts
        (least, most), found = COUNTS[value[1]], set()
        for count in range(most + 1):
            if count >= least:
                starts = starts - found
                found |= starts
            if not starts:
                break
            starts = ends(value[0], starts)
        return found

    while (longer := {(name, at): ends(rules[name], {at}) for name, at in spans}) != spans:
        spans = longer
    return len(text) in spans["root", 0]


def sentence(rng, rules, node, depth=0):
    kind, value = node
    if kind == "text":
        return value
    if kind == "class":
        return rng.choice([letter for letter in LETTERS if (letter in value) != (value[0] == "^")])
    if kind == "rule":
        return sentence(rng, rules, rules[value], depth + 1)
    if kind == "repeat":
        least, most = COUNTS[value[1]]
        value = [value[0]] * rng.randint(least, min(most, least + 2))
    if kind == "choice":
        value = [value[0] if depth > 2 else rng.choice(value)]
    return "".join(sentence(rng, rules, item, depth) for item in value)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_grammar_allows_just_what_its_rules_derive(seed, monkeypatch):
    if seed % 10 == 0:
        monkeypatch.setattr(lexemes, "MAX_STEPS", 0)
    rng = random.Random(seed)
    rules = random_rules(rng)
    grammar = "\n".join(f"{name} ::= {spelled(body)}" for name, body in rules.items())
    matcher = compiled("grammar", grammar)
    sentences = [sentence(rng, rules, rules["root"])[:41] for _ in range(100)]
    for text in sentences:
        assert len(text) > 40 or accepts(matcher, text), (grammar, text)
    for text in rng.sample(SHORT_TEXTS, 15) + [text[:3] + text[4:8] for text in sentences[:10]]:
        assert accepts(matcher, text) == derives(rules, text), (grammar, text)


@pytest.mark.parametrize(
    "grammar, allowed, refused",
    [
        ('root ::= (sum "\\n")+\nsum ::= [0-9]+ gap | "(" sum ")"\ngap ::= [ \\n]*', ["1\n", "(1 \n)\n2\n\n"], ["1"]),
        ('root ::= "(" root ")" | ("a" | "abc") ("bd" | tail)\ntail ::= "." tail?', ["abd", "(abcbd)"], ["abc"]),
        ('root ::= "a"+? "b"{ 1 , 2 } "c"{0}', ["b", "aabb"], ["abbb", "bc"]),
        ("root ::= [a-c-e] [-x] [y-] [\\]^] [z-a0]", ["--y^0", "ex-]0"], ["dxy^0", "axy^m"]),
        ('root ::= [^\\x00-\\uD7FF] [] "\\x7f\\U0001F989/"', ["\ue000\x7f🦉/"], ["a\x7f🦉/"]),
        ('root ::= "a" |\r\n  # or\r\n  ("b"\n  "c") # last\r\n', ["a", "bc"], ["", "b"]),
        (
            'root ::= A a a_b a-b 1 é\nA ::= "1"\na ::= "2"\na_b ::= "3"\na-b ::= "4"\n1 ::= "5"\né ::= |',
            ["12345"],
            [""],
        ),
        ('root ::= "old"\nroot ::= root "+" | "new"', ["new++"], ["old"]),
    ],
)
def test_syntax(grammar, allowed, refused):
    matcher = compiled("grammar", grammar)
    assert [text for text in allowed + refused if accepts(matcher, text)] == allowed


def test_a_string_stays_one_lexeme_where_that_loses_nothing():
    """Masks inside a lexeme are many times faster than through the parser."""
    lark = gbnf_to_lark(NESTED, None)
    assert not any("\\U0010ffff" in line for line in lark.splitlines() if line[0] != "T")
    assert accepts(compiled("grammar", NESTED), " ('a\\'' , (12,\n3) )\n")


def test_thousands_of_words_that_begin_one_another_stay_within_the_parsers_limits():
    words = " | ".join(f'"{number}"' for number in range(5000))
    matcher = compiled("grammar", f'root ::= word "00" | "(" root ")"\nword ::= {words}')
    assert [accepts(matcher, text) for text in ("(100)", "499900", "500000")] == [True, True, False]


@pytest.mark.parametrize(
    "grammar, message",
    [
        ('root ::= "é" my-Word', 'the rule `my-Word` is not defined, at line 1, column 14: root ::= "é" my-Word'),
        ('root ::= a\na ::= "x.y', 'this `"` is never closed, at line 2, column 7: a ::= "x.y'),
        ("root ::= [a\\d]", "\\d is not an escape sequence, at line 1, column 12: root ::= [a\\d]"),
        ('root ::= "a"{3,2}', "the second count is less than the first, at line 1, column 13"),
        ('root ::= ("a"', "expected `)`"),
        ('root ::= "a")', "expected the end of the rule"),
        ('root ::= * "a"', "expected a string"),
        ('root ::= "a"\n  | "b"', 'expected a rule\'s name, at line 2, column 3: | "b"'),
        ('root ::= "\\uD800"', "\\uD800 is not a character"),
        ("root ::= " + "(" * 257 + ")" * 257, "over 256 deep"),
    ],
)
def test_an_error_quotes_the_grammar_as_it_was_written(grammar, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        compiled("grammar", grammar)
