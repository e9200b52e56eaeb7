"""What a prediction head costs and gains, on a random model of Qwen3.5-4B's shape.

usage: bin/bench heads [--layers N] [--tokens N] [--turns N] [--prompt N] [--threads N]

A random head knows nothing. But its guesses are drawn with the answer's noise, so the temperature sets how often they
are right, and all the work is that of a trained head that is right as often. The figures say nothing of how often a
trained one is.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from decoding import rate
from random_models import random_model

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.state import PageTables
from tokend.models.gguf_file import open_gguf
from tokend.models.heads.load import load_head
from tokend.models.load import load_model

TEMPERATURES = 0.3, 1.5, 3.0, 6.0


def milliseconds(work: Callable[[], object]) -> float:
    """The best of a few turns."""
    turns = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        turns.append(time.perf_counter() - start)
    return 1000 * min(turns)


def time_steps(path: Path, threads: int | None) -> None:
    model = load_model(open_gguf(path))
    backend = open_backend(model.graph, "cpu", threads=threads)
    head = backend.beside(load_head(model.file, model).graph)
    for each in backend, head:
        each.state.reserve(1 << 30)
    pages, given = PageTables([0], [0]), np.ones((1, model.graph.hidden.width), np.float32)
    lane = Lane([1], 0, pages, [0], 1, saves=[(0, 0)])
    step = milliseconds(lambda: backend.start([lane]).run())
    guess = milliseconds(lambda: head.start([Lane([1], 0, pages, [0], 1, embeddings=[(0, given)])]).run())
    output = milliseconds(lambda: head.head(given))
    print(f"A step of the model takes {step:.1f} ms, and one of its head {guess:.1f} ms ({guess / step:.2f} of that).")
    print(f"The output matrix takes {output:.1f} ms of each.\n", flush=True)


def compare_decodes(client: Client, tokens: int, turns: int) -> None:
    """The two sides take short turns, and speeds are medians over them, since the host's speed drifts."""

    def generate(temperature: float, seed: int, drafts: bool) -> Generate:
        return Generate(
            tokens=[1, 2, 3], max_tokens=tokens, temperature=temperature, seed=seed, ignore_eos=True, speculate=drafts
        )

    client.call(generate(TEMPERATURES[-1], turns, True))  # the costs are learnt, on a seed that no turn has
    print(f"{'temperature':>11} {'accepted/drafted':>17} {'plain':>7} {'drafting':>9} {'ratio':>6}")
    for temperature in TEMPERATURES:
        rates, accepted, drafted = [], 0, 0
        for seed in range(turns):
            plain, drafting = (client.call(generate(temperature, seed, drafts)) for drafts in (False, True))
            if plain.tokens != drafting.tokens:
                raise SystemExit("the head changed the tokens")
            rates.append((rate(plain), rate(drafting), rate(drafting) / rate(plain)))
            accepted, drafted = accepted + (drafting.accepted or 0), drafted + (drafting.drafted or 0)
        without, with_drafts, ratio = np.median(rates, axis=0)
        counts = f"{accepted}/{drafted}"
        print(f"{temperature:11} {counts:>17} {without:7.1f} {with_drafts:9.1f} {ratio:6.2f}", flush=True)


def compare_prefills(client: Client, length: int) -> None:
    """With drafts, the last layer runs for every row that the head will read, and not only for the last."""
    best = dict.fromkeys([False, True], np.inf)
    for seed, speculate in enumerate([False, True, True, False]):
        prompt = random.Random(seed).choices(range(256), k=length)
        done = client.call(Generate(tokens=prompt, max_tokens=length, regex="a", speculate=speculate))
        assert done.ms is not None
        best[speculate] = min(best[speculate], done.ms.prefill)
    print(f"\nA prompt of {length} tokens takes {best[False]:.0f} ms, and {best[True]:.0f} ms when the head reads it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=64)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    path = random_model("qwen35-mtp", "Q4_K_M", args.layers + 1)
    time_steps(path, args.threads)
    flags = ["--threads", str(args.threads)] if args.threads else []
    with Client.spawn(str(path), ["--device", "cpu", "--drafts", "context,head", *flags]) as client:
        compare_decodes(client, args.tokens, args.turns)
        compare_prefills(client, args.prompt)


if __name__ == "__main__":
    main()
