"""Runs an encoder: whole inputs go in, pooled rows come out, and no state is kept."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import cast

from msgspec import Struct

from tokend.kernels.backend import Backend, Interrupt, Lane, Positions, Step
from tokend.kernels.devices import open_shard, parse_devices
from tokend.kernels.graph import Graph
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import Floats

MAX_ROWS = 32768  # of one step, with each input's rounded up to whole pages
_PAGES = MAX_ROWS // PAGE_TOKENS


class EncoderInput(Struct, frozen=True, eq=False):
    """Rows that see each other, as far as each layer's lookahead goes. It has tokens, embeddings or both."""

    tokens: Sequence[int] = ()
    embeddings: Floats | None = None  # [rows, the body's embedding width]
    positions: Positions | None = None
    outputs: Sequence[int] | None = None  # rising indexes of the rows that are wanted; by default, all
    # From those rows to the ones that go on. It runs on the host, so for its bits to be the same on every machine it
    # keeps to + - * / and square roots in a fixed order, which rules out BLAS.
    pool: Callable[[Floats], Floats] | None = None

    def __len__(self) -> int:
        return len(self.tokens) if self.embeddings is None else len(self.embeddings)


class _Pass:
    """One graph on a device. Its caches last no longer than a layer, so every step uses the same pages."""

    def __init__(self, graph: Graph, device: str, threads: int | None) -> None:
        self.backend = cast(Backend, open_shard(graph, range(len(graph.layers)), device, threads))
        self._layout = layout = self.backend.state.layout
        spare = 4 if layout.window else 1  # a GPU gives the window pool as little as a quarter of the other's pages
        self.backend.state.reserve(spare * _PAGES * sum(map(layout.unit_bytes, Pool)))

    def start(self, inputs: Sequence[EncoderInput]) -> Step:
        edges = accumulate((-(-len(one) // PAGE_TOKENS) for one in inputs), initial=0)
        pages = [range(*run) for run in pairwise(edges)]
        return self.backend.start(list(map(self._lane, inputs, pages)))

    def _lane(self, one: EncoderInput, pages: range) -> Lane:
        full, window = (pages if self._layout.unit_bytes(pool) else () for pool in (Pool.FULL, Pool.WINDOW))
        return Lane(
            one.tokens if len(one.tokens) else [0] * len(one),
            0,
            PageTables(full, window),
            _outputs(one),
            embeddings=() if one.embeddings is None else [(0, one.embeddings)],
            positions=one.positions,
            spans=[(0, len(one))],
        )


def _outputs(one: EncoderInput) -> Sequence[int]:
    return range(len(one)) if one.outputs is None else one.outputs


class EncoderStep:
    """As a `Step`: others may run while it is set aside, and to drop it, forget it."""

    def __init__(self, passes: Sequence[_Pass], inputs: Sequence[EncoderInput]) -> None:
        first, *self._later = passes
        self._inputs, self._step = inputs, first.start(inputs)

    def run(self, interrupt: Interrupt | None = None) -> list[Floats] | None:
        """The rows of each input, or None soon after `interrupt` is set. Each call makes some progress."""
        while (result := self._step.run(interrupt)) is not None:
            edges = accumulate((len(_outputs(one)) for one in self._inputs), initial=0)
            pieces = (result.hidden[start:stop] for start, stop in pairwise(edges))
            pooled = [one.pool(rows) if one.pool else rows for one, rows in zip(self._inputs, pieces, strict=True)]
            if not self._later:
                return pooled
            self._inputs = [EncoderInput(embeddings=rows) for rows in pooled]
            self._step = self._later.pop(0).start(self._inputs)
        return None


class Encoder:
    """An input's bits do not depend on the others in its step. Run it on the thread that runs the model's steps."""

    def __init__(self, passes: Sequence[_Pass]) -> None:
        self._passes = passes
        body = passes[0].backend
        self.device, self.arithmetic, self.chunk_tokens = body.device, body.arithmetic, body.chunk_tokens

    def start(self, inputs: Sequence[EncoderInput]) -> EncoderStep:
        return EncoderStep(self._passes, inputs)

    def close(self) -> None:
        for one in self._passes:
            one.backend.close()


def open_encoder(body: Graph, head: Graph | None, device: str, threads: int | None = None) -> Encoder:
    """Both graphs come from `Ops.record_encoder`, and the head is given the body's pooled rows as its embeddings.

    Of several devices, the first holds the whole encoder.
    """
    first = parse_devices(device)[0]
    return Encoder([_Pass(graph, first, threads) for graph in (body, head) if graph is not None])
