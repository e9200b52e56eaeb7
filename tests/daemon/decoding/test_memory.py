"""Drafts from earlier replies. Costs are given, not timed."""

import random

import numpy as np
import pytest
import sampling_oracle
from decoding_driver import Run, babbling, noise, reciting, tokenizer_of
from engine_rig import KINDS_OF_STATE, Rig, generate
from msgspec.structs import replace
from tiny_models import VOCAB

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.speculation import reply_table
from tokend.daemon.decoding.speculation.context import ContextSource
from tokend.daemon.decoding.speculation.memory import MemorySource, Recall
from tokend.daemon.decoding.speculation.noise import gumbel_noise
from tokend.daemon.decoding.speculation.reply_table import ENTRY, WAYS, ReplyTable


@pytest.fixture(autouse=True)
def fixed_price(monkeypatch):
    monkeypatch.setattr(MemorySource, "price", lambda *_: 0.01)


@pytest.fixture
def source():
    return MemorySource(VOCAB)


@pytest.fixture
def decoders(tiny_model, source):
    return Decoders(tokenizer_of(tiny_model()), [source])


def answer(decoders, model, context, count=100, **options):
    return Run(decoders, model, context, max_tokens=count, ignore_eos=True, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 5}, {"regex": "[a-z]{100}"}])
def test_a_reply_that_was_given_before_is_drafted_in_long_runs(decoders, options):
    first, second = (answer(decoders, babbling(VOCAB, memory=5), noise(9), **options) for _ in range(2))
    tokens = first.finish().tokens
    assert second.finish().tokens == tokens and len(first.ticks) > 70 and len(second.ticks) < 25


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9, "seed": 2**64 - 1},
        {"temperature": 1e30, "seed": 1},
        {"temperature": 1e-30, "seed": 1},
        {"repeat_penalty": 1.3, "logprobs": 2},
        {"regex": "[a-m]*"},
    ],
)
def test_it_changes_nothing_that_is_emitted(tiny_model, source, options):
    tokenizer, model = tokenizer_of(tiny_model()), babbling(VOCAB, memory=1)
    decoders, accepted = Decoders(tokenizer, [ContextSource(tokenizer), source]), 0
    for seed, keep in enumerate([None, None, 1]):
        plain, drafted = (answer(decoders, model, noise(2, seed), 70, speculate=on, **options) for on in (False, True))
        plain.finish()
        accepted += drafted.finish(keep=keep).accepted
        assert drafted.emitted == plain.emitted
    assert source.learner.table.num_added >= 200 and (accepted or options["temperature"] > 1)


def test_runners_up_and_the_known_noise_foresee_a_draw_with_another_seed(decoders):
    """Each token has six equal successors, so a guess that ignored the noise would be right one time in six."""
    successors = [random.Random(token).sample(range(30), 6) for token in range(30)]

    def model(context):
        logits = np.random.default_rng(context[-1]).normal(-20, 1, VOCAB).astype(np.float32)
        logits[successors[context[-1]]] = 0
        return logits

    answer(decoders, model, [0], 150, temperature=1.0, seed=1).finish()
    assert answer(decoders, model, [0], temperature=1.0, seed=2).finish().accepted >= 60


def test_a_rejected_row_is_learnt_too(tiny_model, source):
    tokenizer, model = tokenizer_of(tiny_model()), babbling(VOCAB, memory=1)
    decoders = Decoders(tokenizer, [ContextSource(tokenizer, copies=False), source])
    given = answer(decoders, model, [1], 3).finish().tokens
    assert 200 not in answer(decoders, model, [1], 3, prediction=[given[0], 200]).finish().tokens
    [entry, *_], _ = source.learner.table.neighbours(np.zeros(4, np.uint64), [0, 0, 0, 200])
    assert source.learner.table.tokens[entry].tolist() == np.argsort(-model([200]))[:8].tolist()


@pytest.fixture
def cheap_rows(decoders):
    decoders.costs.relative = lambda rows: 1 + 0.02 * (rows - 1)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3}])
@pytest.mark.usefixtures("cheap_rows")
def test_a_rejected_row_foresees_the_token_at_its_position(decoders, options):
    """The logits depend on the position alone. Sampled, they leave the choice to the noise, which does so too."""

    def model(context):
        return np.random.default_rng(len(context)).normal(0, 1, VOCAB).astype(np.float32)

    assert answer(decoders, model, [0], disk_cache=False, **options).finish().accepted >= 25


@pytest.mark.usefixtures("cheap_rows")
def test_a_runner_up_foresees_the_token_after_its_rows(decoders):
    """Each token is followed by the next id, with the one after that close behind. No token comes twice."""

    def model(context):
        logits = np.full(VOCAB, -20, np.float32)
        logits[context[-1] + 1 : context[-1] + 9] = -np.arange(8)
        return logits

    assert answer(decoders, model, [0]).finish().accepted >= 40


@pytest.mark.usefixtures("cheap_rows")
def test_each_rejected_row_guesses_for_its_own_position(tiny_model, decoders, source):
    tokenizer = tokenizer_of(tiny_model())
    decoders.sources = [ContextSource(tokenizer, copies=False), source]
    for rate in (rate for rates in source.rates[False] for rate in rates):
        rate.chance = 0.9
    run = answer(decoders, reciting(range(100, 200), VOCAB), [0], prediction=[101, 1, 2, 3, 4], disk_cache=False)
    for _ in range(2):
        run.tick()
    run.decoder.proposers = {source: run.decoder.proposers[source]}
    assert run.ticks[-1] == ([1, 2, 3, 4], [102]) and run.draft()[:4] == [103, 104, 105, 106]


@pytest.mark.usefixtures("cheap_rows")
def test_a_close_memory_is_not_outvoted_by_the_last_step(decoders):
    """Each row's close second is also ranked by the row before it, and never comes next."""

    def model(context):
        logits = np.random.default_rng(len(context)).normal(-20, 1, VOCAB).astype(np.float32)
        logits[[len(context), 200]] = 0, -0.1
        return logits

    answer(decoders, model, [0]).finish()
    assert answer(decoders, model, [0]).finish().accepted >= 85


@pytest.mark.usefixtures("cheap_rows")
def test_a_rejected_row_that_is_not_finite_has_no_vote(decoders):
    def model(context):
        """Only the right text has finite logits, and there every runner-up is wrong."""
        logits = reciting(range(100, 200), VOCAB)(context)
        return logits if context[-1] == 99 + len(context) else logits * np.nan

    done = answer(decoders, model, [100], 50).finish()
    assert done.tokens == list(range(101, 151)) and done.drafted


def test_the_hidden_row_tells_apart_two_uses_of_an_n_gram(decoders):
    def model_of(topic):
        """Both topics' texts have 1, 2, 3, 4 and then differ. The rest of a row of logits shows the topic."""
        text, flavour = [1, 2, 3, 4, 10 + topic, 20 + topic], np.random.default_rng(topic).normal(0, 1, VOCAB)
        return lambda context: (reciting(text, VOCAB)(context) + flavour).astype(np.float32)

    for topic in 0, 1, 0, 1:
        answer(decoders, model_of(topic), [1], 12).finish()
    for topic in 0, 1:
        run = answer(decoders, model_of(topic), [1, 2, 3], 6)
        run.tick()
        assert run.draft()[0] == 10 + topic


def test_a_crowded_batch_is_not_asked_and_still_teaches(decoders, source, monkeypatch):
    monkeypatch.setattr(Recall, "guess", lambda *_: pytest.fail("a guess was paid for"))
    assert answer(decoders, babbling(VOCAB), noise(9)).finish(beside=31).drafted == 0
    assert source.learner.table.num_added == 99


def test_guesses_that_keep_failing_are_seldom_run(decoders):
    drafted = [
        answer(decoders, reciting(random.Random(seed).choices(range(40), k=200), VOCAB), [0], 200).finish().drafted
        for seed in range(4)
    ]
    assert drafted[-1] <= 20


def test_a_decode_that_does_not_speculate_is_not_remembered(decoders, source):
    answer(decoders, babbling(VOCAB), noise(9), speculate=False).finish()
    assert source.learner.table.num_added == 0


@pytest.mark.parametrize("row", [-7, -1])
def test_an_images_rows_are_never_guessed(decoders, row):
    runs = [answer(decoders, babbling(VOCAB), [row, 65, 66], 30) for _ in range(2)]
    assert [run.finish() for run in runs][1].accepted > 15
    assert all(0 <= token < VOCAB for run in runs for draft, _ in run.ticks for token in draft)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_the_engine_drafts_from_another_sessions_reply_and_leaves_no_trace(tiny_model, family):
    rig, command = Rig(tiny_model(family), drafts=["memory"]), generate(noise(20), 60)
    rig.service._runtime.decoders.costs.observe = lambda *_: None
    first, second = rig.call(command, "one"), rig.call(command, "other")
    assert second.tokens == first.tokens == rig.call(replace(command, speculate=False), "plain").tokens
    assert second.accepted >= 35 > first.accepted
    rig.assert_exact("other", command.tokens + second.tokens)


@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_the_table_lists_an_n_grams_latest_entries_and_is_bounded(monkeypatch, batch):
    monkeypatch.setattr(reply_table, "CAPACITY", 500)
    table, entries, rng = ReplyTable(), np.zeros(700, ENTRY), np.random.default_rng(0)
    entries["tail"], entries["tokens"][:, 0] = rng.integers(2, size=(700, 4)), range(700)
    entries["before"] = rng.integers(2**63, size=(700, 4))
    for start in range(0, 700, batch):
        table.extend(entries[start : start + batch])
    tail = [1, 0, 1, 1]
    indexes, distances = table.neighbours(np.zeros(4, np.uint64), tail)
    numbers = table.tokens[indexes, 0]
    for found, length, ways in zip(np.split(numbers, np.cumsum(WAYS)[:-1]), (1, 2, 4), WAYS, strict=True):
        matches = [number for number in range(700) if entries["tail"][number, -length:].tolist() == tail[-length:]]
        assert sorted(found) == matches[-ways:]
    assert distances.tolist() == [sum(int(word).bit_count() for word in entries["before"][n]) for n in numbers]
    assert len(table.tokens) == 501 and table.neighbours(np.zeros(4, np.uint64), [0, 0, 0, 9]) is None


@pytest.mark.parametrize("seed, position", [(0, 0), (7, 123), (2**64 - 1, 2**24)])
def test_a_guess_has_the_noise_of_the_draw(seed, position):
    tokens = np.array([[0, 5], [999, 31]], np.int32)
    assert gumbel_noise(seed, position, tokens) == pytest.approx(sampling_oracle.noise(seed, position, 1000)[tokens])
