"""Every op: close to the reference, and the same bits in any batch and any instruction set."""

import pytest
from op_cases import (
    CASES,
    assert_close,
    assert_same_bits,
    case_contexts,
    case_graph,
    expected,
    run_contexts,
    tolerance,
)

from tokend.kernels.cpu import arena
from tokend.kernels.cpu.backend import CpuShard

pytestmark = pytest.mark.parametrize("name", CASES)


def run(name, threads, **options):
    return run_contexts(CpuShard(case_graph(name), range(1), threads), case_contexts(name), **options)


def test_it_matches_the_reference(name):
    assert_close(run(name, 2), expected(name), tolerance(name))


def test_gaps_between_rows_change_no_bit(name, monkeypatch):
    usual = run(name, 2)
    monkeypatch.setattr(arena, "_CROWDING_STRIDE", 4)
    assert_same_bits(run(name, 2), usual)


def test_its_bits_depend_on_no_chunk_lane_thread_or_instruction_set(name, instruction_set, monkeypatch):
    results = [run(name, 3, chunks=[1], together=False), run(name, 17, chunks=[2, 7, 3, 50, 4, 200])]
    monkeypatch.setenv("TOKEND_ISA", "portable")
    whole = run(name, 1)
    for result in results:
        assert_same_bits(result, whole)
