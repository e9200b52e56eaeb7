"""Speculation on and off, what a schema costs, and sampling's share of a step.

usage: bin/bench decoding [--model M] [--draft-model M] [--tokens N] [--turns N] [--threads N]

Variants take turns in one run, and each figure is its best turn unless it says otherwise. Prefills are not timed.
Each turn repeats a prompt, so drafts from earlier replies are left out: `bin/bench replies` times those.
"""

import argparse
import inspect
import time
from collections.abc import Sequence
from http.cookies import Morsel
from pathlib import Path
from typing import Any

import numpy as np

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.daemon.protocol.events import Done
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.sampling import Draw, Sampling

LICENCE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
WIDE_VOCAB = 128_256
SCHEMA = {
    "type": "array",
    "minItems": 12,
    "items": {
        "type": "object",
        "additionalProperties": False,
        "required": ["city", "country", "known_for", "is_capital"],
        "properties": {
            "city": {"type": "string", "maxLength": 24},
            "country": {"type": "string", "maxLength": 24},
            "known_for": {"type": "string", "maxLength": 80},
            "is_capital": {"type": "boolean"},
        },
    },
}

Fields = dict[str, Any]


def asking(question: str, **fields: Any) -> Fields:
    return {"messages": [{"role": "user", "content": question}], **fields}


def workloads() -> dict[str, Fields]:
    code = inspect.getsource(Morsel.OutputString)
    return {
        "edit": asking(f"```python\n{code}```\nGive this code back, with `result` renamed to `parts`."),
        "summary": asking(f"{LICENCE[:3000]}\n\nSummarize this text in a long paragraph."),
        "free prose": asking("Write a long story about a ferry crossing.", temperature=0.8, top_p=0.95, seed=1),
    }


def rate(done: Done) -> float:
    """Tokens a second. The first one comes from the prefill's logits."""
    assert done.tokens is not None and done.ms is not None
    return (len(done.tokens) - 1) / done.ms.decode * 1000


def best_turns(variants: Sequence[tuple[Client, Fields]], turns: int) -> list[Done]:
    rounds = [[client.call(Generate(**fields)) for client, fields in variants] for _ in range(turns)]
    return [max(dones, key=rate) for dones in zip(*rounds, strict=True)]


def report(name: str, done: Done, plain: Done) -> None:
    drafts = f"{done.accepted}/{done.drafted}" if done.drafted else ""
    print(f"{name:34} {rate(done):9.1f} {rate(done) / rate(plain):6.2f} {drafts:>16}", flush=True)


def compare_speculation(alone: Client, helped: Client, common: Fields, turns: int) -> None:
    for name, workload in workloads().items():
        fields = workload | common
        plain, drafted, modelled = best_turns(
            [(alone, fields | {"speculate": False}), (alone, fields), (helped, fields)], turns
        )
        if not plain.tokens == drafted.tokens == modelled.tokens:
            raise SystemExit(f"{name}: speculation changed the tokens")
        report(f"{name}, plain", plain, plain)
        report(f"{name}, speculating", drafted, plain)
        report(f"{name}, with a draft model", modelled, plain)


def compare_schema(client: Client, common: Fields, turns: int) -> float:
    """Returns the seconds of a plain step."""
    free = asking("List twelve cities as JSON, each with its country and what it is known for.", **common)
    bound = free | {"json_schema": SCHEMA}
    first, cached = (seconds_for(client, bound | {"max_tokens": 0}) for _ in range(2))
    variants = [free | {"speculate": False}, bound | {"speculate": False}, bound]
    plain, masked, drafted = best_turns([(client, fields) for fields in variants], turns)
    report("JSON, plain", plain, plain)
    report("JSON, with a schema", masked, plain)
    report("JSON, with a schema, speculating", drafted, plain)
    print(
        f"\nA daemon's first schema adds {first * 1000:.0f} ms to its request, and a cached one {cached * 1000:.1f} ms."
    )
    return 1 / rate(plain)


def seconds_for(client: Client, fields: Fields) -> float:
    """Once the prompt is in the cache."""
    client.call(Generate(messages=fields["messages"], max_tokens=1))
    start = time.perf_counter()
    client.call(Generate(**fields))
    return time.perf_counter() - start


def time_sampler(step_seconds: float) -> None:
    rng = np.random.default_rng(0)
    recent = rng.integers(WIDE_VOCAB, size=64).tolist()
    samplings = {"greedy": Sampling(), "top-p and penalties": Sampling(0.8, top_p=0.9, repeat_penalty=1.1)}
    print(f"\nA draw from {WIDE_VOCAB:,} tokens, beside this model's step of {step_seconds * 1000:.1f} ms:")
    for shape, spread in ("peaked", 4.0), ("flat", 0.1):
        logits = HostLogits(rng.normal(0, spread, (1, WIDE_VOCAB)).astype(np.float32))
        for name, sampling in samplings.items():
            draws = [Draw(0, at, sampling, recent if sampling.temperature else ()) for at in range(500)]
            start = time.perf_counter()
            logits.sample(draws)
            seconds = (time.perf_counter() - start) / len(draws)
            print(f"{name + ', ' + shape:34} {seconds * 1000:6.3f} ms {seconds / step_seconds:6.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads")
    args = parser.parse_args()
    flags = ["--threads", args.threads] if args.threads else []
    common = {"max_tokens": args.tokens, "ignore_eos": True}
    with (
        Client.spawn(args.model, [*flags, "--drafts", "context"]) as alone,
        Client.spawn(args.model, [*flags, "--drafts", "context,model", "--draft-model", args.draft_model]) as helped,
    ):
        print(f"{'':34} {'tokens/s':>9} {'ratio':>6} {'accepted/drafted':>16}")
        compare_speculation(alone, helped, common, args.turns)
        step_seconds = compare_schema(alone, common, args.turns)
    time_sampler(step_seconds)


if __name__ == "__main__":
    main()
