"""What a shell pays: the launcher, a warm `ask`, a second question about a file, and a question beside other work.

usage: bin/bench shell [warm] [file] [beside] [--model M] [--turns N] [--words N]
"""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate, Stats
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


def prose(words: int) -> str:
    """With a new beginning each time, so that none of it is cached."""
    return " ".join([f"Copy {random.random()}.", *" ".join(topics.values()).split()[:words]])


def warm(ask: list[str], client: Client, options: argparse.Namespace) -> None:
    turns = 4 * options.turns
    direct = command([PYTHON, "-P", "-m", "tokend.daemon", "--version"])
    print(f"the launcher adds {added_ms(command([TOKEND, '--version']), direct, turns):.1f} ms (goal: under 20)")
    same = Generate(messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
    added = added_ms(command([*ask, "Hello"]), lambda: client.call(same), turns)
    print(f"a warm ask adds {added:.0f} ms to the daemon's own time (goal: under 100)")
    bare = added_ms(command([PYTHON, "-c", ""]), lambda: None, turns)
    print(f"Python takes {bare:.0f} ms to start and do nothing, which shows how busy the machine's host is")


def file(ask: list[str], _: Client, options: argparse.Namespace) -> None:
    texts = [prose(options.words) for _ in range(options.turns)]
    pairs = [[seconds(command([*ask, each], text)) for each in ("Summarize it.", "Who is it for?")] for text in texts]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"about {options.words} words, a first question takes {first:.2f} s and a second {second:.2f} s:", end=" ")
    print(f"{second / first:.3f} of it (goal: under 0.1)")


def beside(ask: list[str], client: Client, options: argparse.Namespace) -> None:
    short = command([*ask, "--max-tokens", "40", "Describe a city in Italy."])
    short()
    alone = seconds(short)
    print(f"a question with an answer of 40 tokens takes {alone:.2f} s alone")
    others = {
        "a long input": (["Summarize it."], prose(2 * options.words)),
        "--lines": (["--lines", "Summarize it."], "\n".join(prose(40) for _ in range(500))),
    }
    for name, (words, text) in others.items():
        with tempfile.TemporaryFile() as stdin:
            stdin.write(text.encode())
            stdin.seek(0)
            with subprocess.Popen([*ask, *words], stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as other:
                time.sleep(2)
                taken = seconds(short)
                other.terminate()
        print(f"beside {name} it takes {taken:.2f} s, {taken / alone:.1f} times as long")
        while client.call(Stats()).running:
            time.sleep(0.1)


def main() -> None:
    rows = {row.__name__: row for row in (warm, file, beside)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--model")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--words", type=int, default=1500, help="the length of the file")
    options = parser.parse_args()
    model = str(resolve_model(options.model).absolute())
    ask = [TOKEND, "ask", "--model", model, "--device", "cpu", "--max-tokens", "1"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_RUNTIME_DIR=scratch, TOKEND_CACHE=scratch)
        try:
            command([*ask, "Hello"])()
            with Client.attach(model) as client:
                for name in options.rows:
                    rows[name](ask, client, options)
        finally:
            command([TOKEND, "stop"])()


if __name__ == "__main__":
    main()
