"""Drafts from the context and from predictions. Costs are given, not timed."""

import random
from array import array

import pytest
from decoding_driver import Run, babbling, noise, reciting, tokenizer_of
from tiny_models import VOCAB

from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.decoding.speculation.estimates import StepCosts
from tokend.daemon.decoding.speculation.substitutions import MAX_TOKENS
from tokend.daemon.decoding.speculation.suffix_index import SuffixIndex

COSTS = {
    "cpu": lambda rows: max(13.5 + 0.5 * rows, 3.5 + 3 * rows),
    "gpu": lambda rows: 10 + 0.05 * rows,
    "compute-bound": lambda rows: 6 + 4 * rows,
}


@pytest.fixture
def decoders(tiny_model):
    return Decoders(tokenizer_of(tiny_model()))


def recite(decoders, context, answer, **options):
    return Run(decoders, reciting([*context, *answer], VOCAB), context, max_tokens=len(answer), **options)


def speed_up(decoders, run, cost):
    """Over plain decoding, while the decoders learn these costs."""
    run.tick()
    spent = 0
    while run.decoder.finish is None:
        run.tick()
        rows = len(run.ticks[-1][0]) + 1
        decoders.costs.observe(rows, cost(rows))
        spent += cost(rows)
    return (len(run.finish().tokens) - 1) * cost(1) / spent


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5, "top_p": 0.9, "seed": 3},
        {"temperature": 0.3, "seed": 4, "repeat_penalty": 1.1, "frequency_penalty": 0.2, "penalty_window": 5},
        {"presence_penalty": 2.0, "penalty_window": 1000, "logprobs": 2},
        {"repeat_penalty": 9.0, "penalty_window": 0, "limit": 150},
    ],
)
def test_drafts_change_nothing_that_is_emitted(decoders, options):
    options = {"max_tokens": 200, "ignore_eos": True, **options}
    plain = Run(decoders, babbling(VOCAB, memory=1), noise(30), speculate=False, **options)
    tokens = plain.finish().tokens
    assert not any(draft for draft, _ in plain.ticks)
    flawed = [token ^ (index % 13 == 12) for index, token in enumerate(tokens)]
    for prediction, keep in [((), None), (flawed, None), (flawed, 1), (tokens[::-1], None)]:
        run = Run(decoders, babbling(VOCAB, memory=1), noise(30), prediction=prediction, **options)
        assert run.finish(keep=keep).accepted > 0 or prediction != flawed
        assert run.emitted == plain.emitted


def test_penalties_count_the_last_tokens_of_the_context_and_the_draft(decoders):
    run = recite(decoders, [1, 2, 3], [4, 5, 6, 7], repeat_penalty=1.1, penalty_window=3)
    run.tick()
    draws = run.decoder.draws(10, [5, 6])
    assert [(draw.row, draw.position, draw.recent) for draw in draws] == [
        (10, 4, [2, 3, 4]),
        (11, 5, [3, 4, 5]),
        (12, 6, [4, 5, 6]),
    ]


def test_a_stop_inside_an_accepted_draft_ends_the_decode_there(decoders):
    answer = list(b"one, two; three")
    decoded = recite(decoders, [62], answer, prediction=answer, stop=["e,"]).finish()
    assert (decoded.text, decoded.tokens) == ("on", answer[:4]) and decoded.drafted > decoded.accepted


def test_a_long_copy_is_found_far_back_and_drafted_in_long_runs(decoders):
    context = noise(100_000)
    run = recite(decoders, context, context[500:700])
    assert run.finish().accepted >= 180 and len(run.ticks) <= 18


def test_a_repeating_pattern_is_drafted_beyond_one_period(decoders):
    run = recite(decoders, [1, 2], [3, 4] * 50)
    assert run.finish().accepted >= 85 and max(len(draft) for draft, _ in run.ticks) > 10


@pytest.mark.parametrize("removed, added", [(1, 1), (0, 1), (1, 0), (5, 9), (0, 80), (80, 0), (12, 2)])
@pytest.mark.parametrize("source", ["prediction", "context"])
def test_a_copy_finds_its_place_again_after_a_difference(decoders, removed, added, source):
    original = noise(250)
    answer = original[:60] + noise(added, seed=1) + original[60 + removed :]
    context, prediction = ([62], original) if source == "prediction" else ([*original, 62], ())
    run = recite(decoders, context, answer, prediction=prediction)
    run.finish()
    assert len(run.ticks) <= added + 26


@pytest.mark.parametrize("removed, added", [(1, 1), (1, 3), (3, 1), (0, 2), (2, 0), (MAX_TOKENS, MAX_TOKENS)])
@pytest.mark.parametrize("source", ["prediction", "context"])
def test_a_change_that_comes_again_is_drafted(decoders, removed, added, source):
    old, new = range(1, 1 + removed), range(10, 10 + added)
    original, answer = (
        [token for start in range(30, 246, 12) for token in (*change, 20, *range(start, start + 12))][len(change) :]
        for change in (old, new)
    )
    context, prediction = ([25], original) if source == "prediction" else ([*original, 25], ())
    run = recite(decoders, context, answer, prediction=prediction)
    assert run.finish().tokens == answer
    assert sum(tokens[:-1] != list(draft) for draft, tokens in run.ticks) <= 6 and len(run.ticks) <= 2 * added + 24


def test_what_the_entries_of_a_list_share_is_drafted_after_each_new_token(decoders):
    answer = [token for name in range(100, 140) for token in (name, 5, 6)]
    run = recite(decoders, [62], answer)
    assert run.finish().tokens == answer and len(run.ticks) <= 50


def test_a_prediction_is_tried_even_if_it_starts_wrong_and_rows_are_dear(decoders):
    run = recite(decoders, [62], noise(60), prediction=noise(60, seed=1))
    decoded = run.finish(beside=60)
    assert 4 <= decoded.drafted <= 8 and run.ticks[1][0]


def test_drafts_fit_the_room_the_token_count_and_the_context(decoders):
    answer = noise(100)
    for options, tick in [({"limit": 50}, {}), ({}, {}), ({}, {"room": 3}), ({}, {"room": 0})]:
        run = recite(decoders, [62], answer, prediction=answer + answer, **options)
        decoded = run.finish(**tick)
        assert decoded.drafted == decoded.accepted and len(decoded.tokens) == options.get("limit", 101) - 1
        assert all(len(draft) <= tick.get("room", 48) and len(tokens) > len(draft) for draft, tokens in run.ticks)


def test_a_dropped_step_changes_nothing(decoders):
    answer = noise(80)
    run = recite(decoders, [62], answer, prediction=answer)
    run.tick()
    while run.decoder.finish is None:
        run.decoder.draws(0, run.draft())
        run.tick()
    assert run.finish().tokens == answer


@pytest.mark.parametrize("machine", COSTS)
def test_text_without_repeats_loses_little(decoders, machine):
    assert speed_up(decoders, recite(decoders, noise(2000), noise(300, seed=1)), COSTS[machine]) >= 0.97


@pytest.mark.parametrize("machine, least", [("cpu", 3.8), ("gpu", 15), ("compute-bound", 2.0)])
def test_a_copy_comes_near_the_machines_limit(decoders, machine, least):
    context = noise(400)
    assert speed_up(decoders, recite(decoders, context, context[:300]), COSTS[machine]) >= least


def test_a_full_batch_drafts_less_than_a_lone_decode(decoders):
    original = noise(200)
    answer = [token ^ (index % 6 == 5) for index, token in enumerate(original)]
    alone, crowded = (recite(decoders, original, answer).finish(beside=beside).drafted for beside in (0, 16))
    assert crowded < alone / 4


@pytest.mark.parametrize("machine", COSTS)
def test_costs_are_learnt_through_noise_and_drift(machine):
    costs, cost, rng = StepCosts(), COSTS[machine], random.Random(0)
    for tick in range(1500):
        rows = rng.choice([1, 1, 2, 3, 4, 8, 16, 32])
        costs.observe(rows, cost(rows) * (1 + tick / 500) * rng.choice([1, 1.02, 1.05, 1.05, 1.1, 1, 1, 1, 1, 4]))
    assert [costs.relative(rows) for rows in (2, 4, 16)] == pytest.approx(
        [cost(rows) / cost(1) for rows in (2, 4, 16)], rel=0.2
    )


def test_wild_timings_do_not_turn_drafts_off(decoders):
    for _ in range(200):
        for rows in (1, 2, 4, 8):
            decoders.costs.observe(rows, float(rows**3))
    answer = noise(60)
    assert recite(decoders, [62], answer, prediction=answer).finish().accepted >= 35


def test_the_index_offers_the_longest_match_of_up_to_four_tokens():
    rng = random.Random(0)
    tokens = array("i", rng.choices(range(9), k=300))
    index = SuffixIndex(tokens)

    def length(position):
        return max(
            n for n in range(min(position, 4) + 1) if tokens[position - n : position] == tokens[len(tokens) - n :]
        )

    for _ in range(200):
        assert max(map(length, index.candidates(near=rng.randrange(300)))) == max(map(length, range(len(tokens))))
        tokens.extend(rng.choices(range(9), k=rng.randint(1, 3)))
