"""Rows that bring their own embeddings, positions and spans, on every backend."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from lane_cases import LENGTH, WIDTH, encoder_graphs, encoder_inputs, reserved, seeing_graph, seeing_lane
from msgspec.structs import replace
from op_cases import assert_close, assert_same_bits

from tokend.kernels.backend import Interrupt, Lane
from tokend.kernels.cpu import arena
from tokend.kernels.devices import open_backend
from tokend.kernels.encoder import MAX_ROWS, EncoderInput, open_encoder
from tokend.kernels.split import messages
from tokend.kernels.state import PageTables

CUTS = 0, 2, 8, 30, 300, 301, LENGTH
TOLERANCE = 4e-3  # the GPU's products take float16 operands


def hidden_rows(device, cuts=(0, LENGTH), **options):
    backend = reserved(open_backend(seeing_graph(), device, **options))
    return np.concatenate([backend.start([seeing_lane(*run)]).run().hidden for run in pairwise(cuts)])


@functools.cache
def expected():
    return hidden_rows("reference")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_matches_the_reference(device):
    assert_close([[hidden_rows(device, CUTS)]], [[expected()]], TOLERANCE)


def test_gaps_between_the_cpus_rows_change_no_bit(monkeypatch):
    usual = hidden_rows("cpu")
    monkeypatch.setattr(arena, "_CROWDING_STRIDE", 4)
    assert_same_bits([[hidden_rows("cpu,cpu", CUTS, split=[2, 1])]], [[usual]])


def test_bits_depend_on_no_chunk_thread_split_or_other_lane():
    whole = hidden_rows("cpu", threads=1)
    assert_same_bits([[hidden_rows("cpu", CUTS, threads=3)]], [[whole]])
    assert_same_bits([[hidden_rows("cpu,cpu", CUTS, split=[2, 1])]], [[whole]])
    outputs = [4, 31, 299, 329]
    lanes = [Lane([1, 2], 0, PageTables([0], [0])), seeing_lane(0, LENGTH, outputs, first_page=1)]
    assert_same_bits([[reserved(open_backend(seeing_graph(), "cpu")).start(lanes).run().hidden]], [[whole[outputs]]])


def test_a_row_sees_the_rest_of_its_span_and_no_later_one():
    lane = seeing_lane(0, 30)
    first, (index, rows) = lane.embeddings
    changed = replace(lane, embeddings=[first, (index, np.concatenate([rows[:-1], -rows[-1:]]))])
    found = reserved(open_backend(seeing_graph(), "reference")).start([changed]).run().hidden
    assert np.isclose(found, expected()[:30], atol=2e-3).all(axis=1).tolist() == [True] * 8 + [False] * 22


def test_a_lane_crosses_between_hosts():
    run = messages.Run(0, [seeing_lane(0, 30)], [], [])
    lanes = messages.decode(messages.encode(run), messages.Run).lanes
    found = reserved(open_backend(seeing_graph(), "cpu")).start(lanes).run().hidden
    assert_same_bits([[found]], [[hidden_rows("cpu", (0, 30))]])


@pytest.mark.parametrize(
    "change, problem",
    [
        ({"spans": [(3, 31)]}, "spans"),
        ({"spans": [(3, 9), (8, 20)]}, "spans"),
        ({"embeddings": [(29, np.zeros((2, 2 * WIDTH), np.float32))]}, "embeddings"),
        ({"embeddings": [(0, np.zeros((2, WIDTH), np.float32))]}, "embeddings"),
        ({"embeddings": [(0, np.zeros((2, 2 * WIDTH), np.float16))]}, "embeddings"),
        ({"positions": np.full((30, 3), LENGTH, np.int32)}, "position"),
        ({"positions": np.full((30, 3), -1, np.int32)}, "position"),
        ({"positions": np.zeros((29, 3), np.int32)}, "position"),
    ],
)
def test_no_kernel_sees_a_faulty_lane(change, problem):
    with pytest.raises(ValueError, match=problem):
        reserved(open_backend(seeing_graph(), "cpu")).start([replace(seeing_lane(0, 30), **change)])


@functools.cache
def encoded(device):
    return open_encoder(*encoder_graphs(), device).start(encoder_inputs()).run()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_encoder_matches_the_reference(device):
    assert [rows.shape for rows in encoded(device)] == [(20, 9), (1, 9), (8, 9)]
    assert_close([encoded(device)], [encoded("reference")], TOLERANCE)


def test_an_encoders_steps_take_turns_with_the_same_bits():
    encoder, interrupt = open_encoder(*encoder_graphs(), "cpu"), Interrupt()
    interrupt.set()
    steps, results = dict(enumerate(encoder.start([one]) for one in encoder_inputs())), {}
    while waiting := sorted(steps.keys() - results.keys()):
        results |= {number: done[0] for number in waiting if (done := steps[number].run(interrupt))}
    assert_same_bits([[results[number] for number in steps]], [encoded("cpu")])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_encoder_has_pages_for_its_longest_input(device):
    encoder = open_encoder(*encoder_graphs(), device)
    encoder.start([EncoderInput([0] * MAX_ROWS)])
    with pytest.raises(ValueError, match="pages"):
        encoder.start([EncoderInput([0] * 9 * MAX_ROWS)])
