import os
import pty
import sys

from checkpoints import write_checkpoint

from tokend.models.fetch import resolve_model
from tokend.models.progress import observing, progress, size_text


def test_an_observer_follows_a_conversion_to_its_end(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    steps = []
    with observing(steps.append):
        size = resolve_model(str(tmp_path / "tiny")).stat().st_size
        with progress("quick", 5, delay=1e9) as bar:
            bar.advance(5)
    assert {step.label for step in steps} == {"converting tiny"} and steps[0].done == 0
    assert [step for step in steps if step.finished] == steps[-1:] and size / 2 < steps[-1].done == steps[
        -1
    ].total < size


def test_a_bar_is_drawn_on_a_terminal_that_gives_no_size(monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        with progress("reading\x1b", 7, unit="token"):
            os.write(theirs, b"\n")
            drawn = screen.readline().decode()
    assert drawn.startswith("\rreading   0%|") and "| 0/7" in drawn


def test_sizes():
    sizes = [0, 999, 1000, 999_499, 999_500, 144_810_656, 5 * 10**12]
    assert [*map(size_text, sizes)] == ["0 B", "999 B", "1 kB", "999 kB", "1 MB", "145 MB", "5 TB"]
