"""Where one CPU step's time goes, op by op, against memory bandwidth and the products' peak.

usage: bin/bench ops [--model M] [--tokens N] [--depth N] [--threads N] [--turns N] [--against LIBRARY]

Each op is called alone, which adds about a microsecond to it. An op's floor is the longer of its bytes over the
measured bandwidth, and its multiply-adds over the best rate that any product reached in a full chunk.

LIBRARY is a copy of kernels/cpu/_native.*.so from before a change to the kernels. It must have the same structs and
panels. The last column is then each op's time over that library's.
"""

import argparse
import ctypes
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from limits import read_bandwidth

from tokend.kernels.backend import Lane
from tokend.kernels.cpu import abi
from tokend.kernels.cpu.backend import CpuShard, CpuStep
from tokend.kernels.cpu.library import plan_runner
from tokend.kernels.cpu.machine import default_threads
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import WeightType
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model


class Cost(NamedTuple):
    seconds: float
    bytes: float
    multiply_adds: float


def matrix_bytes(matrix: abi.Matrix) -> int:
    kind = WeightType(matrix.type)
    return int(matrix.rows * matrix.columns // kind.block_weights * kind.block_bytes)


def describe(op: abi.Op, counts: list[int], lane: Lane) -> tuple[str, float, float]:
    """Its name, the bytes of weights or state that it reads, and its multiply-adds."""
    arguments = abi.OP_KINDS[op.kind].from_address(op.arguments)
    if isinstance(arguments, abi.ProjectOp):
        projections = arguments.projections[: arguments.count]
        matrices = [matrix for one in projections for matrix in (one.matrix, one.up) if matrix.data]
        rows, columns = sum(matrix.rows for matrix in matrices), matrices[0].columns
        name = f"product {rows} x {columns} {WeightType(matrices[0].type).name}"
        return name, sum(map(matrix_bytes, matrices)), rows * columns * counts[projections[0].out.set]
    if isinstance(arguments, abi.ExpertsOp):
        matrices, routes = [arguments.gate, arguments.up, arguments.down], counts[arguments.out.set] * arguments.used
        read = sum(map(matrix_bytes, matrices)) * min(routes, arguments.scores.width)
        return "experts", read, routes * sum(matrix.rows * matrix.columns for matrix in matrices)
    if isinstance(arguments, abi.AttendOp):
        cache, depth = arguments.cache, lane.start + len(lane.tokens) / 2
        seen = min(depth, cache.window or depth)
        return (
            "attention",
            4 * seen * cache.heads * cache.head_size,
            2 * seen * arguments.q.width * counts[arguments.q.set],
        )
    return type(arguments).__name__.removesuffix("Op").lower(), 0, 0


def timed_op(run: Callable[..., int], shard: CpuShard, step: CpuStep, index: int) -> float:
    start = time.perf_counter()
    run(shard.plan.ops, index, index + 1, ctypes.byref(step.frame.batch), None)
    return time.perf_counter() - start


def profile(shard: CpuShard, lane: Lane, repeats: int) -> dict[str, Cost]:
    ops, turns = shard.plan.ops, []
    for _ in range(repeats):
        step = shard.start([lane])
        turns.append([timed_op(shard.run_plan, shard, step, index) for index in range(len(ops))])
        shard.spare_frame = step.frame
    costs = defaultdict(list)
    for op, own in zip(ops, zip(*turns, strict=True), strict=True):
        name, read, multiply_adds = describe(op, step.tables.counts, lane)
        costs[name].append((statistics.median(own), read, multiply_adds))
    return {name: Cost(*map(sum, zip(*parts, strict=True))) for name, parts in costs.items()}


def compare(shard: CpuShard, lane: Lane, repeats: int, other: Callable[..., int]) -> dict[str, float]:
    """Each op's time over the other build's.

    In a pair of steps, the builds take turns from layer to layer. If one step is slower, that raises one layer's ratio
    and lowers the next one's, so it cancels in their product.
    """
    ops, ratios = shard.plan.ops, defaultdict(list)
    for _ in range(repeats):
        times = [[0.0, 0.0] for _ in ops]
        for first_side in 0, 1:
            step, side = shard.start([lane]), first_side
            for index, op in enumerate(ops):
                times[index][side] = timed_op(other if side else shard.run_plan, shard, step, index)
                side ^= abi.OP_KINDS[op.kind] is abi.AttendOp
            shard.spare_frame = step.frame
        for op, (ours, theirs) in zip(ops, times, strict=True):
            ratios[describe(op, step.tables.counts, lane)[0]].append(ours / theirs)
    return {name: statistics.median(a * b for a, b in pairwise([*own, own[0]])) ** 0.5 for name, own in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--depth", type=int, default=256)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--turns", type=int)
    parser.add_argument("--against", type=Path)
    args = parser.parse_args()
    graph = load_model(open_gguf(resolve_model(args.model))).graph
    shard = CpuShard(graph, range(len(graph.layers)), args.threads)
    pages = list(range((args.depth + args.tokens + shard.chunk_tokens) // PAGE_TOKENS + 1))
    shard.state.reserve(len(pages) * sum(map(graph.state.unit_bytes, Pool)))
    for region in shard.state.regions.values():
        region.bytes[:] = 0  # or every read would meet the system's one page of zeros

    def lane(start: int, count: int) -> Lane:
        tokens, resume = [index * 7 % graph.vocab for index in range(count)], 0 if start else None
        return Lane(tokens, start, PageTables(pages, pages), [count - 1], 1, resume, [(count - 1, 1)])

    chunk, bandwidth = profile(shard, lane(0, shard.chunk_tokens), 3), read_bandwidth(args.threads)
    timed, turns = lane(args.depth, args.tokens), args.turns or max(3, 50 // args.tokens)
    costs, ratios = profile(shard, timed, turns), {}
    if args.against:
        ratios = compare(shard, timed, turns, plan_runner(shard.instruction_set, ctypes.CDLL(args.against.resolve())))
    peak = max(cost.multiply_adds / cost.seconds for cost in [*chunk.values(), *costs.values()])
    total = sum(cost.seconds for cost in costs.values())
    print(f"{total * 1000:.1f} ms a step; reads reach {bandwidth / 1e9:.1f} GB/s, products {peak / 1e9:.0f} GMAC/s\n")
    print(f"{'op':32} {'ms':>8} {'share':>6} {'GB/s':>6} {'GMAC/s':>7} {'floor':>6}", "against" if ratios else "")
    for name, (seconds, read, multiply_adds) in sorted(costs.items(), key=lambda item: -item[1].seconds):
        floor = max(read / bandwidth, multiply_adds / peak) / seconds
        rates = f"{read / seconds / 1e9:6.1f} {multiply_adds / seconds / 1e9:7.1f} {floor:6.0%}" if read else ""
        against = f"{ratios[name]:7.3f}" if ratios else ""
        print(f"{name:32} {seconds * 1000:8.2f} {seconds / total:6.1%} {rates:21}", against)


if __name__ == "__main__":
    main()
