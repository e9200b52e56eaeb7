import pytest

from tokend.kernels.cpu.library import instruction_sets


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("TOKEND_ISA", request.param)
