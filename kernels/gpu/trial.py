"""Runs a model's first layers on a GPU before it is trusted: against the CPU, and one row against many."""

from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from tokend.kernels.backend import Lane, Shard, StepResult
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.gpu.backend import CudaShard
from tokend.kernels.gpu.budget import bytes_for
from tokend.kernels.gpu.faults import GpuFailure
from tokend.kernels.graph import AXES, Attention, Embed, Graph, Node, Rows, Scale
from tokend.kernels.split.values import on_host
from tokend.kernels.state import PAGE_TOKENS, PageTables
from tokend.kernels.weights import Floats

ROWS = 260  # enough to cross a span of attention
_SINGLE_ROWS = 3  # a plan is launched, then captured, then replayed
# The CPU rounds activations to 8 bits, which moves a row by a few hundredths. A faulty kernel moves it by far more.
_TOLERANCE = 0.15


def try_gpu(model: Graph, index: int, threads: int | None = None, rows: int = ROWS, exact: bool = True) -> None:
    """Raises GpuFailure if its numbers are wrong, or if they are to be `exact` and depend on the batch."""
    graph, layers = _first_layers(model, rows)
    budget = bytes_for(graph.stage(layers).state, 4 * rows + 8 * PAGE_TOKENS)
    with closing(CpuShard(graph, layers, threads)) as cpu:
        cpu.state.reserve(budget)
        expected = _run(cpu, graph, [0, rows], 0)
    with closing(CudaShard(graph, layers, index, warm=False)) as gpu:
        gpu.state.allocate(budget)
        singly = _run(gpu, graph, [0, *range(rows - _SINGLE_ROWS, rows + 1)], 0)
        together = _run(gpu, graph, [0, rows], 1)
    for wanted, one, many in zip(expected, singly, together, strict=True):
        error, same = _error(many, wanted), np.array_equal(one, many, equal_nan=True)
        if not same:  # so few rows are otherwise no evidence: most of them may have met near ties
            error = max(error, _error(one[-_SINGLE_ROWS:], wanted[-_SINGLE_ROWS:]))
        if error > _TOLERANCE:
            by = f"by {error:.0%}" if np.isfinite(error) else "and are not finite"
            raise GpuFailure(gpu.device, f"its results for the model's first layers differ from the CPU's {by}")
        if exact and not same:
            raise GpuFailure(gpu.device, "its results for a token alone and in a batch are not the same bits")


def _first_layers(model: Graph, rows: int) -> tuple[Graph, range]:
    """Up to the first that attends. A shard of them also gives the attention's result, which a residual would mask."""
    attentions = ((at, node) for at, layer in enumerate(model.layers) for node in layer if isinstance(node, Attention))
    last, attention = next(attentions, (0, None))
    probe = () if attention is None else (Scale(Rows(-1, attention.out.width), attention.out, 1.0),)
    vocab = min(model.vocab, rows)
    first = (model.vocab - vocab) // 4  # ordinary tokens: the ends of a vocabulary hold ones that were never trained

    def shortened(node: Node) -> Node:
        if isinstance(node, Embed) and not node.by_position:
            return replace(node, table=node.table.row_range(first, first + vocab))
        return node

    graph = replace(model, embed=tuple(map(shortened, model.embed)), layers=(*model.layers, probe), vocab=vocab)
    return graph, range(last + 1)


def _run(shard: Shard, graph: Graph, edges: Sequence[int], context: int) -> list[Floats]:
    """All the rows of each value that the shard gives, from a step between each two edges. Contexts share no page."""
    count = -(-edges[-1] // PAGE_TOKENS)
    pages = range(context * count, (context + 1) * count)
    positions = np.arange(edges[-1], dtype=np.int32)[:, None].repeat(AXES, axis=1)
    for node in graph.embed:
        if isinstance(node, Embed) and node.by_position:
            positions[:, node.axis] %= node.table.rows
    reads_tokens = any(isinstance(node, Embed) and not node.by_position for node in graph.embed)
    patches = np.random.default_rng(0).random((edges[-1], 0 if reads_tokens else graph.embedding_width), np.float32)
    steps = []
    for slot, (start, stop) in enumerate(pairwise(edges)):
        lane = Lane(
            [position % graph.vocab for position in range(start, stop)],
            start,
            PageTables(pages, pages),
            resume=slot - 1 if start else None,
            saves=[(stop - start - 1, slot)],
            embeddings=[(0, 2 * patches[start:stop] - 1)] if patches.size else (),
            positions=positions[start:stop],
        )
        given = shard.start([lane]).run()
        assert given is not None and not isinstance(given, StepResult)
        steps.append([on_host(value) for value in given])
    return [np.concatenate(pieces) for pieces in zip(*steps, strict=True)]


def _error(found: Floats, wanted: Floats) -> float:
    """The median of the rows' relative errors, since a near tie between experts may rightly move a few rows far."""
    sound = np.isfinite(wanted).all(axis=1)  # where the CPU's are not, the file is to blame
    ours, theirs = found[sound].astype(np.float64), wanted[sound].astype(np.float64)
    if not np.isfinite(ours).all():
        return float("inf")
    errors = np.linalg.norm(ours - theirs, axis=1) / np.maximum(np.linalg.norm(theirs, axis=1), 1e-30)
    return float(np.median(errors)) if len(errors) else 0.0
