"""Runs the parts of bin/gpu-check side by side, the most telling first, and stops them all at a time limit.

Each part writes to PART.log in the results' folder as it goes, and summary.txt says how far each has come.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NEEDED = "torch triton transformers pytest xdist setuptools numpy gguf msgspec xxhash jinja2 regex"
_GROUPS = "TOKEND_GPU_CHECK_GROUPS"  # names a file that lists the running parts' process groups
_NEED_NO_GPU = "test_gpu_compile or test_gpu_failures"
_POLL_SECONDS = 0.2


class Part(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python
    workers: int = 1  # nearly all of a test's time goes on compiling, which keeps one core busy
    after: str | None = None


def _tests(name: str, workers: int, selection: str, after: str | None = "build") -> Part:
    pytest = ["-P", "-m", "pytest", "-v", "-p", "no:cacheprovider", f"-n{workers}", "tests/kernels/gpu"]
    return Part(name, [*pytest, "-k", f"({selection}) and not ({_NEED_NO_GPU})"], workers, after)


def parts(build_into: str, speed_options: Sequence[str]) -> list[Part]:
    daemon, bits, models = "test_gpu_daemon or test_gpu_trial", "bits_do_not_depend", "test_gpu_backend"
    return [
        Part("build", ["setup.py", "-q", "build_ext", "--build-lib", build_into, "--build-temp", build_into]),
        _tests("daemon", 3, daemon),
        Part("speed", ["bench/gpu.py", *speed_options]),
        _tests("bits", 5, bits, after=None),
        _tests("models", 3, f"{models} and not {bits}", after=None),
        _tests("rest", 3, f"not ({daemon} or {bits} or {models})"),
    ]


@contextlib.contextmanager
def others_paused() -> Iterator[None]:
    """For a part that takes times, so that it has the GPU and the cores to itself."""
    listed = Path(os.environ[_GROUPS]).read_text().split() if _GROUPS in os.environ else []
    groups = [group for group in map(int, listed) if group != os.getpgrp()]
    try:
        _signal(groups, signal.SIGSTOP)
        yield
    finally:
        _signal(groups, signal.SIGCONT)


def _signal(groups: Sequence[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


class Check:
    def __init__(self, chosen: Sequence[Part], folder: Path, cores: int) -> None:
        self._waiting, self._folder, self._cores = list(chosen), folder, cores
        self._running: dict[str, tuple[Part, subprocess.Popen[bytes]]] = {}
        self._began = time.monotonic()
        self.states = {part.name: "not started" for part in chosen}

    def run(self, seconds: float) -> bool:
        """Whether every part passed."""
        try:
            while (self._waiting or self._running) and time.monotonic() - self._began < seconds:
                self._start_what_fits()
                time.sleep(_POLL_SECONDS)
                for name, (_, process) in list(self._running.items()):
                    if (status := process.poll()) is not None:
                        self._end(name, "FAILED" if status else "passed")
        finally:
            for name in list(self._running):
                self._end(name, "STOPPED unfinished")
        return all(state.startswith("passed") for state in self.states.values())

    def _start_what_fits(self) -> None:
        for part in self._waiting[:]:
            if part.after in self._running:
                continue
            if self._running and sum(other.workers for other, _ in self._running.values()) + part.workers > self._cores:
                return
            variables = os.environ | {"PYTHONUNBUFFERED": "1", _GROUPS: str(self._folder / ".groups")}
            with open(self._folder / f"{part.name}.log", "wb") as log:
                command = [sys.executable, *part.arguments]
                process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log, process_group=0)
            self._waiting.remove(part)
            self._running[part.name] = part, process
            self._record(part.name, "running")

    def _end(self, name: str, state: str) -> None:
        _, process = self._running.pop(name)
        _signal([process.pid], signal.SIGKILL)
        process.wait()
        if name == "speed":  # it may have died while the others were paused
            _signal([other.pid for _, other in self._running.values()], signal.SIGCONT)
        self._record(name, f"{state} at {time.monotonic() - self._began:.0f} s")
        print(f"{name}: {self.states[name]}", flush=True)

    def _record(self, name: str, state: str) -> None:
        self.states[name] = state
        (self._folder / ".groups").write_text(" ".join(str(process.pid) for _, process in self._running.values()))
        (self._folder / "summary.txt").write_text("".join(f"{name}: {state}\n" for name, state in self.states.items()))


def main() -> None:
    parser = argparse.ArgumentParser("bin/gpu-check", description=__doc__, epilog="Other options go to bench/gpu.py.")
    parser.add_argument("--build-into", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="the results' folder")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit (default: %(default)s)")
    parser.add_argument("--parts", nargs="+", choices=[part.name for part in parts("", [])[1:]], help="only these")
    args, speed_options = parser.parse_known_args()
    if missing := [name for name in NEEDED.split() if find_spec(name) is None]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}; install that, or see WHEELS in docs/gpu.md")

    every = parts(args.build_into, speed_options)
    named = [part for part in every if part.name in (args.parts or [part.name])]
    chosen = [part for part in every if part in named or any(other.after == part.name for other in named)]
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    passed = Check(chosen, args.out.resolve(), len(os.sched_getaffinity(0))).run(args.seconds)
    if any(part.name == "speed" for part in chosen) and (args.out / "speed.log").exists():
        print((args.out / "speed.log").read_text(), end="")
    print(f"The logs are in {args.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
