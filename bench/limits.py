"""What bounds a step: the bytes that it must read, and the speed at which this machine reads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokend.kernels.cpu.machine import Region
from tokend.kernels.graph import Attention, Embed, Experts, Graph
from tokend.kernels.state import PAGE_TOKENS


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of several passes, on all threads, over far more memory than any cache holds."""
    memory = Region(1 << 30, "measuring bandwidth").bytes
    memory[:] = 1
    parts, best = np.array_split(memory.view(np.uint32), threads), float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - start)
    return memory.size / best


def bytes_per_token(graph: Graph, depth: int) -> float:
    """The weights, keys and values that one decode step reads."""
    total = 0.0
    for node in graph.nodes():
        if isinstance(node, Attention):
            total += min(depth, node.cache.window or depth) * node.cache.page_bytes / PAGE_TOKENS
        elif not isinstance(node, Embed):
            share = node.used / node.scores.width if isinstance(node, Experts) else 1
            total += share * sum(weight.data.size for weight in node.weights())
    return total
