import numpy as np
import pytest
from lane_cases import LENGTH, reserved, seeing_graph, seeing_lane
from msgspec.structs import replace
from paged_runs import Runner, noise

from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.split.microbatches import microbatches
from tokend.kernels.state import PageTables


def sizes(batches):
    return [[len(lane.tokens) for lane in batch] for batch in batches]


def hidden_bits(backend, batches):
    return np.concatenate([backend.start(batch).run().hidden for batch in batches]).tobytes()


def test_batches_are_even_and_lanes_stay_in_order():
    lanes = [Lane(range(count), 0, PageTables()) for count in (1, 1, 250, 48)]
    assert sizes(microbatches(lanes, 128, False)) == [[1, 1, 98], [100], [52, 48]]


@pytest.mark.parametrize("spans, cut", [(True, [[300], [30]]), (False, [[110]] * 3)])
def test_an_image_is_cut_only_if_its_rows_do_not_see_each_other(spans, cut):
    lane = seeing_lane(0, LENGTH) if spans else replace(seeing_lane(0, LENGTH), spans=())
    backend, batches = reserved(open_backend(seeing_graph(), "cpu", threads=1)), microbatches([lane], 128, False)
    assert sizes(batches) == cut
    assert hidden_bits(backend, batches) == hidden_bits(backend, [[lane]])


def test_recurrent_state_is_handed_on_where_it_is_saved(tiny_model):
    runner = Runner(tiny_model("qwen35"))
    lane, _ = runner.lane(noise(200), runner.run(noise(9)))
    lane = replace(lane, outputs=[0, 69, 70, 199], saves=[(9, 20), (69, 21), (149, 22), *lane.saves])
    batches = microbatches([lane], 50, True)
    assert sizes(batches) == [[70], [80], [50]]
    assert hidden_bits(runner.backend, batches) == hidden_bits(runner.backend, [[lane]])
