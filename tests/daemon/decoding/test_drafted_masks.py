"""Whatever was drafted and rejected, a constraint gives the masks that it would have given with no drafts."""

import random
from contextlib import closing

import numpy as np
import pytest
from decoding_driver import Run, decoders_of, reciting, tokenizer_of
from tiny_models import VOCAB

from tokend.daemon.decoding.constraints.constraint import Constraint, ConstraintWorkers
from tokend.daemon.protocol.commands import Decode
from tokend.models.sandbox.pool import Worker

TERMINALS = 'N: /n+/\nM: /[mn]{1,3}/\nD: /[0-2]+/\nQ: /"[a-c]*"/'


def random_grammar(rng):
    """Branches share terminals and differ in what follows them, which is where a stale mask shows."""

    def branch(rule):
        middle = rng.choice(["N", "N", "M", "D", "Q", f"r{rng.randint(rule, 2)}?" if rule else "r1"])
        return f'"{rng.choice("aoxy")}" {middle} "{rng.choice(["3", "4", "5!", ";"])}"'

    rules = [f"r{rule}: " + " | ".join(branch(rule) for _ in range(rng.randint(2, 4))) for rule in range(3)]
    return "\n".join([f"start: r0{rng.choice(['', '+', ' r1', ' r2 r0'])}", *rules, TERMINALS])


def allowed(mask):
    return [] if mask is None else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("lateness", [0, 0.2], ids=["prompt", "often late"])
def test_random_grammars_and_wrong_drafts(tiny_model, monkeypatch, lateness):
    workers, rng, poll = ConstraintWorkers(tokenizer_of(tiny_model())), random.Random(0), Worker.poll
    monkeypatch.setattr(Worker, "poll", lambda *args: None if delays.random() < lateness else poll(*args))
    delays, rejected = random.Random(1), 0
    for _ in range(60):
        grammar, taken = random_grammar(rng), []
        plain, drafted = (Constraint(workers, "grammar", grammar, Decode(ignore_eos=True)) for _ in range(2))
        with closing(plain), closing(drafted):
            plain.begin([])
            drafted.begin([])
            while not plain.complete and len(taken) < 30:
                draft = []
                for _ in range(rng.randint(0, 4)):
                    if not drafted.look_ahead(draft, token := rng.choice(allowed(drafted.mask(draft)))):
                        break
                    draft.append(token)
                for guess in [*draft, None]:
                    right = guess is not None and rng.random() < 0.5
                    taken.append(guess if right else rng.choice(allowed(plain.mask())))
                    for constraint in plain, drafted:
                        constraint.take(taken[-1])
                        if constraint.pending:
                            constraint.wait()
                    assert allowed(drafted.mask()) == allowed(plain.mask()), (grammar, taken, draft)
                    if taken[-1] != guess:
                        rejected += guess is not None
                        break
    assert rejected > 80


def test_a_rejected_draft_that_ends_in_the_same_terminal_as_the_answer(tiny_model):
    decoders, grammar = decoders_of(tiny_model()), 'start: "x" ("a" N "1" | "o" N "2")\nN: /n+/'
    on = tokenizer_of(tiny_model()).encode("on")
    run = Run(decoders, reciting([*b">x", *on, *b"2"], VOCAB), [62], grammar=grammar, prediction="xan")
    assert run.finish().text == "xon2" and len(on) == 1
