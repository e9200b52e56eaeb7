"""tokend beside llama.cpp: the same file and threads, taking turns in one run.

usage: bin/bench race [WORD...] [--turns N] [--threads N] [--chart FILE.svg]

It runs the main rows, or those whose group or name holds one of the words; the other groups are `large`,
`families` and `types`. tokend is timed from outside, through its protocol. llama.cpp is timed in this process, with
flash attention on and off, and its faster setting counts. A rate is the median of the turns.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import llama_cpp_rival
from limits import bytes_per_token, read_bandwidth
from random_models import FAMILY_SHAPES, random_model
from real_requests import edit_request, give_earlier_answers, ordinary_question

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate, Prefill
from tokend.kernels.cpu.machine import default_threads
from tokend.kernels.weights import WeightType
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

TOKEND = Path(__file__).resolve().parents[1] / "bin/tokend"


class Workload(NamedTuple):
    held: int  # tokens in each stream before the clock starts
    fed: int  # new tokens, timed
    drawn: int  # tokens to generate; all but the first cost a step
    streams: int = 1
    request: Callable[[Client, int], list[int]] | None = None  # each turn's real text, on which tokend speculates
    rival_drafts: bool = False  # llama.cpp checks n-gram drafts
    history: Callable[[Client], None] | None = None  # what the daemon has done before

    @property
    def tokens(self) -> int:
        return self.streams * (self.fed + self.drawn - 1)


PREFILL, DECODE = Workload(0, 512, 1), Workload(16, 1, 64)


class Row(NamedTuple):
    group: str
    name: str
    model: Callable[[], Path]
    workload: Workload | None  # None races from process start to the first token


def rows() -> Iterator[Row]:
    smol = "HuggingFaceTB/SmolLM2-360M-Instruct"
    q8, q4 = (partial(resolve_model, f"{smol}:{kind}") for kind in ("Q8_0", "Q4_0"))
    large = partial(random_model, "llama-1B", "Q4_K_M")
    models = {
        ("main", "360M Q8_0"): q8,
        ("main", "360M Q4_0"): q4,
        ("main", "1B Q4_K_M"): large,
        ("families", "gpt-oss MXFP4"): partial(random_model, "gpt-oss", "MXFP4", 4),
        ("families", "qwen35 Q4_K_M"): partial(random_model, "qwen35", "Q4_K_M", 8),
        **{("families", f"{name} Q4_K_M"): partial(random_model, name, "Q4_K_M") for name in FAMILY_SHAPES},
        **{("types", kind.name): partial(random_model, "llama-1B", kind.name, 4) for kind in WeightType},
    }
    for task, workload in ("prefill", PREFILL), ("decode", DECODE):
        yield from (Row(group, f"{task} {name}", model, workload) for (group, name), model in models.items())
    yield Row("main", "4,096 deep, 360M Q8_0", q8, Workload(4096, 1, 64))
    yield Row("main", "8 streams, 360M Q8_0", q8, Workload(32, 1, 32, streams=8))
    yield Row("main", "keystroke, 360M Q8_0", q8, Workload(768, 256, 24))
    yield Row("main", "rewrite, 360M Q8_0", q8, Workload(512, 1, 128, request=edit_request, rival_drafts=True))
    answers = Workload(64, 1, 96, request=ordinary_question, history=give_earlier_answers)
    yield Row("main", "ordinary answers, 360M Q8_0", q8, answers)
    yield Row("main", "start, 360M Q8_0", q8, None)
    yield Row("main", "start, 1B Q4_K_M", large, None)
    huge, long = partial(random_model, "llama-8B", "Q4_K_M"), partial(random_model, "llama-135M", "Q8_0")
    yield Row("large", "prefill 8B Q4_K_M", huge, PREFILL._replace(fed=128))
    yield Row("large", "decode 8B Q4_K_M", huge, DECODE._replace(drawn=16))
    yield Row("large", "prefill 8,192 deep, 135M Q8_0", long, Workload(8192, 128, 1))


class Racer(Protocol):
    def prepare(self, contexts: Sequence[list[int]]) -> None:
        """Make each stream hold its context."""

    def extend(self, prompts: Sequence[list[int]], count: int) -> None:
        """Append a prompt to each stream, then generate `count` tokens greedily in all of them together."""


class Tokend:
    def __init__(self, client: Client, speculate: bool) -> None:
        self._client, self._speculate = client, speculate

    def prepare(self, contexts: Sequence[list[int]]) -> None:
        self._contexts = contexts
        for stream, context in enumerate(contexts):
            if context:
                self._client.call(Prefill(session=str(stream), tokens=context))

    def extend(self, prompts: Sequence[list[int]], count: int) -> None:
        command = partial(Generate, max_tokens=count, ignore_eos=True, speculate=self._speculate)
        whole = [context + prompt for context, prompt in zip(self._contexts, prompts, strict=True)]
        for reply in [self._client.submit(command(session=str(i), tokens=tokens)) for i, tokens in enumerate(whole)]:
            reply.result()


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # until the other side's threads have stopped spinning
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(model: Path, workload: Workload, threads: int, turns: int) -> list[float]:
    """Tokens a second of tokend, then of each setting of llama.cpp."""

    def random_tokens(count: int) -> list[list[int]]:
        return [random.choices(range(300, 30000), k=count) for _ in range(workload.streams)]

    length = workload.held + workload.fed + workload.drawn
    with ExitStack() as stack:
        client = stack.enter_context(Client.spawn(model, ["--device", "cpu", "--threads", str(threads)]))
        if workload.history:
            workload.history(client)
        racers: list[Racer] = [Tokend(client, speculate=workload.request is not None)]
        kind, rival = llama_cpp_rival.DraftingLlamaCpp if workload.rival_drafts else llama_cpp_rival.LlamaCpp, None
        for flash in True, False:
            rival = kind(model, threads, workload.streams, length, flash, weights_of=rival)
            racers.append(stack.enter_context(closing(rival)))
        contexts, times = random_tokens(workload.held), []
        for turn in range(turns):
            prompts = random_tokens(workload.fed)
            if workload.request:
                *context, last = workload.request(client, turn)
                contexts, prompts = [context], [[last]]
            for racer in racers:
                racer.prepare(contexts)
            times.append([seconds(partial(racer.extend, prompts, workload.drawn)) for racer in racers])
    return [workload.tokens / statistics.median(own) for own in zip(*times, strict=True)]


def race_to_start(model: Path, threads: int, turns: int) -> list[float]:
    """Starts a second, with the file in the page cache."""
    prompt = "Once upon a"
    line = json.dumps({"op": "generate", "text": prompt, "max_tokens": 1}).encode()
    ours = [str(TOKEND), "serve", "--model", str(model), "--device", "cpu", "--threads", str(threads)]
    starts = [
        partial(subprocess.run, command, input=line, capture_output=True, check=True)
        for command in (ours, llama_cpp_rival.first_token_command(model, threads, prompt))
    ]
    times = [[seconds(start) for start in starts] for _ in range(turns + 1)][1:]
    return [1 / statistics.median(own) for own in zip(*times, strict=True)]


def bandwidth_share(model: Path, workload: Workload | None, rate: float, bandwidth: float) -> str:
    if workload is None or workload._replace(held=DECODE.held, drawn=DECODE.drawn) != DECODE:
        return ""
    return f"{rate * bytes_per_token(load_model(open_gguf(model)).graph, workload.held) / bandwidth:.0%}"


def draw_chart(ratios: dict[str, float], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tokend"})
    figure, axes = pyplot.subplots(figsize=(7.5, 0.9 + 0.3 * len(ratios)), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0"), fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("tokend's speed, as a multiple of llama.cpp's")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=["main"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    chosen = [row for row in rows() if any(word in f"{row.group} {row.name}" for word in args.words)]
    if not chosen:
        parser.error(f"no row holds {' or '.join(args.words)}")

    bandwidth, ratios = read_bandwidth(args.threads), {}
    print(f"{args.threads} threads read {bandwidth / 1e9:.1f} GB/s. llama-cpp-python is {llama_cpp_rival.VERSION}.\n")
    print("| per second | tokend | llama.cpp | ratio | of bandwidth |\n|---|--:|--:|--:|--:|")
    for row in chosen:
        model = row.model()
        if row.workload is None:
            ours, *theirs = race_to_start(model, args.threads, args.turns)
        else:
            ours, *theirs = race(model, row.workload, args.threads, args.turns)
        ratios[row.name] = ours / max(theirs)
        share = bandwidth_share(model, row.workload, ours, bandwidth)
        print(f"| {row.name} | {ours:.1f} | {max(theirs):.1f} | {ratios[row.name]:.2f} | {share} |", flush=True)
    if args.chart:
        draw_chart(ratios, args.chart)


if __name__ == "__main__":
    main()
