"""The runner of bin/gpu-check, with small programs for parts."""

import runpy
from pathlib import Path

BENCH = Path(__file__).parents[2] / "bench"
RUNNER = runpy.run_path(str(BENCH / "gpu_check.py"))
Check, Part = RUNNER["Check"], RUNNER["Part"]

WAIT_FOR = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.01)\n"


def part(name, code, **fields):
    return Part(name, ["-c", code], **fields)


def test_parts_run_side_by_side_and_after_what_they_need(tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    parts = [
        part("build", WAIT_FOR.format(first) + f"open({second!r}, 'w')"),
        part("later", f"open({second!r}); print('found')", after="build"),
        part("beside", f"open({first!r}, 'w'); exit(1)"),
    ]
    assert not Check(parts, tmp_path, cores=2).run(100)
    states = [line.split()[:2] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert states == [["build:", "passed"], ["later:", "passed"], ["beside:", "FAILED"]]
    assert (tmp_path / "later.log").read_text() == "found\n"


def test_the_time_limit_stops_a_part_and_names_those_that_never_ran(tmp_path):
    check = Check([part("endless", WAIT_FOR.format("/no/such/file"), workers=4), part("next", "")], tmp_path, cores=2)
    assert not check.run(0.5)
    assert check.states["endless"].startswith("STOPPED") and check.states["next"] == "not started"


def test_the_other_parts_are_paused_while_one_takes_times(tmp_path):
    done = str(tmp_path / "done")
    timing = f"""
import os, runpy, time
groups = os.environ["TOKEND_GPU_CHECK_GROUPS"]
while not os.path.exists(groups) or len(listed := open(groups).read().split()) < 2: time.sleep(0.01)
with runpy.run_path({str(BENCH / "gpu_check.py")!r})["others_paused"]():
    while "T (stopped)" not in open(f"/proc/{{listed[0]}}/status").read(): time.sleep(0.01)
open({done!r}, "w")
"""
    assert Check([part("other", WAIT_FOR.format(done)), part("timing", timing)], tmp_path, cores=2).run(100)
