"""Types real functions into a 300-line file, and times each keystroke's first token beside llama.cpp's.

usage: bin/bench keystrokes [--model M] [--functions N] [--samples N] [--threads N]

Exits 1 if a figure misses its goal.
"""

import argparse
import ast
import inspect
import statistics
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from engine import Figure, percentile
from llama_cpp_rival import LlamaCpp
from msgspec.structs import replace

from tokend.daemon.client import Client
from tokend.daemon.engine.scheduling import sequences
from tokend.daemon.lsp.window import Limits, Window
from tokend.daemon.protocol.commands import Decode, Generate, Infill, Tokenize
from tokend.kernels.cpu.machine import default_threads
from tokend.models.fetch import resolve_model
from tokend.models.text.tokens import common_prefix

LINES = inspect.getsource(sequences).splitlines(keepends=True)[:300]
LINES_AFTER = 30
BODY_LINES = range(3, 8)
DECODE_STEPS = 32


def bodies() -> Iterator[range]:
    """The rows of each short function's body that has a whole window of lines before and after it."""
    for node in ast.walk(ast.parse(inspect.getsource(sequences))):
        if isinstance(node, ast.FunctionDef) and node.end_lineno is not None:
            rows = range(node.body[0].lineno - 1, node.end_lineno)
            if len(rows) in BODY_LINES and Limits().lines_before <= rows.start <= rows.stop <= len(LINES) - LINES_AFTER:
                yield rows


def keystrokes(rows: range) -> Iterator[tuple[str, str]]:
    """The text before and after the cursor as those rows are typed. The editor indents each new line."""
    after = "\n" + "".join(LINES[rows.stop :])
    for row in rows:
        line = LINES[row].rstrip("\n")
        for column in range(len(line) - len(line.lstrip()), len(line) + 1):
            yield "".join(LINES[:row]) + line[:column], after


def time_tokend(client: Client, prompts: list[Infill]) -> tuple[list[float], float]:
    """Seconds to each first token, and for a decode step. Each key comes while the last suggestion is being written."""
    seconds = []
    for prompt in prompts:
        command = Generate(infill=prompt, session="file", priority="interactive", supersede=True, heal=True)
        start = time.perf_counter()
        reply = client.submit(replace(command, max_tokens=Limits().max_tokens))
        next((token for token in reply if token.text), None)  # one that only spells what was typed does not count
        seconds.append(time.perf_counter() - start)
    reply.cancel()
    steps = client.submit(Decode(session="file", max_tokens=DECODE_STEPS, ignore_eos=True, speculate=False))
    arrivals = [time.perf_counter() for _ in steps]
    return seconds, (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)


def time_rival(rival: LlamaCpp, client: Client, last: Infill, prompt: Infill) -> float:
    """One keystroke in the usual layout, with all that it shares with the last one cached."""
    usual = [replace(each, prefix=each.prefix + each.typed, typed="") for each in (last, prompt)]
    old, new = (client.call(Tokenize(infill=each, session="rival")).tokens or [] for each in usual)
    num_cached = common_prefix(array("i", old), array("i", new))
    rival.prepare([new[:num_cached]])
    start = time.perf_counter()
    rival.extend([new[num_cached:]], 1)
    return time.perf_counter() - start


def measure(model: Path, threads: int, functions: int, samples: int) -> Iterator[Figure]:
    arrivals, ours, steps = [], [], []
    theirs: dict[bool, list[float]] = {True: [], False: []}  # by whether flash attention is on
    with Client.spawn(model, ["--device", "cpu", "--threads", str(threads)]) as client:
        window = Window(Limits(lines_after=LINES_AFTER, context=client.ready.model.context))
        for rows in sorted(bodies(), key=lambda rows: rows.start)[:functions]:
            prompts = [window.prompt(before, after, "sequences.py") for before, after in keystrokes(rows)]
            seconds, step = time_tokend(client, prompts)
            arrivals.append(seconds[0])
            ours += seconds[1:]
            steps.append(step)
            for flash, times in theirs.items():
                with closing(LlamaCpp(model, threads, 1, 4096, flash)) as rival:
                    keys = [(2 * sample + 1) * len(prompts) // (2 * samples) for sample in range(samples)]
                    times += [time_rival(rival, client, prompts[key - 1], prompts[key]) for key in keys]
    median, step, rivals = (
        statistics.median(ours),
        statistics.median(steps),
        min(map(statistics.median, theirs.values())),
    )
    yield Figure(f"first token, median of {len(ours)} keystrokes (ms)", 1000 * median)
    yield Figure("first token, 95th percentile (ms)", 1000 * percentile(ours, 95))
    yield Figure("first token on arriving at a function, with no warming (ms)", 1000 * statistics.median(arrivals))
    yield Figure("a decode step (ms)", 1000 * step)
    yield Figure(f"llama.cpp's first token, median of {len(theirs[True])} keystrokes (ms)", 1000 * rivals)
    yield Figure("a keystroke, in decode steps", median / step, at_most=3)
    yield Figure("llama.cpp's keystroke over tokend's", rivals / median, at_least=20)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--functions", type=int, default=2)
    parser.add_argument("--samples", type=int, default=4, help="keystrokes of each function that llama.cpp is timed on")
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    figures = list(measure(resolve_model(arguments.model), arguments.threads, arguments.functions, arguments.samples))
    print(*figures, sep="\n")
    return any(figure.missed for figure in figures)


if __name__ == "__main__":
    sys.exit(main())
