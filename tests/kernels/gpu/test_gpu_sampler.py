import math

import numpy as np
import pytest
import sampling_oracle as oracle
import torch

from tokend.kernels.gpu.device import Device
from tokend.kernels.gpu.sampler import DeviceLogits, Sampler
from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Sampling


def on_device(rows):
    device = Device(0)
    return DeviceLogits(torch.tensor(np.array(rows, np.float32), device=device.place), Sampler(len(rows[0]), device))


def assert_as_defined(rows, draws):
    rows = np.array(rows, np.float32)
    for draw, pick in zip(draws, on_device(rows).sample(draws), strict=True):
        oracle.assert_same_pick(pick, oracle.sample(rows[draw.row], draw))


@pytest.mark.parametrize("vocab, cases", [(1, 1), (31, 7), (1000, 7), (9001, 1)])
def test_draws_match_the_definition(vocab, cases):
    rng = np.random.default_rng(vocab)
    rows = oracle.random_rows(rng, vocab)
    assert_as_defined(rows, [oracle.random_draw(rng, row, vocab) for row in range(len(rows)) for _ in range(cases)])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0, "top_k": 2},
        {"temperature": 1.0, "top_k": 4, "top_p": 0.5},
        {"temperature": 5e-324, "top_p": 0.9},
        {"temperature": 1e308, "top_p": 0.45},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 1.0, "top_k": 2**70},
        {"temperature": 1.0, "top_p": 0.9, "bias": {0: 1e308, 1: -math.inf}},
        {"temperature": 1.0, "repeat_penalty": 5e-324, "presence_penalty": 1e308, "frequency_penalty": 1e308},
        {"bias": dict.fromkeys(range(5), -1e308)},
    ],
    ids=str,
)
def test_ties_and_extreme_options(options):
    draws = [Draw(0, position, Sampling(**options), [0, 0, 1], alternatives=9) for position in range(3)]
    assert_as_defined([[-1.0, -0.0, 0.0, 0.0, 0.0]], draws)


@pytest.mark.parametrize("top_k", [3, 4500])
def test_top_k_finds_the_best_tokens_wherever_they_lie(top_k):
    """A program reads 4,096 tokens at a time, so the same thread meets all of the best four."""
    row = np.random.default_rng(0).integers(3, size=13_000).astype(np.float32)
    row[5::4096] = 7, 9, 7, 7
    assert_as_defined([row], [Draw(0, position, Sampling(1e3, top_k=top_k)) for position in range(3)])


@pytest.mark.parametrize("vocab", [3, 2500])
def test_short_rankings_are_of_the_raw_logits(vocab):
    rows = np.random.default_rng(0).integers(-40, 3, size=(2, vocab)) / 4
    rows[1] -= 5
    sampling, mask = Sampling(bias={1: 99.0}), oracle.pack_mask(np.arange(vocab) < 2)
    assert_as_defined(rows, [Draw(row, 0, sampling, mask=mask, ranked=n) for row, n in [(0, 8), (1, 0), (1, 2)]])


def test_draws_with_more_edits_than_there_is_room_for_take_turns():
    rows = np.random.default_rng(0).standard_normal((1, 6000))
    biases = [dict.fromkeys(range(6000), -9.0) | {token: 9.0} for token in (5999, 0, 4100)]
    assert [pick.token for pick in on_device(rows).sample([Draw(0, 0, Sampling(bias=b)) for b in biases])] == [
        5999,
        0,
        4100,
    ]


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_gives_no_token(fault):
    rows = np.zeros((2, 300))
    rows[0, 130] = fault
    elsewhere = oracle.pack_mask(np.arange(300) == 7)
    sampling = [Sampling(), Sampling(1.0, top_k=3, bias={130: 1.0})]
    logits = on_device(rows)
    picks = logits.sample([Draw(row, 0, each, mask=elsewhere, alternatives=1) for row in (0, 1) for each in sampling])
    assert [pick.token for pick in picks] == [None, None, 7, 7]
    bad, good = logits.score([0, 1], [7, 7])
    assert math.isnan(bad) and good == pytest.approx(-math.log(300))


def test_a_mask_that_allows_nothing_gives_no_token():
    only_padding = np.array([0xFFFFFFF8], np.uint32)
    draws = [Draw(0, 0, Sampling(heat, top_k=2, bias={1: 5.0}), mask=only_padding) for heat in (0.0, 1.0)]
    assert [pick.token for pick in on_device([[1, 2, 3]]).sample(draws)] == [None, None]


def test_scores_have_the_bits_of_streamed_logprobs():
    rows = oracle.random_rows(np.random.default_rng(2), 500)
    rows[0, 0] = -1e6
    logits = on_device(rows)
    picks = logits.sample([Draw(row, 3, Sampling(1.3), alternatives=0) for row in range(len(rows))])
    assert logits.score(range(len(rows)), [pick.token for pick in picks]) == [pick.logprob for pick in picks]
    assert logits.score([0], [0]) == [LOGPROB_FLOOR]
    assert np.array_equal(logits.read(2), rows[2])


@pytest.mark.parametrize(
    "draw",
    [
        Draw(1, 0, Sampling()),
        Draw(0, 0, Sampling(bias={40: 1.0})),
        Draw(0, 0, Sampling(repeat_penalty=2.0), [-1]),
        Draw(0, 0, Sampling(), mask=np.ones(1, np.uint32)),
    ],
)
def test_indexes_are_checked_before_a_kernel_sees_them(draw):
    with pytest.raises((IndexError, ValueError)):
        on_device([range(40)]).sample([draw])
