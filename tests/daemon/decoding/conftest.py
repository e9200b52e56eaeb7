import pytest

from tokend.daemon.decoding.constraints import constraint


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """How much is drafted must not depend on how busy the machine is."""
    monkeypatch.setattr(constraint, "PATIENCE_SECONDS", 60)
