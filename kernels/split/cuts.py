"""Decides which layers each device holds."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from tokend.kernels.errors import BadRequest
from tokend.kernels.graph import Attention, Graph


def check_shares(shares: Sequence[float], devices: int) -> None:
    if len(shares) != devices:
        raise BadRequest(f"--split needs one share for each device: {devices}, not {len(shares)}")
    if not all(share > 0 for share in shares) or not math.isfinite(sum(shares)):
        raise BadRequest("--split takes numbers above 0, such as 3,1; to leave a device idle, do not name it")


def shares_by_memory(devices: Sequence[tuple[str, int]]) -> list[float]:
    """From the name and free bytes of each device's memory. Devices with the same memory have equal parts of it."""
    free = dict(devices)
    users = Counter(memory for memory, _ in devices)
    return [max(1, free[memory]) / users[memory] for memory, _ in devices]


def allowed_cuts(graph: Graph) -> list[int]:
    """The layers that a shard can start at: those where no cache has its writer before and a reader after."""
    writers: dict[int, int] = {}
    barred: set[int] = set()
    for index, layer in enumerate(graph.layers):
        for node in layer:
            if isinstance(node, Attention):
                barred.update(range(writers.setdefault(node.cache.index, index) + 1, index + 1))
    return [cut for cut in range(1, len(graph.layers)) if cut not in barred]


def divide_layers(graph: Graph, shares: Sequence[float]) -> list[range]:
    """A range for each share, as near to its proportion as the allowed cuts permit.

    Ranges are empty only where the model has too few places to cut, and then they are the last ones.
    """
    count, total = len(graph.layers), sum(shares)
    options = allowed_cuts(graph)
    ideals = [count * (part / total) for part in accumulate(shares[:-1])][: len(options)]
    cuts = []
    for later, ideal in zip(reversed(range(len(ideals))), ideals, strict=True):
        cuts.append(min((abs(cut - ideal), cut) for cut in options[: len(options) - later])[1])
        options = [cut for cut in options if cut > cuts[-1]]
    idle = len(shares) - 1 - len(cuts)
    if idle:
        logging.getLogger(__name__).warning(
            "the model divides into %d parts at most, so %d device(s) idle", len(cuts) + 1, idle
        )
    return [range(start, stop) for start, stop in pairwise([0, *cuts, count, *[count] * idle])]
