"""Graphs that are only an output head, small enough for a test, with the CPU's screen in front of them."""

import numpy as np
from random_weights import random_weight

from tokend.kernels.cpu import screening
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.graph import Linear
from tokend.kernels.ops import Ops
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.weights import WeightType

VOCAB, WIDTH = 75 * 16 + 5, 256  # the last panel is partial, and they are several tasks
OUTLIERS = slice(3, None, 8)


def random_head(kind):
    return random_weight(np.random.default_rng(0), WeightType[kind], VOCAB, WIDTH)


def likely_inputs(head, count, seed=0):
    """As in a trained model, each points to one token, and is large in a few columns."""
    rng = np.random.default_rng(seed)
    inputs = 16 * head.floats(rows=[head.rows - 1, head.rows - 100, *rng.integers(head.rows, size=count)][:count])
    inputs[:, OUTLIERS] += 4 * rng.standard_normal(inputs[:, OUTLIERS].shape, np.float32)
    return inputs


def head_graph(head, finish=lambda ops, logits: logits, bias=None):
    return Ops().record(
        lambda ops: ops.embed(head),
        lambda ops, x, _: ops.scale(x, 2.0),
        lambda ops, x: finish(ops, ops.linear(x, Linear(head, bias))[0]),
        1,
    )


def new_shard(head, monkeypatch, threads=3):
    monkeypatch.setattr(screening, "MIN_SAVED_BYTES", 0)
    return CpuShard(head_graph(head), range(1), threads)


def greedy(shard, inputs, **options):
    return shard.head(inputs).sample([Draw(row, 0, Sampling(), **options) for row in range(len(inputs))])


def steps_until_ready(shard, inputs):
    for steps in range(1000):
        if shard.screening.is_ready:
            return steps
        greedy(shard, inputs)
    return None


def screened_shard(head, monkeypatch, threads=3):
    """Its screen is built, and is kept even if it does not pay."""
    monkeypatch.setattr(screening, "FIRST_WAIT", 1)
    monkeypatch.setattr(screening, "_SETTLING_COST", 0)
    shard, inputs = new_shard(head, monkeypatch, threads), np.zeros((1, head.columns), np.float32)
    inputs[:, OUTLIERS] = 1
    assert steps_until_ready(shard, inputs)
    return shard


def estimates(shard, inputs):
    """For each row, every token with its logit less the greatest, as a greedy draw sees them."""
    return [pick.ranking for pick in greedy(shard, inputs, ranked=VOCAB)]
