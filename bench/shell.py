"""What a shell pays: the launcher, a warm `ask`, and a second question about a file against the first.

usage: bin/bench shell [--model M] [--turns N] [--words N]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.models.fetch import resolve_model

ROOT = Path(__file__).resolve().parents[1]
TOKEND = str(ROOT / "bin/tokend")
PYTHON = str(ROOT / ".venv-tokend/cpu/bin/python")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(words: Sequence[str], stdin: str = "") -> Callable[[], object]:
    return lambda: subprocess.run(words, input=stdin.encode(), capture_output=True, check=True)


def added_ms(work: Callable[[], object], baseline: Callable[[], object], turns: int) -> float:
    """The median difference, with the two taking turns."""
    return 1000 * statistics.median(seconds(work) - seconds(baseline) for _ in range(turns))


def measure(model: Path, runtime: Path, turns: int, words: int) -> None:
    ask = [TOKEND, "ask", "--model", str(model), "--device", "cpu", "--max-tokens", "1"]
    command([*ask, "Hello"])()

    direct = command([PYTHON, "-P", "-m", "tokend.daemon", "--version"])
    print(f"the launcher adds {added_ms(command([TOKEND, '--version']), direct, 4 * turns):.1f} ms (goal: under 20)")

    [address] = runtime.rglob("*.sock")
    with Client.connect(address) as client:
        same = Generate(messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
        warm = added_ms(command([*ask, "Hello"]), lambda: client.call(same), 4 * turns)
    print(f"a warm ask adds {warm:.0f} ms to the daemon's own time (goal: under 100)")

    prose = " ".join(" ".join(topics.values()).split()[:words])
    pairs = []
    for turn in range(turns):
        text = f"Copy {turn}. {prose}"  # a new beginning, so that the first question finds nothing cached
        pairs.append([seconds(command([*ask, question], text)) for question in ("Summarize it.", "Who is it for?")])
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"about {words} words, a first question takes {first:.2f} s and a second {second:.2f} s:", end=" ")
    print(f"{second / first:.3f} of it (goal: under 0.1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--words", type=int, default=1500, help="the length of the file")
    arguments = parser.parse_args()
    model = resolve_model(arguments.model).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_RUNTIME_DIR=scratch, TOKEND_CACHE=scratch)
        try:
            measure(model, Path(scratch), arguments.turns, arguments.words)
        finally:
            command([TOKEND, "stop"])()


if __name__ == "__main__":
    main()
