"""Which heads get a screen, when, and which draws go through it."""

import numpy as np
import pytest
from screened_heads import (
    VOCAB,
    WIDTH,
    greedy,
    head_graph,
    likely_inputs,
    new_shard,
    random_head,
    screened_shard,
    steps_until_ready,
)

from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.cpu import screen, screening
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.screening import FIRST_WAIT, MAX_ROWS, WAIT_GROWTH, screenable_head
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.graph import Activation
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PageTables
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer

HEAD = random_head("Q8_0")
INPUTS = likely_inputs(HEAD, 2)
HOPELESS = np.zeros((1, WIDTH), np.float32)  # every logit ties
BUILDING_STEPS = 26


def test_only_a_plain_product_with_bytes_to_save_is_screened(monkeypatch):
    assert screenable_head(head_graph(HEAD)) is None
    monkeypatch.setattr(screening, "MIN_SAVED_BYTES", 0)
    assert screenable_head(head_graph(HEAD)) is HEAD
    others = [head_graph(random_head(kind)) for kind in ("F16", "Q4_0", "Q4_K")]
    others += [head_graph(HEAD, bias=np.ones(VOCAB, np.float32))]
    others += [head_graph(HEAD, lambda ops, logits: ops.activate(logits, Activation.TANH))]
    assert not any(map(screenable_head, others))
    monkeypatch.setattr(screening, "MIN_SAVED_SHARE", 0.5)
    assert screenable_head(head_graph(HEAD)) is None


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": Sampling(temperature=5.0)},
        {"sampling": Sampling(bias={VOCAB - 1: -100.0})},
        {"sampling": Sampling(presence_penalty=100.0), "recent": [VOCAB - 1]},
        {"sampling": Sampling(), "mask": np.full(-(-VOCAB // 32), 1, np.uint32)},
        {"sampling": Sampling(), "alternatives": 0},
    ],
)
def test_any_other_draw_in_a_batch_gets_the_true_logits_for_all(options, monkeypatch):
    draws = [Draw(0, 0, ranked=VOCAB, **options), Draw(1, 0, Sampling(), ranked=VOCAB)]
    wanted = CpuShard(head_graph(HEAD), range(1), 1).head(INPUTS).sample(draws)
    assert screened_shard(HEAD, monkeypatch).head(INPUTS).sample(draws) == wanted


def test_scores_and_reads_are_true_after_a_screened_draw(monkeypatch):
    plain, shard = CpuShard(head_graph(HEAD), range(1), 1).head(INPUTS), screened_shard(HEAD, monkeypatch)
    for ask in (lambda logits: logits.read(1).tobytes()), (lambda logits: logits.score([0, 1], [5, 500])):
        logits = shard.head(INPUTS)
        logits.sample([Draw(0, 0, Sampling())])
        assert ask(logits) == ask(plain)


@pytest.mark.parametrize(("had_screen", "pauses"), [(False, 1), (False, 4), (True, 3)])  # the fifth op is the product
def test_a_screen_may_come_or_go_while_a_step_is_set_aside(had_screen, pauses, monkeypatch):
    shard, interrupt = new_shard(HEAD, monkeypatch), Interrupt()
    shard.state.reserve(1 << 20)
    lane = Lane([VOCAB - 1], 0, PageTables(), [0], 1)
    wanted = shard.start([lane]).run().logits.read(0)
    if had_screen:
        steps_until_ready(shard, INPUTS)
    step = shard.start([lane])
    interrupt.set()
    assert all(step.run(interrupt) is None for _ in range(pauses))
    while shard.screening.is_ready == had_screen:
        greedy(shard, HOPELESS)
    logits = step.run().logits
    assert logits.sample([Draw(0, 0, Sampling())])[0].token == wanted.argmax()
    assert logits.read(0).tobytes() == wanted.tobytes()


def test_only_steps_that_it_could_serve_lead_to_one(monkeypatch):
    shard = new_shard(HEAD, monkeypatch)
    for _ in range(FIRST_WAIT):
        greedy(shard, INPUTS, alternatives=1)
        greedy(shard, likely_inputs(HEAD, MAX_ROWS + 1))
        scored = shard.head(INPUTS)
        scored.score([0], [0])
        scored.sample([Draw(0, 0, Sampling())])
    assert steps_until_ready(shard, INPUTS) == FIRST_WAIT + BUILDING_STEPS


def drop(shard):
    """One row is enough to make a step dearer, however well the others do."""
    for _ in range(20):
        greedy(shard, np.concatenate([likely_inputs(HEAD, MAX_ROWS - 1), HOPELESS]))
        if shard.screening.screen is None:
            return
    pytest.fail("the screen is kept")


def test_one_that_does_not_pay_is_dropped_and_tried_again_ever_later(monkeypatch):
    shard = new_shard(HEAD, monkeypatch)
    for wait in FIRST_WAIT, FIRST_WAIT * WAIT_GROWTH:
        assert steps_until_ready(shard, INPUTS) == wait + BUILDING_STEPS
        drop(shard)
    assert steps_until_ready(shard, INPUTS) is None


def test_one_that_has_paid_outlasts_a_few_bad_steps_and_forgets_earlier_failures(monkeypatch):
    shard = new_shard(HEAD, monkeypatch)
    for _ in range(3):
        assert steps_until_ready(shard, INPUTS)
        for inputs in [INPUTS] * 200 + [HOPELESS] * 10:
            greedy(shard, inputs)
        assert shard.screening.is_ready
        drop(shard)


def test_a_part_whose_building_fails_is_built_again(monkeypatch):
    shard = new_shard(HEAD, monkeypatch)
    for _ in range(FIRST_WAIT):
        greedy(shard, INPUTS)
    logits = shard.head(INPUTS)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(shard, "run_plan", refuse)
        logits.sample([Draw(0, 0, Sampling())])
    assert steps_until_ready(shard, INPUTS) == BUILDING_STEPS


def refuse(*_):
    raise OutOfMemory("the system refuses")


@pytest.mark.parametrize("scarcity", [(screening, "available_memory", lambda: 1 << 20), (screen, "Region", refuse)])
def test_without_the_memory_for_one_draws_go_on(scarcity, monkeypatch):
    shard = new_shard(HEAD, monkeypatch)
    wanted = greedy(shard, INPUTS)
    monkeypatch.setattr(*scarcity)
    assert steps_until_ready(shard, INPUTS) is None and greedy(shard, INPUTS) == wanted


def test_a_trained_model_keeps_its_screen_and_its_tokens(smol):
    model = load_model(open_gguf(smol))
    shard, pages = CpuShard(model.graph, range(len(model.graph.layers))), PageTables(range(40))
    shard.state.reserve(1 << 26)
    tokens = Tokenizer(model.file).encode(screening.__doc__ + screen.__doc__ + (__doc__ + Lane.__doc__) * 2)
    hidden = shard.start([Lane(tokens, 0, pages, range(len(tokens)))]).run().hidden
    truth = shard.head(hidden)
    wanted = [int(truth.read(row).argmax()) for row in range(len(tokens))]
    for _ in range(2):
        assert [greedy(shard, row[None])[0].token for row in hidden] == wanted
    assert shard.screening.is_ready
