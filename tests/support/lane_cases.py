"""Graphs whose rows bring embeddings, positions and spans: a language model that sees images, and an encoder."""

import functools

import numpy as np
from op_cases import VOCAB, Maker

from tokend.kernels.backend import Lane
from tokend.kernels.encoder import EncoderInput
from tokend.kernels.graph import WHOLE_SPAN, Activation, Rope
from tokend.kernels.state import PageTables, Pool

WIDTH, LENGTH = 24, 330
IMAGES = [(3, 8), (8, 20), (30, 300)]  # two that touch, and one that crosses a segment of attention
ROPE = Rope(np.float32([1, 0.5, 0.1, 0.05, 0.01]), False, axes=np.array([0, 1, 2, 1, 0]))


@functools.cache
def seeing_graph():
    """Its layers see a whole span, a few rows of it through a window, and none of it."""
    make = Maker()

    def embed(ops):
        x = ops.given(WIDTH, otherwise=ops.scale(ops.embed(make.linear(VOCAB, WIDTH).weight), 4.0))
        return ops.add(x, ops.embed(make.linear(LENGTH, WIDTH).weight, by_position=True, axis=2))

    def layer(ops, x, index):
        window, lookahead = [(None, WHOLE_SPAN), (21, 4), (None, 0)][index]
        q, k, v = make.project(x, 24, 12, 12)
        q = ops.scale_by_position(q, 0.2, 7)
        x = ops.add(x, ops.attention(q, k, v, ops.kv_cache(1, 12, window), rope=ROPE, lookahead=lookahead))
        return ops.add(x, ops.given(WIDTH, start=WIDTH)) if index == 2 else x

    return make.ops.record(embed, layer, lambda _, x: make.project(x, VOCAB)[0], 3)


def seeing_lane(start, stop, outputs=None, first_page=0):
    """Part of one context. Its ends must not be inside an image."""
    rng = np.random.default_rng(2)
    tokens, embeddings = rng.integers(VOCAB, size=LENGTH), rng.standard_normal((LENGTH, 2 * WIDTH), np.float32)
    positions = rng.integers(LENGTH, size=(LENGTH, 3), dtype=np.int32)
    images = [(a, b) for a, b in IMAGES if start <= a < stop]
    pages = range(first_page, first_page + 11)
    return Lane(
        tokens[start:stop].tolist(),
        start,
        PageTables(pages, pages),
        range(stop - start) if outputs is None else outputs,
        embeddings=[(a - start, embeddings[a:b]) for a, b in images],
        positions=positions[start:stop],
        spans=[(a - start, b - start) for a, b in images],
    )


def reserved(backend):
    backend.state.reserve(100 * sum(map(backend.state.layout.unit_bytes, Pool)))
    return backend


@functools.cache
def encoder_graphs():
    """A body with full and symmetric windowed attention, and a head for pairs of its rows."""
    body, head = Maker(), Maker()

    def embed(ops):
        return ops.given(WIDTH, otherwise=ops.scale(ops.embed(body.linear(VOCAB, WIDTH).weight), 4.0))

    def layer(ops, x, index):
        window, lookahead = (6, 5) if index % 2 else (None, WHOLE_SPAN)
        cache = ops.scratch_cache(2, 12, window)
        return ops.add(x, ops.attention(*body.project(x, 24, 24, 24), cache, rope=ROPE, lookahead=lookahead))

    def project(ops, x, _):
        return ops.activate(head.project(x, 9)[0], Activation.GELU_ERF)

    return body.ops.record_encoder(embed, layer, 3), head.ops.record_encoder(lambda o: o.given(2 * WIDTH), project, 1)


def encoder_inputs():
    rng = np.random.default_rng(3)

    def pairs(rows):
        return rows.reshape(-1, 2 * WIDTH)

    return [
        EncoderInput(rng.integers(VOCAB, size=40).tolist(), pool=pairs),
        EncoderInput([5, 6, 7], outputs=[0, 2], pool=pairs),
        EncoderInput(
            embeddings=rng.standard_normal((16, WIDTH), np.float32),
            positions=rng.integers(9, size=(16, 3), dtype=np.int32),
            pool=pairs,
        ),
    ]
