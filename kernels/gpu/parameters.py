"""A shard's weights on its device, each loaded once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokend.kernels.gpu.matrices import lay_out, pack, packed_shape
from tokend.kernels.gpu.ops.matmul import Matrix
from tokend.kernels.graph import Linear
from tokend.kernels.weights import Weight


class Parameters:
    """On torch's `meta` device it reads nothing, and only counts bytes."""

    def __init__(self, place: torch.device, beside: "Parameters | None" = None) -> None:
        """Matrices that `beside` holds are neither loaded again nor counted."""
        self._place = place
        self._shared: dict[tuple[Weight, ...], Tensor] = {} if beside is None else beside._words
        self._words: dict[tuple[Weight, ...], Tensor] = {}
        self._matrices: dict[tuple[object, ...], Matrix] = {}
        # By the array's id, which is its own for as long as the graph holds the array.
        self._floats: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        biases = [matrix.bias for matrix in self._matrices.values() if matrix.bias is not None]
        return sum(tensor.nbytes for tensor in (*self._words.values(), *self._floats.values(), *biases))

    def matrix(self, linears: Sequence[Linear]) -> Matrix:
        """Weights of one form and width, stacked by rows."""
        key = tuple((linear.weight, id(linear.bias)) for linear in linears)
        if key not in self._matrices:
            weights = tuple(linear.weight for linear in linears)
            layout = lay_out(weights)
            self._matrices[key] = Matrix(layout, self._packed(weights), self._bias(linears, layout.rows))
        return self._matrices[key]

    def floats(self, array: np.ndarray | None) -> Tensor | None:
        if array is None:
            return None
        if id(array) not in self._floats:
            self._floats[id(array)] = torch.from_numpy(array.astype("float32", order="C")).to(self._place)
        return self._floats[id(array)]

    def _packed(self, weights: tuple[Weight, ...]) -> Tensor:
        if weights in self._shared:
            return self._shared[weights]
        if weights not in self._words:
            words = self._words[weights] = torch.empty(packed_shape(weights), dtype=torch.int32, device=self._place)
            if not words.is_meta:
                pack(weights, words)
        return self._words[weights]

    def _bias(self, linears: Sequence[Linear], rows: int) -> Tensor | None:
        if all(linear.bias is None for linear in linears):
            return None
        bias = torch.zeros(linears[0].weight.experts or 1, rows)
        first = 0
        for linear in linears:
            if linear.bias is not None:
                bias[:, first : first + linear.weight.rows] = torch.tensor(linear.bias)
            first += linear.weight.rows
        return bias.to(self._place)
