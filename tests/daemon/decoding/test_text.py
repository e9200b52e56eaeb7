"""Whole characters, stop rules and finishes."""

import random
from itertools import pairwise

import numpy as np
import pytest
from decoding_driver import Run, decoders_of, reciting, tokenizer_of
from tiny_models import CONTROL, VOCAB

from tokend.kernels.errors import TokendError

END, START = CONTROL["<|im_end|>"], CONTROL["<|im_start|>"]


@pytest.fixture
def recite(tiny_model):
    """Starts a decode of these tokens; a byte is its own token."""

    def start(tokens, context=b">", **options):
        model = reciting([*context, *tokens], VOCAB)
        return Run(decoders_of(tiny_model()), model, list(context), **{"max_tokens": len(tokens), **options})

    return start


@pytest.fixture
def recite_text(smol):
    """Starts a decode of this text, in tokens of several characters."""
    tokenizer = tokenizer_of(smol)

    def start(text, **options):
        tokens = tokenizer.encode(text)
        return Run(decoders_of(smol), reciting([5, *tokens], tokenizer.size), [5], max_tokens=len(tokens), **options)

    return start


def test_a_character_comes_with_the_token_that_completes_it(recite):
    run = recite("a🦉b".encode())
    assert [run.tick() for _ in range(6)] == [["a"], [], [""], [""], ["", "🦉"], ["b"]]


def test_any_bytes_in_any_number_of_decodes_give_the_text_that_detokenizing_does(recite):
    rng = random.Random(0)
    parts = [
        *([*text.encode()] for text in "aé€🦉"),
        [0xE2],
        [0x82],
        [0xF0, 0x9F],
        [0xFF],
        [0xED, 0xA0],
        [START],
        [END],
    ]
    for _ in range(300):
        tokens = [*(token for part in rng.choices(parts, k=8) for token in part), ord(".")]
        tokens.insert(rng.randrange(len(tokens)), rng.choice([START, END]))
        cuts = [0, *sorted(rng.choices(range(len(tokens)), k=3)), len(tokens)]
        runs = [recite(tokens[a:b], [62, *tokens[:a]], ignore_eos=True) for a, b in pairwise(cuts)]
        text = "".join(run.finish().text for run in runs)
        assert text == bytes(token for token in tokens if token < 256).decode(errors="replace")
        assert not any(emitted.text for run in runs for emitted in run.emitted if emitted.token >= 256)


def test_bytes_that_can_never_be_a_character_do_not_wait(recite):
    assert recite(b"\xed\xa0").finish().text == "\ufffd\ufffd"
    assert recite(b"\xff").finish().text == "\ufffd"


def test_an_end_token_settles_a_cut_character_once(recite):
    run = recite([0xE2, 0x82, END, 65])
    assert run.finish().finish == "eos"
    assert [emitted.text for emitted in run.emitted] == ["", "\ufffd", ""]
    assert recite(b"A", run.context).finish().text == "A"
    assert recite([END], b">\xe2").finish().text == "\ufffd"


def test_held_text_goes_out_as_soon_as_it_cannot_be_a_stop(recite):
    run = recite(b"xaabaac", stop=["aac"], speculate=False)
    assert [run.tick() for _ in range(7)] == [["x"], [], [], ["a", "a", "b"], [], [], ["", "", ""]]
    assert run.finish().finish == "stop"


@pytest.mark.parametrize(
    ("options", "text", "finish", "last"),
    [
        ({"stop": "<|im_start|>"}, "Hi\n", "stop", "<|im_start|>"),
        ({"stop": ["nowhere", "i\n<|im_start|>user"]}, "H", "stop", "user"),
        ({"stop": "<|im_start|>system"}, "Hi\nuser so", "eos", "<|im_end|>"),
        ({"stop": "im_start"}, "Hi\nuser so", "eos", "<|im_end|>"),
        ({"stop": "<|im_end|>"}, "Hi\nuser so", "eos", "<|im_end|>"),
        ({"stop": "<|im_end|>", "ignore_eos": True}, "Hi\nuser so", "stop", "<|im_end|>"),
    ],
)
def test_a_stop_string_may_spell_a_control_token(smol, options, text, finish, last):
    tokenizer = tokenizer_of(smol)
    script = tokenizer.encode("<|im_start|>Hi\n<|im_start|>user so<|im_end|> on", special=True)
    decoded = Run(decoders_of(smol), reciting(script, tokenizer.size), script[:1], **options).finish()
    assert (decoded.text, decoded.finish, tokenizer.vocabulary.spellings[decoded.tokens[-1]]) == (text, finish, last)


def test_stop_strings_match_a_search_of_the_whole_text(recite_text, smol):
    rng = random.Random(1)
    for _ in range(150):
        text = "".join(rng.choices(["the", " the", "he", "n", " é", "🦉", "\n"], k=12))
        starts = rng.choices(range(len(text)), k=2)
        stops = [text[start : start + rng.randint(1, 7)] + rng.choice(["", "", "t"]) for start in starts]
        decoded = recite_text(text, stop=stops).finish()
        spelt = tokenizer_of(smol).decode(decoded.tokens)
        if any(stop in text for stop in stops):
            first = min(spelt.index(stop) for stop in stops if stop in spelt)
            assert (decoded.text, decoded.finish) == (text[:first], "stop")
        else:
            assert (decoded.text, decoded.finish) == (text, "length")


@pytest.mark.parametrize(
    "text, options, kept",
    [
        ("one\ntwo\nthree", {"max_lines": 1}, "one"),
        ("one\r\n\r\ntwo\r\nthree", {"max_lines": 3}, "one\r\n\r\ntwo"),
        ("\none", {"max_lines": 1}, ""),
        ("one\rtwo\n", {"max_lines": 2}, None),
        ("x:\n    a\n\n  \n      b\n\n  c\n", {"min_indent": 4}, "x:\n    a\n\n  \n      b"),
        ("x\r\n\t\ta\r\n\r\n\tb", {"min_indent": 2}, "x\r\n\t\ta"),
        ("x\n    a\n\n  ", {"min_indent": 4}, None),
        ("x\ny", {"min_indent": 0}, None),
        ("x\n  a;\nb\nc", {"min_indent": 2, "max_lines": 3, "stop": [";\nb"]}, "x\n  a"),
    ],
)
def test_line_rules(recite, recite_text, text, options, kept):
    for run in recite(text.encode(), **options), recite_text(text, **options):
        decoded = run.finish()
        assert (decoded.text, decoded.finish) == ((text, "length") if kept is None else (kept, "stop"))


@pytest.mark.parametrize(
    "options, count, finish",
    [
        ({}, 3, "eos"),
        ({"max_tokens": 3}, 3, "eos"),
        ({"ignore_eos": True}, 5, "length"),
        ({"max_tokens": 0}, 0, "length"),
        ({"limit": 3}, 2, "context"),
        ({"limit": 1}, 0, "context"),
        ({"limit": 3, "max_tokens": 2}, 2, "length"),
        ({"limit": 3, "stop": ["b"]}, 2, "stop"),
    ],
)
def test_finishes(recite, options, count, finish):
    tokens = [*b"ab", END, *b"cd"]
    decoded = recite(tokens, prediction=tokens, **options).finish()
    assert (decoded.tokens, decoded.finish) == (tokens[:count], finish)


def test_ending_early_releases_held_text(recite):
    run = recite(b"ab\xc3\xa9", stop=["abc"], speculate=False)
    assert [run.tick(), run.tick(), run.tick(), run.end("deadline")] == [[], [], [], ["a", "b", ""]]
    assert run.finish().finish == "deadline"
    assert recite(b"\xa9", run.context).finish().text == "é"


def test_held_tokens_keep_their_logprobs(recite):
    run = recite(b"abc", stop=["bc"], logprobs=2)
    run.finish()
    assert [(emitted.top[0].token, len(emitted.top), emitted.logprob) for emitted in run.emitted] == [
        (token, 2, pytest.approx(0, abs=1e-6)) for token in b"abc"
    ]


def test_logits_that_are_not_finite_are_an_error_only_where_the_text_goes(tiny_model):
    text = list(b">abcdefgh")

    def model(context):
        return reciting(text, VOCAB)(context) if context == text[: len(context)] else np.full(VOCAB, np.nan, np.float32)

    decoders = decoders_of(tiny_model())
    assert Run(decoders, model, text[:1], max_tokens=8, prediction=list(b"abXdefgh")).finish().text == "abcdefgh"
    with pytest.raises(TokendError, match="position 1 are not finite"):
        Run(decoders, model, [0]).finish()
