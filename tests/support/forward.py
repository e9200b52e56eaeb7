"""A model's logits straight from a backend, with no engine in between."""

import numpy as np

from tokend.kernels.backend import Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model
from tokend.models.lora import open_loras


def forward(path, tokens, device="reference", chunk=50, ctx=None, loras=()):
    """A row for each token. It runs in chunks, so that the stored state counts too."""
    graph = load_model(open_gguf(path), ctx, open_loras(loras)).graph
    backend = open_backend(graph, device, threads=1)
    units = -(-len(tokens) // PAGE_TOKENS) + 2
    full, window, recurrent = sizes = [graph.state.unit_bytes(pool) for pool in Pool]
    backend.state.reserve(units * sum(sizes))
    pages = PageTables(range(units) if full else (), range(units) if window else ())
    rows, slot = [], None
    for number, start in enumerate(range(0, len(tokens), chunk)):
        part = tokens[start : start + chunk]
        saves = [(len(part) - 1, number % 2)] if recurrent else []
        logits = backend.start([Lane(part, start, pages, range(len(part)), len(part), slot, saves)]).run().logits
        rows += [logits.read(row).copy() for row in range(len(part))]
        slot = number % 2 if recurrent else None
    backend.close()
    return np.stack(rows)


def relative_errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
