import pytest

from tokend.daemon.engine import driver, loop
from tokend.daemon.engine.scheduling import queues


@pytest.fixture(autouse=True)
def timeless(monkeypatch):
    """What one step does must not depend on how busy the machine is."""
    monkeypatch.setattr(loop, "BETWEEN_TICKS_SECONDS", 1000)
    monkeypatch.setattr(driver, "QUICK_CALL_SECONDS", 0)
    monkeypatch.setattr(queues, "QUIET_SECONDS", 0.002)
