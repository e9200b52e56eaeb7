"""The reference backend as a shard. Its maths is held to transformers in tests/models."""

import numpy as np
import pytest
import torch
from forward import forward

from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.reference.backend import ReferenceShard
from tokend.kernels.state import PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

TOKENS = np.random.RandomState(0).randint(256, size=70).tolist()
PAGES, OTHER_PAGES = PageTables([5, 1, 3], [2, 0, 4]), PageTables([0, 2, 4], [1, 3, 5])
each_kind_of_state = pytest.mark.parametrize("variant", ["gemma4", "qwen35"])


def shard(path, layers=None):
    graph = load_model(open_gguf(path)).graph
    made = ReferenceShard(graph, layers or range(len(graph.layers)))
    made.state.reserve(1 << 20)
    return made


def whole_lane():
    return Lane(TOKENS, 0, PAGES, [69], 1)


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=0.03)


@each_kind_of_state
def test_lanes_share_a_batch_and_go_on_from_saved_state(tiny_model, variant):
    expected, backend = forward(tiny_model(variant), TOKENS), shard(tiny_model(variant))
    silent = Lane(TOKENS[:40], 0, PAGES, saves=[(1, 6), (32, 7)])
    result = backend.start([silent, Lane(TOKENS[:9], 0, OTHER_PAGES, outputs=[2, 5, 8], logits=2)]).run()
    assert result.hidden.shape == (3, 64)
    assert_close([result.logits.read(0), result.logits.read(1)], expected[[5, 8]])
    assert_close(backend.head(result.hidden).read(0), expected[2])
    for start, slot in [(33, 7), (2, 6)]:
        result = backend.start([Lane(TOKENS[start:], start, PAGES, [69 - start], 1, resume=slot)]).run()
        assert_close(result.logits.read(0), expected[69])


@each_kind_of_state
def test_state_can_be_copied_and_discarded(tiny_model, variant):
    backend = shard(tiny_model(variant))
    assert backend.start([Lane(TOKENS[:69], 0, PAGES, saves=[(68, 0)])]).run().hidden.shape == (0, 64)
    moves = {Pool.FULL: (PAGES.full, OTHER_PAGES.full), Pool.WINDOW: (PAGES.window, OTHER_PAGES.window)}
    for pool, (sources, targets) in (moves | {Pool.RECURRENT: ([0], [1])}).items():
        for source, target in zip(sources, targets, strict=True):
            backend.state.copy(pool, source, target)
        backend.state.discard(pool, sources)
    logits = backend.start([Lane(TOKENS[69:], 69, OTHER_PAGES, [0], 1, resume=1)]).run().logits
    assert_close(logits.read(0), forward(tiny_model(variant), TOKENS)[69])
    assert np.isnan(backend.state.read_kv(backend.state.layout.caches[0], PAGES, 0, 69)).all()


@pytest.mark.parametrize(("variant", "carry"), [("gemma3", np.asarray), ("qwen35", torch.tensor)])
def test_stages_add_up_to_the_model(tiny_model, variant, carry):
    path = tiny_model(variant, layers=4)
    given = shard(path, range(2)).start([whole_lane()]).run()
    split = shard(path, range(2, 4)).start([whole_lane()], [carry(value) for value in given]).run()
    assert np.array_equal(split.logits.read(0), shard(path).start([whole_lane()]).run().logits.read(0))


def test_an_interrupted_step_makes_progress_and_resumes(tiny_model):
    backend, interrupt = shard(tiny_model()), Interrupt()
    interrupt.set()
    step, pauses = backend.start([whole_lane()]), 0
    while (result := step.run(interrupt)) is None:
        backend.start([Lane(TOKENS[3:9], 0, OTHER_PAGES)]).run()
        pauses += 1
    assert pauses > 0
    assert np.array_equal(result.hidden, backend.start([whole_lane()]).run().hidden)


def test_a_lane_outside_the_pool_is_refused(tiny_model):
    with pytest.raises(ValueError, match="outside the pool"):
        shard(tiny_model()).start([Lane([1], 0, PageTables([10**6]))])
