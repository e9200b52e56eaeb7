import random
import re

import pytest
from decoding_driver import Run, babbling, decoders_of, reciting, tokenizer_of


@pytest.fixture
def tokenizer(smol):
    return tokenizer_of(smol)


@pytest.fixture
def heal(smol, tokenizer):
    """Starts a healing decode after `typed` (text, or tokens), by a model that would have written `meant`."""

    def start(typed, meant=None, **options):
        model = babbling(tokenizer.size) if meant is None else reciting(tokenizer.encode(meant), tokenizer.size)
        context = tokenizer.encode(typed) if isinstance(typed, str) else typed
        return Run(decoders_of(smol), model, context, **{"heal": True, "max_tokens": 4, **options})

    return start


def test_a_word_is_finished_and_not_repeated(heal, tokenizer):
    run = heal("for i in rang", "for i in range(n):")
    decoded = run.finish()
    assert (decoded.text, decoded.healed) == ("e(n):", 1)
    assert run.context == tokenizer.encode("for i in range(n):")


def test_a_word_typed_as_several_tokens_is_taken_back_whole(heal, tokenizer):
    assert len(tokenizer.encode(" informatio")) > 1 == len(tokenizer.encode(" information"))
    decoded = heal("more informatio", "more information is", max_tokens=3, stop=[" is"]).finish()
    assert (decoded.text, decoded.healed) == ("n", len(tokenizer.encode(" informatio")))


def test_stops_see_only_the_added_text(heal):
    assert heal("for i in rang", "for i in range(n):", stop=["rang", "ge", ")"]).finish().text == "e(n"


def test_the_first_token_and_control_tokens_are_never_taken_back(heal, tokenizer):
    assert heal("a").finish().healed == 0
    assert heal(tokenizer.encode("in rang<|im_end|>", special=True)).finish().healed == 0
    assert heal("in rang", max_tokens=0).finish().healed == 0


def test_nothing_typed_is_lost_however_the_decode_ends(heal, tokenizer):
    rng, source = random.Random(0), "def naïve_parser(information):\n    return informations 🦉  # ok"
    put_back = 0
    for seed in range(300):
        typed = source[: rng.randrange(4, len(source))]
        context = tokenizer.encode(typed)
        bias = dict.fromkeys(context[-4:], rng.choice([0.0, 20.0]))
        run = heal(typed, temperature=1.0, seed=seed, logit_bias=bias, max_tokens=rng.randint(1, 4))
        for _ in range(rng.randrange(4)):
            if run.decoder.finish is None:
                run.tick()
        put_back += len(run.end("cancelled"))
        decoded = run.finish()
        whole = tokenizer.decode(run.context)
        assert whole.startswith(typed + decoded.text) and whole[len(typed + decoded.text) :] in ("", "\ufffd")
    assert put_back > 50


def test_a_constraint_governs_the_added_text(heal, tokenizer):
    decoded = heal("for i in rang", "for i in range(n):", choices=["es;", "e(", "ing"]).finish()
    assert (decoded.text, decoded.finish, len(decoded.tokens)) == ("e(", "eos", 2)
    pattern = r"[e-i][a-z]{1,3} ?[0-9]"
    for seed, typed in enumerate(["in rang", "in th", "in ", "x = informatio"] * 5):
        run = heal(typed, temperature=2.0, seed=seed, regex=pattern, max_tokens=12)
        decoded = run.finish()
        assert decoded.healed and re.fullmatch(pattern, decoded.text)
        assert tokenizer.decode(run.context) == typed + decoded.text


def test_healing_inside_a_constraint_that_began_earlier(heal, tokenizer):
    decoded = heal("in the rang", "in the range", choices=[" the range", " the rangers"], constraint_from=1).finish()
    assert decoded.healed == 1 and decoded.text in ("e", "ers")
