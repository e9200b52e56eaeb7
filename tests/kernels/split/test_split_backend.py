import numpy as np
import pytest
from paged_runs import Runner, assert_like_one_device, noise
from tiny_models import FAMILIES

from tokend.daemon.storage.snapshots import Context, open_snapshot, write_snapshot


@pytest.mark.parametrize("variant", FAMILIES)
def test_like_devices_give_the_bits_of_no_split(tiny_model, variant):
    assert_like_one_device(Runner(tiny_model(variant), "cpu,cpu"), Runner(tiny_model(variant)))


@pytest.mark.parametrize("variant", ["gemma3", "qwen35", "deepseek2", "nemotron_h"])
def test_a_snapshot_restores_under_any_other_split(tiny_model, tmp_path, variant):
    splits = [("cpu,cpu", [3, 1]), ("cpu", None), ("cpu,cpu,cpu", [1, 2, 1])]
    runners = [Runner(tiny_model(variant), device, split=split, threads=2) for device, split in splits]
    tokens, path = noise(50), tmp_path / "a.snap"
    write_snapshot(runners[0].origin, path, Context(tokens), runners[0].run(tokens))
    for runner in [*runners[1:], runners[0]]:
        with open_snapshot(runner.origin, path) as snapshot:
            checkpoint = runner.run([7], runner.restore(snapshot))
        tokens = [*tokens, 7]
        write_snapshot(runner.origin, path, Context(tokens), checkpoint)
        assert runner.bits(checkpoint) == runners[1].bits(runners[1].run(tokens))


def test_a_shard_may_keep_only_recurrent_state_or_none(tiny_model):
    split, whole = (Runner(tiny_model("nemotron_h"), device) for device in ("cpu,cpu,cpu,cpu", "cpu"))
    layouts = [part.shard.state.layout for part in split.backend.parts]
    assert [(len(layout.caches), len(layout.blocks)) for layout in layouts] == [(0, 2), (0, 0), (1, 0), (0, 0)]
    assert split.backend.state.default_budget() > 0
    assert_like_one_device(split, whole)


def test_each_shard_owns_only_its_layers_state(tiny_model):
    parts = Runner(tiny_model(layers=4), "cpu,cpu", split=[3, 1]).backend.parts
    assert [[cache.index for cache in part.shard.state.layout.caches] for part in parts] == [[0, 1, 2], [3]]


def test_shards_on_one_memory_do_not_count_it_twice(tiny_model):
    whole, split = (Runner(tiny_model("gemma3"), device).backend.state for device in ("cpu", "cpu,cpu,cpu"))
    assert split.default_budget() == pytest.approx(whole.default_budget(), rel=0.3)


@pytest.mark.parametrize("device", ["cpu,reference", "reference,cpu"])
def test_unlike_devices_agree_closely_under_a_tag_that_names_the_cut(tiny_model, device):
    model = tiny_model(layers=4)
    whole, early, late = Runner(model), Runner(model, device, split=[1, 3]), Runner(model, device, split=[3, 1])
    assert len({runner.backend.arithmetic for runner in (whole, early, late)}) == 3
    expected, found = whole.run(noise(40)).hidden, early.run(noise(40)).hidden
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
