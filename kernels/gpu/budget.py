"""How a GPU's memory is shared out. Unlike the host's, it is taken whether or not it is used."""

from bisect import bisect_right
from collections.abc import Mapping

from tokend.kernels.graph import Graph
from tokend.kernels.split.cuts import allowed_cuts
from tokend.kernels.state import PAGE_TOKENS, Pool, StateLayout

_USUAL_CONTEXT = 8192  # tokens that a GPU is left room for, unless --ctx says how many
_HEADROOM_BYTES = 3 << 29  # for graphs, the sampler, many rows of logits, and steps that are set aside
_CHUNK_PAGES = 64
_FIRST_SLOTS = 8
_PAGES_PER_SLOT = 16
_SPARE_PAGES = 2  # a context's last page, and one to copy it into
_BACKGROUND_TOKENS = 1 << 16
_GROWTH = 1.17  # no quantized type takes more than this on the GPU, for each byte in the file
_SCRATCH_BYTES = 1 << 29  # a guess at a large model's, which only lowering it would tell


def wanted_context(asked: int | None, trained: int) -> int:
    return asked or min(trained, _USUAL_CONTEXT)


def cache_budget(free: int) -> int:
    return free - min(free // 2, max(_HEADROOM_BYTES, free // 10))


def background_budget(layout: StateLayout, default: int, context: int | None) -> int:
    """For a daemon that outlives its command, on a card that the user wants for other things too."""
    modest = min(default // 3, bytes_for(layout, _BACKGROUND_TOKENS))
    return min(default, max(modest, bytes_for(layout, context or _USUAL_CONTEXT)))


def bytes_for(layout: StateLayout, tokens: int) -> int:
    return size_of(layout, _units(layout, tokens // PAGE_TOKENS + _SPARE_PAGES))


def size_of(layout: StateLayout, units: Mapping[Pool, int]) -> int:
    return sum(count * layout.unit_bytes(pool) for pool, count in units.items())


def partition(layout: StateLayout, budget: int) -> dict[Pool, int]:
    """The pools divide the budget, for as many tokens as fit."""
    pages = bisect_right(range(budget + 1), budget, key=lambda pages: size_of(layout, _units(layout, pages))) - 1
    return _units(layout, pages)


def _units(layout: StateLayout, pages: int) -> dict[Pool, int]:
    """Beyond a few whole windows, window layers keep a quarter of the tokens. Recurrent layers keep checkpoints."""
    working_set = 4 * ((layout.window or 0) // PAGE_TOKENS + _CHUNK_PAGES)
    wanted = {
        Pool.FULL: pages,
        Pool.WINDOW: min(pages, working_set + pages // 4),
        Pool.RECURRENT: min(2 + pages // 2, _FIRST_SLOTS + pages // _PAGES_PER_SLOT) if pages else 0,
    }
    return {pool: count if layout.unit_bytes(pool) else 0 for pool, count in wanted.items()}


def first_fitting_layer(graph: Graph, free: int, tokens: int, spare: int = 0) -> int | None:
    """The earliest from which the rest of the model fits, with its state for that many tokens and `spare` bytes."""
    for first in [0, *allowed_cuts(graph)]:
        stage = graph.stage(range(first, len(graph.layers)))
        weights = {weight for node in (*stage.nodes, *graph.head) for weight in node.weights()}
        left = free - int(_GROWTH * sum(weight.data.nbytes for weight in weights)) - _SCRATCH_BYTES
        if cache_budget(left) >= bytes_for(stage.state, tokens) + spare and left > 0:
            return first
    return None
