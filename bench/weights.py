"""What the weight cache gives and costs: starts, decoding from mapped weights, and experts that do not fit in memory.

usage: bin/bench weights [start] [decode] [experts] [--model M | --shape S --layers N] [--turns N]

`experts` needs Linux. Before each step, it brings the model within half of its file's size.
"""

import argparse
import ctypes
import gc
import mmap
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from decoding import LICENCE
from random_models import SHAPES, random_model

from tokend.daemon.client import Client
from tokend.daemon.engine.memory.pools import pages_for
from tokend.daemon.link import SERVE
from tokend.daemon.protocol.commands import Decode, Prefill
from tokend.kernels.backend import Lane, StepResult
from tokend.kernels.cpu import packing, prepared
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.machine import HUGE_PAGE
from tokend.kernels.cpu.prepared import FileRegion
from tokend.kernels.cpu.weight_cache import WeightCache
from tokend.kernels.state import PageTables
from tokend.models.cache import cache_folder, weights_folder
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer

PRIVATE = "--no-weight-cache"
PRIVATE_BYTES = 150_000_000  # of a cap, left for Python, the model's state and a step's working memory
FIRST_TOKEN = b'{"op":"generate","tokens":[21,22,23,24,25],"max_tokens":1}'


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def entries() -> list[Path]:
    return list(Path(weights_folder()).glob("*"))


def evict(path: Path) -> None:
    """From the page cache."""
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(model: Path, options: argparse.Namespace) -> None:
    def first_token(*flags: str) -> float:
        command = [*SERVE, f"--model={model}", "--device=cpu", *flags]
        return timed(lambda: subprocess.run(command, input=FIRST_TOKEN, stdout=subprocess.PIPE, check=True))

    turns = []
    for _ in range(options.turns):
        for entry in entries():
            entry.unlink()
        turns.append([first_token(PRIVATE), first_token(), first_token()])
    private, first, later = map(min, zip(*turns, strict=True))
    print(f"to a first token: {private:.2f} s with no weight cache, {first:.2f} s at first, and {later:.2f} s later")


def rates(client: Client, turn: int, prompt: int, answer: int) -> tuple[float, float, list[int] | None]:
    """Tokens a second of a prefill and of a decode, and what it drew. Draws vary the tokens, and so the experts."""
    tokens = [20 + (turn + 1) * 7919 * index % 30000 for index in range(1, prompt + 1)]
    reading = timed(lambda: client.call(Prefill(session=str(turn), tokens=tokens)))
    draw = Decode(session=str(turn), max_tokens=answer + 1, temperature=1, seed=turn, ignore_eos=True, speculate=False)
    began = time.perf_counter()
    drawn = client.call(draw).tokens
    return prompt / reading, answer / (time.perf_counter() - began), drawn


def compare(clients: dict[str, Client], turns: int, prompt: int, answer: int) -> None:
    """They take turns. The first turn is not counted."""
    results = [[rates(client, turn, prompt, answer) for client in clients.values()] for turn in range(turns + 1)]
    assert all(side[2] == turn[0][2] for turn in results for side in turn), "the answers differ"
    for name, side in zip(clients, zip(*results[1:], strict=True), strict=True):
        reading, writing = (statistics.median(turn[column] for turn in side) for column in (0, 1))
        print(f"{name}: prefill {reading:.1f} tokens/s, decode {writing:.1f}")


def decode(model: Path, options: argparse.Namespace) -> None:
    with Client.spawn(model, ["--device=cpu", PRIVATE]) as private, Client.spawn(model, ["--device=cpu"]) as mapped:
        compare({"private": private, "mapped": mapped}, options.turns, 32, 32)


def trim(region: FileRegion, entry: Path, first: int, cap: int, rng: np.random.Generator) -> None:
    """Evicts random huge pages, from the one at byte `first` on, until no more than `cap` bytes are in memory."""
    libc, size = ctypes.CDLL(None), region.bytes.size
    present = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
    libc.mincore(ctypes.c_void_p(region.address), ctypes.c_size_t(size), ctypes.c_void_p(present.ctypes.data))
    held = mmap.PAGESIZE * np.add.reduceat(present & 1, range(0, present.size, HUGE_PAGE // mmap.PAGESIZE), dtype=int)
    excess = held.sum() - cap
    with open(entry, "rb") as file:
        for index in rng.permutation(range(-(-first // HUGE_PAGE), size // HUGE_PAGE)).tolist():
            if excess > 0 and held[index]:
                at = index * HUGE_PAGE
                libc.madvise(ctypes.c_void_p(region.address + at), ctypes.c_size_t(HUGE_PAGE), mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), at, HUGE_PAGE, os.POSIX_FADV_DONTNEED)
                excess -= held[index]


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def prose(model: Path, count: int) -> list[int]:
    """A trained model chooses its experts by what it reads, so random tokens would not do."""
    tokenizer = Tokenizer(open_gguf(model))
    tokens = ([] if tokenizer.bos is None else [tokenizer.bos]) + tokenizer.encode(LICENCE)
    if len(tokens) < count:
        raise SystemExit(f"these turns take {count} tokens, and the text has {len(tokens)}")
    return tokens


def experts(model: Path, options: argparse.Namespace) -> None:
    """A cgroup would need privileges, so this evicts between the steps what the system would evict during them."""
    if not any(weight.experts for weight in load_model(open_gguf(model)).graph.weights):
        raise SystemExit(f"{model.name} has no experts")
    packing.weight_cache = WeightCache(weights_folder())
    counts = [256] * 2 + [1] * 4 * options.turns
    total = sum(counts)
    pages = range(pages_for(total))
    text = prose(model, total) if options.model else np.random.default_rng(0).integers(20, 30000, total).tolist()

    def run(name: str, cap: int | None) -> list[bytes]:
        graph = load_model(open_gguf(model)).graph
        with mock.patch.object(prepared, "available_memory", return_value=cap or sys.maxsize):
            shard = CpuShard(graph, range(len(graph.layers)))
        shard.state.reserve(1 << 30)
        [region], [entry] = (each for each in shard.weights.regions if isinstance(each, FileRegion)), entries()
        stacks = sum(weight.data.size for weight in graph.weights if weight.experts)  # the end of an entry
        evict(entry)  # only for its sync: pages that are mapped stay
        steps, rows, position = [], [], 0
        for count in counts:
            tokens = text[position : position + count]
            if cap:
                trim(region, entry, region.bytes.size - stacks, cap - PRIVATE_BYTES, np.random.default_rng(position))
            step = shard.start([Lane(tokens, position, PageTables(pages, pages), [count - 1], logits=1)])
            before, began = bytes_read(), time.perf_counter()
            result = step.run()
            steps.append((time.perf_counter() - began, (bytes_read() - before) / 1e6))
            assert isinstance(result, StepResult)
            rows.append(result.hidden.tobytes())
            position += count
        (reading, read), (writing, each) = steps[1], np.median(steps[2:], axis=0)
        print(f"{name}: prefill {256 / reading:.1f} tokens/s, reading {read:.0f} MB;", end=" ")
        print(f"decode {1 / writing:.1f} tokens/s, reading {each:.0f} MB for each", flush=True)
        return rows

    cap = model.stat().st_size // 2
    expected = run("in memory", None)
    gc.collect()
    assert run(f"in {cap / 1e9:.2f} GB", cap) == expected, "the bits differ"


def main() -> None:
    rows = {row.__name__: row for row in (start, decode, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["start", "decode"])
    parser.add_argument("--model", help="a trained model, in place of a random one")
    parser.add_argument("--shape", choices=SHAPES, help="default: llama-1B, and deepseek2 for `experts`")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if options.model and (options.shape or options.layers):
        parser.error("--shape and --layers describe a random model, so they do not go with --model")
    shapes = {name: options.shape or ("deepseek2" if name == "experts" else "llama-1B") for name in options.rows}
    models = {
        name: resolve_model(options.model) if options.model else random_model(shape, "Q4_K_M", options.layers)
        for name, shape in shapes.items()
    }
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:  # /tmp may be in memory
        os.environ["TOKEND_CACHE"] = scratch
        for name, model in models.items():
            print(f"{model.stem}, {model.stat().st_size / 1e9:.2f} GB", flush=True)
            rows[name](model, options)


if __name__ == "__main__":
    main()
