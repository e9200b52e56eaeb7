"""From an encoder's rows to its answer: which rows are pooled, and the layers that follow."""

from enum import IntEnum
from itertools import count, takewhile

import numpy as np
from msgspec import Struct

from tokend.kernels import elementary
from tokend.kernels.errors import Unsupported
from tokend.kernels.graph import Activation, Graph, Linear, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.weights import Floats
from tokend.models.encoders.adapter import EncoderAdapter
from tokend.models.gguf_file import GGUFFile

_Layers = list[tuple[Linear, Activation | None]]


class Pooling(IntEnum):
    """By llama.cpp's numbers."""

    NONE = 0
    MEAN = 1
    FIRST = 2
    LAST = 3
    RANK = 4  # a classifier scores the row that has seen the whole input


def gives_vectors(file: GGUFFile) -> bool:
    """By the header alone."""
    pooling = file.metadata.get(f"{file.metadata.get('general.architecture')}.pooling_type")
    return pooling in (Pooling.MEAN, Pooling.FIRST, Pooling.LAST)


class Readout(Struct, frozen=True, eq=False):
    pooling: Pooling  # MEAN, FIRST or LAST
    head: Graph | None
    width: int  # of what the head gives. A reranker's is 1 for a score, or 2 for the logits of "yes" and "no"
    reranks: bool


def read_readout(adapter: EncoderAdapter) -> Readout:
    metadata, tensors = adapter.metadata, adapter.tensors
    pooling = Pooling(metadata.count("pooling_type", Pooling.NONE.value, least=0, most=max(Pooling).value))
    classifies = "cls" in tensors or "cls.output.weight" in tensors
    # llama.cpp's converter writes no pooling type for a BERT reranker, and leaves it to a flag.
    reranks = pooling is Pooling.RANK or classifies
    if reranks:
        pooling, layers = Pooling.LAST if adapter.causal else Pooling.FIRST, _classifier(adapter)
    elif pooling is Pooling.NONE:
        raise metadata.unsupported("pooling_type", "nothing says how its tokens' rows become one vector")
    else:
        layers = _dense_layers(adapter)

    def layer(ops: Ops, x: Rows, index: int) -> Rows:
        linear, activation = layers[index]
        (x,) = ops.linear(x, linear)
        return x if activation is None else ops.activate(x, activation)

    head = Ops().record_encoder(lambda ops: ops.given(adapter.width), layer, len(layers)) if layers else None
    return Readout(pooling, head, head.hidden.width if head else adapter.width, reranks)


def mean(rows: Floats) -> Floats:
    return (elementary.total(rows) / len(rows)).astype(np.float32)[np.newaxis]


def unit_vectors(rows: Floats) -> Floats:
    lengths = np.sqrt(elementary.total(np.square(rows.T, dtype=np.float64)))
    with np.errstate(invalid="ignore"):
        return (rows / lengths[:, np.newaxis]).astype(np.float32)


def relevance(rows: Floats) -> Floats:
    """Of two logits it is their difference, whose sigmoid is the probability of the first."""
    return rows[:, 0] if rows.shape[1] == 1 else rows[:, 0] - rows[:, 1]


def _dense_layers(adapter: EncoderAdapter) -> _Layers:
    """sentence-transformers' modules after pooling, by their numbers. Only tokend's converter writes an activation."""
    layers: _Layers = []
    for name in takewhile(adapter.tensors.__contains__, (f"dense_{number}" for number in count(2))):
        squashed = adapter.metadata.choice(f"{name}_activation", "none", "tanh") == "tanh"
        layers.append((adapter.tensors.linear(name), Activation.TANH if squashed else None))
    return layers


def _classifier(adapter: EncoderAdapter) -> _Layers:
    metadata, tensors = adapter.metadata, adapter.tensors
    layers: _Layers = []
    if not adapter.causal:
        if "cls" not in tensors or "cls.output.weight" not in tensors:
            raise Unsupported(
                "it is a reranker without its pooler (cls.weight before cls.output.weight), so its scores would be "
                "wrong: llama.cpp's converter drops it, and tokend's keeps it when given the original repository"
            )
        metadata.choice("classifier.activation", "tanh")
        if metadata.count("classifier.pooling_type", Pooling.FIRST.value) != Pooling.FIRST:
            raise metadata.unsupported("classifier.pooling_type", "this architecture's classifier reads its first row")
        layers.append((tensors.linear("cls"), Activation.TANH))
    weight = tensors.weight("cls.output.weight")
    bias = tensors.floats("cls.output.bias", weight.rows) if "cls.output.bias" in tensors else None
    if weight.rows != 1 and (weight.rows, metadata.names("classifier.output_labels")) != (2, ["yes", "no"]):
        raise Unsupported(f"it sorts texts into {weight.rows} classes, where a reranker gives one score")
    return [*layers, (Linear(weight, bias), None)]
