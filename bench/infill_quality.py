"""How well a model finishes half-typed lines of this project's code, with the typed text in each of its two places.

usage: bin/bench infill_quality [--model M] [--lines N] [--threads N]
"""

import argparse
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate, Infill
from tokend.kernels.cpu.machine import default_threads

ROOT = Path(__file__).parents[1]
ROWS = range(15, 90)  # near a file's top, so that the whole of it above the line is the prefix
LINES_PER_FILE = 10
LINES_AFTER = 10


class Case(Struct):
    name: str
    above: str
    typed: str
    rest: str
    below: str

    def layouts(self) -> dict[str, Infill]:
        return {
            "in the prefix": Infill(self.above + self.typed, self.below),
            "as `typed`": Infill(self.above, self.below, typed=self.typed),
            "as `typed`, with the file's name": Infill(self.above, self.below, typed=self.typed, name=self.name),
        }


def cases() -> Iterator[Case]:
    """Lines at random, each cut at a random character after its indentation."""
    rng = random.Random(0)
    paths = sorted(path for folder in ("daemon", "models", "kernels") for path in (ROOT / folder).rglob("*.py"))
    for path in rng.sample(paths, len(paths)):
        lines = path.read_text(encoding="utf-8").split("\n")
        rows = [row for row in ROWS if row + LINES_AFTER < len(lines) and len(lines[row].strip()) >= 10]
        for row in sorted(rng.sample(rows, LINES_PER_FILE) if len(rows) >= LINES_PER_FILE else ()):
            line = lines[row]
            column = rng.randrange(len(line) - len(line.lstrip()), len(line) - 3)
            above, below = "\n".join([*lines[:row], ""]), "\n".join(["", *lines[row + 1 : row + 1 + LINES_AFTER], ""])
            yield Case(str(path.relative_to(ROOT)), above, line[:column], line[column:], below)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()

    shares: dict[str, list[float]] = {}
    exact: dict[str, int] = {}
    with Client.spawn(arguments.model, [f"--threads={arguments.threads}"]) as client:
        for case, _ in zip(cases(), range(arguments.lines), strict=False):
            replies = {
                layout: client.submit(Generate(infill=infill, heal=True, max_lines=1, max_tokens=40))
                for layout, infill in case.layouts().items()
            }
            for layout, reply in replies.items():
                text = reply.result().text or ""
                right = max(length for length in range(len(case.rest) + 1) if text.startswith(case.rest[:length]))
                shares.setdefault(layout, []).append(right / len(case.rest))
                exact[layout] = exact.get(layout, 0) + (text == case.rest)

    print("| what was typed goes | whole rest right | of the rest, right before the first error | against the first |")
    print("|---|--:|--:|--:|")
    usual = next(iter(shares.values()))
    for layout, each in shares.items():
        gains = [ours - theirs for ours, theirs in zip(each, usual, strict=True)]
        margin = 2 * statistics.stdev(gains) / len(gains) ** 0.5
        against = "" if each is usual else f"{100 * statistics.mean(gains):+.1f} ± {100 * margin:.1f}"
        print(f"| {layout} | {exact[layout] / len(each):.1%} | {statistics.mean(each):.1%} | {against} |")


if __name__ == "__main__":
    main()
