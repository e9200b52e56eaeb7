"""What drafts from earlier replies gain on new questions, and cost in a batch.

usage: bin/bench replies [--model M] [--replies N] [--questions N] [--tokens N] [--threads N]

A daemon first answers questions on other subjects. Then each new question is put, in turn, to it with speculation off,
to a daemon with `--drafts context`, and to it with all its sources. Prefills are not timed.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Sequence

from decoding import Fields, asking, rate

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.daemon.protocol.events import Done

TASKS = [
    "Describe {} in simple terms.",
    "Draft a brief note to a friend about {}.",
    "List some common mistakes in {}.",
    "How do I get started with {}?",
]
KNOWN = "tides,SQL,knitting,marathons,compost,public speaking,coffee,passwords,Spanish,code review,bees,taxes"
NEW = "camping,jazz,glaciers,negotiating,Docker,pottery,swimming,vaccines,poetry,renting,origami,maps,kites,cheese"
STREAMS = 8


def together(client: Client, requests: Sequence[Fields]) -> list[Done]:
    return [reply.result() for reply in [client.submit(Generate(**fields)) for fields in requests]]


def report(name: str, dones: Sequence[Done], plains: Sequence[Done]) -> None:
    if [done.tokens for done in dones] != [plain.tokens for plain in plains]:
        raise SystemExit(f"{name}: speculation changed the tokens")
    tokens = sum(len(done.tokens or ()) - 1 for done in dones)
    steps = tokens - sum(done.accepted or 0 for done in dones)
    rows = steps + sum(done.drafted or 0 for done in dones)
    ratio = statistics.median(rate(done) / rate(plain) for done, plain in zip(dones, plains, strict=True))
    speed = statistics.median(map(rate, dones))
    print(f"{name:28} {tokens / steps:11.2f} {rows / steps:9.2f} {speed:9.1f} {ratio:6.2f}", flush=True)


def compare_alone(name: str, remembering: Client, forgetful: Client, questions: Sequence[Fields]) -> None:
    variants = (remembering, False), (forgetful, True), (remembering, True), (remembering, True)
    turns = [[client.call(Generate(**each, speculate=on)) for client, on in variants] for each in questions]
    columns = list(zip(*turns, strict=True))
    for label, dones in zip(("plain", "context", "with memory", "asked again"), columns, strict=True):
        report(f"{name}, {label}", dones, columns[0])


def compare_batch(client: Client, questions: Sequence[Fields]) -> None:
    together(client, [each | {"max_tokens": 1} for each in questions])
    seconds = {}
    for speculate in False, True:
        start = time.perf_counter()
        dones = together(client, [each | {"speculate": speculate} for each in questions])
        seconds[speculate] = time.perf_counter() - start
    counts = f"{sum(done.accepted or 0 for done in dones)}/{sum(done.drafted or 0 for done in dones)}"
    print(f"\n{len(questions)} streams: {seconds[False] / seconds[True]:.2f} of the plain speed, with {counts} drafts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--replies", type=int, default=48)
    parser.add_argument("--questions", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--threads")
    args = parser.parse_args()
    flags = ["--threads", args.threads] if args.threads else []
    known = [asking(task.format(subject), max_tokens=128) for subject in KNOWN.split(",") for task in TASKS]
    pairs = zip(itertools.cycle(TASKS), itertools.cycle(NEW.split(",")))
    new = (asking(task.format(subject), max_tokens=args.tokens, ignore_eos=True) for task, subject in pairs)
    with (
        Client.spawn(args.model, flags) as remembering,
        Client.spawn(args.model, [*flags, "--drafts", "context"]) as forgetful,
    ):
        together(remembering, known[: args.replies])
        print(f"{'':28} {'tokens/step':>11} {'rows/step':>9} {'tokens/s':>9} {'ratio':>6}")
        for name, sampling in ("greedy", {}), ("sampled", {"temperature": 0.7, "seed": 1}):
            compare_alone(name, remembering, forgetful, [next(new) | sampling for _ in range(args.questions)])
        compare_batch(remembering, [next(new) for _ in range(STREAMS)])


if __name__ == "__main__":
    main()
