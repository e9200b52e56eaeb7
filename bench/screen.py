"""What the screen of the output head saves in a greedy step on the CPU.

usage: bin/bench screen [--model M] [--tokens N] [--threads N]

The model answers some questions. Each step runs twice, with the screen and with the whole head, in alternating order.
The same tokens then run again in steps of several rows, as a draft that is right would.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

from decoding import asking
from replies import NEW, TASKS

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate, Tokenize
from tokend.kernels.backend import Lane, StepResult
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.machine import default_threads
from tokend.kernels.cpu.screening import MAX_ROWS
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

Answer = tuple[Sequence[int], Sequence[int]]  # a prompt's tokens, and the reply's


def answers(model: str, count: int) -> list[Answer]:
    with Client.spawn(model) as client:
        questions = [asking(task.format(topic)) for task, topic in zip(TASKS, NEW.split(","), strict=False)]
        prompts = [client.call(Tokenize(**question)).tokens or [] for question in questions]
        return [(tokens, client.call(Generate(tokens=tokens, max_tokens=count)).tokens or []) for tokens in prompts]


def timed_step(shard: CpuShard, lane: Lane) -> tuple[float, list[int | None]]:
    start = time.perf_counter()
    result = shard.start([lane]).run()
    assert isinstance(result, StepResult)
    picks = result.logits.sample([Draw(row, 0, Sampling()) for row in range(lane.logits)])
    return time.perf_counter() - start, [pick.token for pick in picks]


def compare(shard: CpuShard, pages: PageTables, texts: Sequence[Answer], rows: int) -> str:
    """Over the steps that had a screen."""
    screening, pairs, steps = shard.screening, [], 0
    assert screening is not None
    for prompt, reply in texts:
        shard.start([Lane(prompt, 0, pages)]).run()
        for at in range(0, len(reply) - rows + 1, rows):
            lane = Lane(reply[at : at + rows], len(prompt) + at, pages, range(rows), rows)
            was_ready, results, steps = screening.is_ready, {}, steps + 1
            for screened in (False, True) if steps % 2 else (True, False):
                shard.screening = screening if screened else None
                results[screened] = timed_step(shard, lane)
            shard.screening = screening
            if results[True][1] != results[False][1]:
                raise SystemExit("the screen changed a token")
            pairs += [(results[True][0], results[False][0])] if was_ready else []
    if not pairs:
        return f"{rows:4} {0:5}/{steps}"
    screened_seconds, whole_seconds = map(statistics.mean, zip(*pairs, strict=True))
    return f"{rows:4} {len(pairs):5}/{steps:<4} {whole_seconds * 1000:8.1f} {screened_seconds / whole_seconds:9.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    path = resolve_model(args.model)
    graph = load_model(open_gguf(path)).graph
    shard = CpuShard(graph, range(len(graph.layers)), args.threads)
    if shard.screening is None or graph.state.blocks:
        raise SystemExit("this needs a model whose head gets a screen, and that has no recurrent state")
    texts = answers(str(path), args.tokens)
    pages = range(max(len(prompt) + len(reply) for prompt, reply in texts) // PAGE_TOKENS + 1)
    shard.state.reserve(len(pages) * sum(map(graph.state.unit_bytes, Pool)))
    print("rows   screened  whole ms  screened, over that")
    for rows in 1, 2, MAX_ROWS:
        print(compare(shard, PageTables(pages, pages), texts, rows), flush=True)


if __name__ == "__main__":
    main()
