import math

import numpy as np
import pytest
import sampling_oracle as oracle

from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Sampling

FLOAT_MAX = float(np.finfo(np.float32).max)


def logits_of(*row):
    return HostLogits(np.array([row], np.float32))


def drawn_tokens(logits, count=300, **sampling):
    return {pick.token for pick in logits.sample([Draw(0, at, Sampling(**sampling)) for at in range(count)])}


@pytest.mark.parametrize("vocab, cases", [(1, 10), (31, 80), (128, 80), (129, 80), (1000, 120), (128_256, 3)])
def test_draws_match_the_definition(vocab, cases):
    rng = np.random.default_rng(vocab)
    rows = oracle.random_rows(rng, vocab)
    untouched = rows.copy()
    draws = [oracle.random_draw(rng, row, vocab) for row in range(len(rows)) for _ in range(cases)]
    for draw, pick in zip(draws, HostLogits(rows).sample(draws), strict=True):
        oracle.assert_same_pick(pick, oracle.sample(rows[draw.row], draw))
    assert np.array_equal(rows, untouched)


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.9, "min_p": 0.3, "bias": {7: 3.0}, "repeat_penalty": 1.5},
    ],
)
def test_draws_follow_the_distribution(options, varying):
    rows, count = np.random.default_rng(1).normal(0, 1.5, (1, 200)).astype(np.float32), 10_000
    recent = oracle.best_first(rows[0])[:2].tolist()
    keys = [(step, 5) if varying == "seed" else (5, step) for step in range(count)]
    draws = [Draw(0, position, Sampling(seed=seed, **options), recent) for seed, position in keys]
    seen = np.bincount([pick.token for pick in HostLogits(rows).sample(draws)], minlength=200)
    expected = oracle.probabilities(rows[0], draws[0]) * count
    assert not seen[expected == 0].any()
    common = expected >= 5
    chi_squared, freedom = ((seen - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert freedom >= 5 and chi_squared < freedom + 4 * math.sqrt(2 * freedom)


def test_ties_go_to_the_lowest_id():
    logits = logits_of(-1.0, -0.0, 0.0, 0.0, 0.0)
    assert drawn_tokens(logits) == {1}
    assert drawn_tokens(logits, temperature=1.0, top_k=2) == {1, 2}
    assert drawn_tokens(logits_of(3, 3, 3, 3), temperature=1.0, top_p=0.5) == {0, 1}
    [pick] = logits.sample([Draw(0, 0, Sampling(), alternatives=9)])
    assert [token for token, _ in pick.top] == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    "sampling, tokens",
    [
        ({"temperature": 5e-324, "top_p": 0.9}, {2}),
        ({"temperature": 1e308, "top_p": 0.99}, {0, 1, 2, 3}),
        ({"temperature": 1e308, "top_p": 0.4}, {1, 2}),
        ({"temperature": 1.0, "top_p": 0.0}, {2}),
        ({"temperature": 1.0, "min_p": 1.0}, {2}),
        ({"temperature": 1.0, "top_k": 2**70}, {0, 1, 2, 3}),
        ({"temperature": 1.0, "top_p": 0.9, "bias": {0: 1e308, 1: -1e308}}, {0}),
        ({"temperature": 1.0, "bias": {2: -math.inf}}, {0, 1, 3}),
        ({"bias": dict.fromkeys(range(4), -1e308)}, {0}),
    ],
)
def test_extreme_options_are_safe(sampling, tokens):
    assert drawn_tokens(logits_of(0.0, 0.5, 1.0, -0.5), **sampling) == tokens


def test_extreme_penalties_and_logits_are_safe():
    sampling = Sampling(1.0, top_p=0.9, repeat_penalty=5e-324, presence_penalty=1e308, frequency_penalty=1e308)
    [pick] = logits_of(FLOAT_MAX, -FLOAT_MAX, 0.0).sample([Draw(0, 0, sampling, [0, 0, 1], alternatives=3)])
    assert (pick.token, pick.logprob) == (2, LOGPROB_FLOOR)
    assert pick.top == [(0, 0.0), (2, LOGPROB_FLOOR), (1, LOGPROB_FLOOR)]


@pytest.mark.parametrize("fault", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [0, 130, 299])
def test_a_row_that_is_not_finite_gives_no_token(fault, where):
    rows = np.zeros((2, 300), np.float32)
    rows[0, where] = fault
    elsewhere = oracle.pack_mask(np.arange(300) == 7)
    logits = HostLogits(rows)
    picks = logits.sample([Draw(row, 0, Sampling(heat), mask=elsewhere) for row in (0, 1) for heat in (0.0, 1.0)])
    assert [pick.token for pick in picks] == [None, None, 7, 7]
    bad, good = logits.score([0, 1], [7, 7])
    assert math.isnan(bad) and good == pytest.approx(-math.log(300))


def test_a_mask_that_allows_nothing_gives_no_token():
    only_padding = np.array([0xFFFFFFF8], np.uint32)
    picks = logits_of(1, 2, 3).sample([Draw(0, 0, Sampling(heat, top_k=2), mask=only_padding) for heat in (0.0, 1.0)])
    assert [pick.token for pick in picks] == [None, None]


def test_scores_have_the_bits_of_streamed_logprobs():
    rows = oracle.random_rows(np.random.default_rng(2), 5000)
    logits = HostLogits(rows)
    picks = logits.sample([Draw(row, 3, Sampling(1.3, bias={4: 2.0}), alternatives=2) for row in range(len(rows))])
    assert logits.score(range(len(rows)), [pick.token for pick in picks]) == [pick.logprob for pick in picks]


@pytest.mark.parametrize("view", [np.s_[:, :77], np.s_[::-1, ::2]])
def test_rows_may_be_a_view_of_a_wider_array(view):
    rows = oracle.random_rows(np.random.default_rng(3), 100)[view]
    logits = HostLogits(rows)
    picks = logits.sample([Draw(row, 0, Sampling()) for row in range(len(rows))])
    assert [pick.token for pick in picks] == rows.argmax(axis=1).tolist()
    assert np.array_equal(logits.read(2), rows[2]) and not np.shares_memory(logits.read(2), rows)


@pytest.mark.parametrize(
    "draw",
    [
        Draw(1, 0, Sampling()),
        Draw(-1, 0, Sampling()),
        Draw(0, 0, Sampling(bias={40: 1.0})),
        Draw(0, 0, Sampling(repeat_penalty=2.0), [-1]),
        Draw(0, 0, Sampling(), mask=np.ones(1, np.uint32)),
    ],
)
def test_indexes_are_checked_before_native_code_sees_them(draw):
    with pytest.raises((IndexError, ValueError)):
        logits_of(*range(40)).sample([draw])
