"""Decode and prefill on one GPU, for random weights of Llama-3.1-8B's shape, beside transformers in bf16.

usage: bin/gpu-check     (which runs the GPU tests beside it), or
       python bench/gpu.py [--kinds KIND...] [--layers N] [--prompt N] [--tokens N] [--turns N]

Both sides run the model and choose greedy tokens, with no daemon around them. Each figure is its best turn.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from gpu_check import others_paused
from random_models import KINDS, SHAPES, random_model

from tokend.kernels.backend import Backend, Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.graph import Graph
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

SHAPE = "llama-8B"
DECODE_CONTEXT = 128
COPY_BYTES = 2 << 30
WARM_UP_TURNS = 2  # the first compiles the kernels, and the second captures the graphs
PREFILL_GOAL = 10_000  # tokens a second; the goals are for an H100
DECODE_GOALS = {"Q8_0": 0.60, "Q4_K_M": 0.45}  # of the copy bandwidth

# Runs some tokens from a position, and returns the next token.
Advance = Callable[[list[int], int], int]


class Speeds(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    bytes_per_token: int  # of weights, as the file holds them


def best_seconds(work: Callable[[], object], turns: int, prepare: Callable[[], object] = lambda: None) -> float:
    def turn() -> float:
        prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UP_TURNS):
        turn()
    with others_paused():
        return min(turn() for _ in range(turns))


def copy_bandwidth() -> float:
    """Bytes a second, counting those read and those written."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / best_seconds(lambda: target.copy_(source), turns=20)


def measure(advance: Advance, vocab: int, weight_bytes: int, args: argparse.Namespace) -> Speeds:
    prompt = np.random.default_rng(0).integers(vocab, size=max(args.prompt, DECODE_CONTEXT)).tolist()

    def decode() -> None:
        token = prompt[0]
        for position in range(DECODE_CONTEXT, DECODE_CONTEXT + args.tokens):
            token = advance([token], position)

    prefill_seconds = best_seconds(lambda: advance(prompt[: args.prompt], 0), args.turns)
    decode_seconds = best_seconds(decode, args.turns, lambda: advance(prompt[:DECODE_CONTEXT], 0))
    return Speeds(args.prompt / prefill_seconds, args.tokens / decode_seconds, weight_bytes)


def tokend_speeds(graph: Graph, backend: Backend, args: argparse.Namespace) -> Speeds:
    pages = max(args.prompt, DECODE_CONTEXT + args.tokens) // PAGE_TOKENS + 1
    backend.state.reserve(pages * graph.state.unit_bytes(Pool.FULL))
    table = PageTables(list(range(pages)))

    def advance(tokens: list[int], start: int) -> int:
        for first in range(0, len(tokens), backend.chunk_tokens):
            chunk = tokens[first : first + backend.chunk_tokens]
            result = backend.start([Lane(chunk, start + first, table, [len(chunk) - 1], 1)]).run()
        assert result is not None
        (pick,) = result.logits.sample([Draw(0, start + len(tokens), Sampling())])
        if pick.token is None:
            sys.exit("the logits are not finite")
        return pick.token

    read = {weight for nodes in (*graph.layers, graph.head) for node in nodes for weight in node.weights()}
    return measure(advance, graph.vocab, sum(weight.data.nbytes for weight in read), args)


def transformers_speeds(args: argparse.Namespace) -> Speeds:
    transformers = import_module("transformers")
    shape = SHAPES[SHAPE]
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=args.layers or shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.context,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = None

    @torch.inference_mode()
    def advance(tokens: list[int], start: int) -> int:
        nonlocal cache
        ids = torch.tensor([tokens], device=model.device)
        output = model(ids, past_key_values=cache if start else None, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        return int(output.logits[0, -1].argmax())

    read = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    return measure(advance, shape.vocab, read, args)


def report(name: str, speeds: Speeds, baseline: Speeds, bandwidth: float, goal: float | None = None) -> None:
    share = speeds.decode * speeds.bytes_per_token / bandwidth
    print(
        f"{name:<18} prefill {speeds.prefill:7.0f}/s ({speeds.prefill / baseline.prefill:.2f}x)   "
        f"decode {speeds.decode:6.1f}/s ({speeds.decode / baseline.decode:.2f}x), {share:.0%} of the bandwidth"
        + (f"   goals on an H100: {PREFILL_GOAL}/s, {goal:.0%}" if goal else ""),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(DECODE_GOALS), metavar="KIND")
    parser.add_argument("--layers", type=int, help="fewer than the model's 32")
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no NVIDIA GPU, so there is nothing to measure")

    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: copies at {bandwidth / 1e9:.0f} GB/s, counting reads and writes")
    baseline = transformers_speeds(args)
    report("transformers bf16", baseline, baseline, bandwidth)
    for kind in args.kinds:
        graph = load_model(open_gguf(random_model(SHAPE, kind, args.layers))).graph
        with closing(open_backend(graph, "cuda")) as backend:
            report(f"tokend {kind}", tokend_speeds(graph, backend, args), baseline, bandwidth, DECODE_GOALS.get(kind))


if __name__ == "__main__":
    main()
