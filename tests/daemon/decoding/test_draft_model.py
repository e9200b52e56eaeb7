import random
from contextlib import closing

import numpy as np
import pytest
from decoding_driver import Run, babbling, noise, tokenizer_of
from tiny_models import VOCAB

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.speculation.draft_model import SLOTS, Slot, open_draft_model
from tokend.daemon.decoding.speculation.model_guesses import ModelGuesses, ModelSource
from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.errors import ModelMismatch
from tokend.kernels.state import PageTables
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

SAMPLED = {"temperature": 1.0, "seed": 5, "repeat_penalty": 1.2, "max_tokens": 50, "ignore_eos": True}
DEAR = 1000.0  # seconds for a step of the main model, beside which the draft model is free


def cold_model(path):
    """Runs the whole context afresh for each row of logits."""
    backend = open_backend(load_model(open_gguf(path)).graph, "cpu", threads=1)
    units = backend.state.reserve(1 << 26)
    pages = PageTables(*(range(min(units.get(pool, 0), 16)) for pool in (0, 1)))

    def model(context):
        return backend.start([Lane(list(context), 0, pages, [len(context) - 1], 1)]).run().logits.read(0)

    return model


def draft_model_of(path):
    return closing(open_draft_model(open_gguf(path), tokenizer_of(path), "cpu", 1))


def decoders_with(draft_model, path):
    decoders = Decoders(tokenizer_of(path), [ModelSource(draft_model, VOCAB)])
    decoders.costs.observe(1, DEAR)
    return decoders


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral", "qwen35"])
def test_a_slot_gives_a_cold_runs_logits_whatever_was_rejected(tiny_model, family):
    path, rng = tiny_model(family), random.Random(0)
    cold, context = cold_model(path), noise(70)
    with draft_model_of(path) as draft_model:
        for _ in range(4):
            slot = draft_model.take_slot(context)
            for _ in range(6):
                draft = rng.choices(range(256), k=rng.randrange(10))
                for depth in range(len(draft) + 1):
                    while (logits := slot.run(slot.backlog(context, draft[:depth], look_back=500))) is None:
                        pass
                    assert np.array_equal(logits.read(0), cold(context + draft[:depth]))
                context += [*draft[: rng.randint(0, len(draft))], rng.randrange(256)]
            draft_model.give_back(slot)
            context = context[: rng.randrange(1, len(context))]


@pytest.mark.parametrize("regex", [None, "([a-z]{2,5}, and then )+"])
def test_a_model_drafting_for_itself_is_right_at_any_temperature(tiny_model, regex):
    path, options = tiny_model(), {**SAMPLED, "regex": regex}
    with draft_model_of(path) as draft_model:
        decoders = decoders_with(draft_model, path)
        plain = Run(decoders, cold_model(path), noise(20), speculate=False, **options).finish()
        drafted = Run(decoders, cold_model(path), noise(20), **options).finish()
    assert drafted.tokens == plain.tokens and drafted.accepted >= 35


@pytest.mark.parametrize("seed, price", [(1, 0.3), (0, 2.0)], ids=["wrong", "dear"])
def test_a_draft_model_that_does_not_pay_is_tried_and_dropped(tiny_model, monkeypatch, seed, price):
    monkeypatch.setattr(ModelGuesses, "price", price)
    path, options = tiny_model(), {**SAMPLED, "temperature": 0.0, "repeat_penalty": 1.0, "max_tokens": 100}
    with draft_model_of(tiny_model(seed=seed)) as draft_model:
        decoders = decoders_with(draft_model, path)
        Run(decoders, cold_model(path), noise(20), **options).finish()
        assert 4 <= draft_model.backend.counters()["plan_hits"] <= 25


@pytest.mark.parametrize("family", ["gpt2", "qwen35"])
def test_a_context_beyond_the_draft_models_own_length_is_drafted_from_its_end(tiny_model, family):
    path, options = tiny_model(), {**SAMPLED, "temperature": 50.0, "seed": 1, "repeat_penalty": 1.0, "max_tokens": 120}
    with draft_model_of(tiny_model(family, context=40)) as draft_model:
        decoders = decoders_with(draft_model, path)
        drafted = Run(decoders, cold_model(path), noise(100), **options).finish()
        assert drafted.tokens == Run(decoders, cold_model(path), noise(100), speculate=False, **options).finish().tokens
    assert drafted.accepted >= 30  # at this temperature the shared noise decides


@pytest.mark.parametrize("price, least, most", [(0.4, 32, 32), (0.02, 300, 700), (0.001, 1000, 1030)])
def test_a_cheaper_draft_model_reads_more_of_a_long_prompt(tiny_model, monkeypatch, price, least, most):
    monkeypatch.setattr(ModelGuesses, "price", price)
    backlogs, run = [], Slot.run
    monkeypatch.setattr(Slot, "run", lambda slot, backlog: backlogs.append(len(backlog)) or run(slot, backlog))
    path = tiny_model(context=4096)
    with draft_model_of(path) as draft_model:
        Run(decoders_with(draft_model, path), babbling(VOCAB), noise(3000), **SAMPLED).finish()
    assert least <= max(backlogs) <= most


def test_decodes_take_turns_at_the_slots(tiny_model):
    path = tiny_model()
    with draft_model_of(path) as draft_model:
        decoders, model = decoders_with(draft_model, path), cold_model(path)
        runs = [Run(decoders, model, noise(9, seed), **SAMPLED) for seed in range(SLOTS + 1)]
        for run in runs * 3:
            run.tick()
        assert [len(run.context) > 9 + 3 for run in runs] == [True] * SLOTS + [False]
        assert all(run.finish().accepted >= 20 for run in runs)


@pytest.mark.parametrize("other", ["longer", "trained"])
def test_another_vocabulary_is_refused(tiny_model, smol, other):
    path = smol if other == "trained" else tiny_model(vocab=320)
    with pytest.raises(ModelMismatch, match=f"--draft-model.*{path.name}"):
        open_draft_model(open_gguf(path), tokenizer_of(tiny_model()), "cpu", 1)
