"""A screen's estimates never change which logit is the greatest."""

import numpy as np
import pytest
from screened_heads import OUTLIERS, VOCAB, WIDTH, estimates, greedy, likely_inputs, random_head, screened_shard

from tokend.kernels.cpu.screening import MAX_ROWS
from tokend.kernels.weights import Weight, WeightType

pytestmark = pytest.mark.usefixtures("instruction_set")

KINDS = ["Q8_0", "Q6_K", "Q5_1"]


def true_logits(shard, inputs):
    logits = shard.head(inputs)
    return np.array([logits.read(row) for row in range(len(inputs))])


def tokens(shard, inputs):
    return [pick.token for pick in greedy(shard, inputs)]


def true_tokens(shard, inputs):
    return [int(row.argmax()) if np.isfinite(row).all() else None for row in true_logits(shard, inputs)]


def q8_0(codes, scales=2**-7):
    blocks = np.empty((len(codes), WIDTH // 32, 34), np.uint8)
    blocks[..., 2:] = codes.astype(np.int8).view(np.uint8).reshape(len(codes), -1, 32)
    blocks[..., :2] = np.broadcast_to(scales, (*blocks.shape[:2], 1)).astype("<f2").view(np.uint8)
    return Weight("head", WeightType.Q8_0, blocks.reshape(len(codes), -1))


@pytest.mark.parametrize("kind", KINDS)
def test_it_draws_the_true_token_and_only_estimates_most_others(kind, monkeypatch):
    head = random_head(kind)
    shard = screened_shard(head, monkeypatch)
    for count in range(1, MAX_ROWS + 1):
        inputs = likely_inputs(head, count, seed=count)
        for ranking, logits in zip(estimates(shard, inputs), true_logits(shard, inputs), strict=True):
            order, gaps = map(np.array, zip(*ranking, strict=True))
            errors = np.abs(gaps - (logits - logits.max())[order])
            assert order[0] == logits.argmax()
            assert (errors > 0).mean() > 0.5 and errors.max() < 0.5 * logits.std()


@pytest.mark.parametrize("kind", KINDS)
def test_its_estimates_depend_on_no_batch_thread_or_instruction_set(kind, monkeypatch):
    head = random_head(kind)
    inputs = likely_inputs(head, MAX_ROWS)
    together = estimates(screened_shard(head, monkeypatch), inputs)
    monkeypatch.setenv("TOKEND_ISA", "portable")
    shard = screened_shard(head, monkeypatch, threads=1)
    assert [estimates(shard, row[None])[0] for row in inputs] == together


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0, 1e-35, 1e-28, 1e-21, 1, 1e19, 3e37])
def test_close_races_are_settled_at_any_size_of_input(kind, size, monkeypatch):
    shard = screened_shard(random_head(kind), monkeypatch)
    for inputs in np.random.default_rng(1).standard_normal((8, MAX_ROWS, WIDTH), np.float32) * np.float32(size):
        assert tokens(shard, inputs) == true_tokens(shard, inputs)


def test_a_winner_is_found_though_all_its_errors_point_against_it(monkeypatch):
    """Its estimate is 0, and the bound has 6% to spare over its logit. The rival's estimate is right."""
    winner, rival, inputs = 1001, 11, np.ones((1, WIDTH), np.float32)
    inputs[:, OUTLIERS] = inputs[:, ::32] = 0
    codes = np.zeros((1024, WIDTH))  # the odd rows are not among those that give the centre
    codes[[winner, rival], ::32] = -128  # so that the copy's step is 16
    codes[winner] += 7 * inputs[0]
    codes[rival, np.flatnonzero(inputs)[: int(7 * inputs.sum() / 16)]] = 16
    shard = screened_shard(q8_0(codes), monkeypatch)
    logits = true_logits(shard, inputs)[0]
    assert 0.99 * logits[winner] < logits[rival] < logits[winner]
    assert tokens(shard, inputs) == [winner]


@pytest.mark.parametrize(("first_code", "first_scale", "first_input"), [(7, 1, 0), (0, 2**-7, 300)])
def test_a_winner_is_found_though_the_outliers_slice_rounds_it_away(first_code, first_scale, first_input, monkeypatch):
    """The first outlier has a large error, or a large input. That sets the slice's step, and the others are lost."""
    winner, rival, inputs = 1001, 11, np.zeros((1, WIDTH), np.float32)
    inputs[:, OUTLIERS] = np.arange(32) >= 4
    codes, scales = np.zeros((1024, WIDTH)), np.full((1024, WIDTH // 32, 1), 2**-7)
    codes[[winner, rival], ::32], codes[winner, OUTLIERS], codes[rival, 35] = -128, 7, 112
    codes[winner, OUTLIERS.start], scales[winner, 0], inputs[0, OUTLIERS.start] = first_code, first_scale, first_input
    shard = screened_shard(q8_0(codes, scales), monkeypatch)
    assert tokens(shard, inputs) == true_tokens(shard, inputs) == [winner]


def test_rounding_alone_may_part_rows_that_the_copy_holds_exactly(monkeypatch):
    """All logits tie. All rows are the centre, but for one whose error puts it in doubt. The lowest id must win."""
    rng = np.random.default_rng(2)
    codes = np.tile(rng.integers(-100, 100, WIDTH), (1024, 1))
    codes[501, :2] += 1, 27
    shard = screened_shard(q8_0(codes), monkeypatch)
    for inputs in rng.standard_normal((8, MAX_ROWS, WIDTH), np.float32):
        inputs[:, :2] = 0
        assert tokens(shard, inputs) == [0] * MAX_ROWS


@pytest.mark.parametrize("scale", [np.inf, np.nan, 65504, 6e-8])
@pytest.mark.parametrize("row", [0, 777, VOCAB - 1])
def test_an_extreme_scale_in_any_row_has_its_usual_effect(scale, row, monkeypatch):
    rng, scales = np.random.default_rng(3), np.full((VOCAB, WIDTH // 32, 1), 2**-10)
    codes = rng.integers(-128, 128, (VOCAB, WIDTH))
    inputs = likely_inputs(q8_0(codes, scales), MAX_ROWS)
    scales[row, 2] = scale
    shard = screened_shard(q8_0(codes, scales), monkeypatch)
    drawn = tokens(shard, inputs)
    assert drawn == true_tokens(shard, inputs) and (None in drawn) != np.isfinite(scale)
    monkeypatch.setenv("TOKEND_ISA", "portable")
    assert estimates(screened_shard(q8_0(codes, scales), monkeypatch), inputs) == estimates(shard, inputs)


@pytest.mark.parametrize("column", [0, OUTLIERS.start])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_input_that_is_not_finite_fails_its_own_row_alone(value, column, monkeypatch):
    head = random_head("Q8_0")
    shard, inputs = screened_shard(head, monkeypatch), likely_inputs(head, 3)
    first, _, last = true_tokens(shard, inputs)
    inputs[1, column] = value
    assert tokens(shard, inputs) == [first, None, last]
