"""What every kind of head is to the drafts that run it, and the parts that it takes from its model."""

import numpy as np
from msgspec import Struct

from tokend.kernels.graph import Embed, Graph, Linear, Project
from tokend.kernels.weights import Floats, Weight
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.load import Model


class Trunk(Struct, frozen=True, eq=False):
    """The weights that a head shares with its model. They are the model's own objects, so backends load them once."""

    embedding: Weight
    output: Linear
    output_norm: Floats
    eps: float

    @property
    def width(self) -> int:
        return self.embedding.columns

    def normalized(self, hidden: Floats) -> Floats:
        """The model's hidden rows as every head reads them: after the output norm."""
        mean_squares = np.add.accumulate(np.square(hidden), axis=1)[:, -1] / self.width  # in order, on any machine
        return np.asarray(hidden / np.sqrt(mean_squares + self.eps)[:, None] * self.output_norm, np.float32)


class Head(Struct, frozen=True, eq=False):
    """A row of `graph` has a token, and is given the normalized hidden row that this token was drawn from.

    Its logits are for the token after. The first `trunk.width` columns of its own hidden row are what the next row of
    a draft is given, since the model has not run that far.
    """

    graph: Graph
    trunk: Trunk


def trunk_of(model: Model, eps_key: str) -> Trunk:
    """A LoRA adapter's changes are left out."""
    tables = (node.table for node in model.graph.embed if isinstance(node, Embed))
    linears = (node.linear for node in model.graph.head if isinstance(node, Project))
    embedding = next(table for table in tables if table.name == "token_embd.weight")
    output = next(linear for linear in linears if linear.weight.name in ("output.weight", embedding.name))
    gain = Tensors(model.file).floats("output_norm", embedding.columns)
    return Trunk(embedding, output, gain, Metadata(model.file.metadata, model.family).number(eps_key))
