import random

import pytest
from tiny_models import VARIANTS, write_tiny_model

from tokend.kernels.graph import Attention
from tokend.kernels.split.cuts import divide_layers, shares_by_memory
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model


def graph_of(path):
    return load_model(open_gguf(path)).graph


@pytest.mark.parametrize(
    ("shares", "counts"),
    [([3, 1], [6, 2]), ([1, 1, 2], [2, 2, 4]), ([1000, 1, 1], [6, 1, 1]), ([1e-9, 1e-9, 1], [1, 1, 6]), ([5], [8])],
)
def test_layers_follow_the_shares_and_every_device_gets_one(tiny_model, shares, counts):
    assert [len(layers) for layers in divide_layers(graph_of(tiny_model(layers=8)), shares)] == counts


def test_layers_that_share_a_cache_stay_together(tmp_path):
    per_layer = {"attention.sliding_window_pattern": [True, False] * 4, "feed_forward_length": [96] * 8}
    extra = VARIANTS["gemma4"].extra | per_layer  # the last two layers read the caches of the two before them
    graph = graph_of(write_tiny_model(tmp_path / "model.gguf", "gemma4", layers=8, extra=extra))
    rng = random.Random(0)
    for _ in range(100):
        ranges = divide_layers(graph, [rng.random() + 0.01 for _ in range(rng.randint(2, 7))])
        assert [layer for layers in ranges for layer in layers] == list(range(8))
        for stage in (graph.stage(layers) for layers in ranges if layers):
            assert {node.cache for node in stage.nodes if isinstance(node, Attention)} == set(stage.state.caches)
    assert divide_layers(graph, [7, 1]) == [range(4), range(4, 8)]


def test_devices_beyond_the_possible_cuts_are_idle_and_it_says_so(tiny_model, caplog):
    assert [len(layers) for layers in divide_layers(graph_of(tiny_model(layers=2)), [1, 1, 1])] == [1, 1, 0]
    assert "idle" in caplog.text


def test_devices_on_one_memory_divide_it():
    assert shares_by_memory([("gpu 0", 30), ("host", 41), ("host", 40)]) == [30, 20, 20]
