"""LoRA adapters as llama.cpp's converter writes them: each adds scale * B @ A to some of a model's matrices.

The two thin products run beside the matrix and are not merged into it. Merging would round the change away in a
quantized matrix, and would make a private copy of weights that daemons otherwise share.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokend.kernels.errors import BadModel, BadRequest, ModelMismatch, Unsupported
from tokend.kernels.graph import Activation, Linear, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.weights import Floats, Weight
from tokend.models.gguf_file import GGUFFile, open_gguf

MAX_ADAPTERS = 16
_A, _B = ".lora_a", ".lora_b"
_OUTPUT, _TABLE = "output.weight", "token_embd.weight"
_MERGE = "merge it into the model first, as llama.cpp's llama-export-lora does"


class Lora(Struct, frozen=True):
    file: GGUFFile
    scale: float  # the user's


class _Update(Struct, frozen=True, eq=False):
    a: Weight  # [rank, columns]; for an embedding table, [tokens, rank]
    b: Weight  # [rows, rank], which carries the scale


def open_loras(wanted: Sequence[tuple[Path, float]]) -> list[Lora]:
    if len(wanted) > MAX_ADAPTERS:
        raise BadRequest(f"--lora is given {len(wanted)} times, and the limit is {MAX_ADAPTERS}")
    loras = [Lora(open_gguf(path), scale) for path, scale in wanted]
    for file in (lora.file for lora in loras):
        if (file.metadata.get("general.type"), file.metadata.get("adapter.type")) != ("adapter", "lora"):
            raise BadModel(f"--lora: {file.path} is not a LoRA adapter, such as convert_lora_to_gguf.py writes")
        if file.metadata.get("adapter.alora.invocation_tokens"):
            raise Unsupported(f"--lora: {file.path} is an activated LoRA, which holds for only a part of a prompt")
    return loras


class LoraOps(Ops):
    """Records a model as its family's adapter describes it, with the updates of any LoRAs added to their products."""

    def __init__(self, model: GGUFFile, loras: Sequence[Lora]) -> None:
        super().__init__()
        self.loras = loras
        self.norms: dict[str, Floats] = {}  # by name, in place of the model's
        self._model = model
        self._updates: dict[str, list[_Update]] = {}  # by the name of the model's tensor
        self._unused: dict[str, Lora] = {}
        for lora in loras:
            self._read(lora)

    def refuse_unused(self) -> None:
        for name, lora in self._unused.items():
            raise Unsupported(f"--lora: {lora.file.path} changes {name}, where tokend cannot apply a LoRA; {_MERGE}")

    def embed(self, table: Weight, *, by_position: bool = False, axis: int = 0) -> Rows:
        x = super().embed(table, by_position=by_position, axis=axis)
        for update in self._take(table.name) if table.name.endswith(_TABLE) else ():
            x = super().linear_add(super().embed(update.a), Linear(update.b), residual=x)
        return x

    def linear(self, x: Rows, *linears: Linear) -> list[Rows]:
        updates = [list(self._updates_of(linear.weight)) for linear in linears]
        # All that reads x is recorded together, so that backends run it as one product.
        products = super().linear(x, *linears, *(Linear(update.a) for some in updates for update in some))
        results, thin = products[: len(linears)], iter(products[len(linears) :])
        for index, some in enumerate(updates):
            for update in some:
                results[index] = super().linear_add(next(thin), Linear(update.b), residual=results[index])
        return results

    def linear_add(self, x: Rows, linear: Linear, *, residual: Rows) -> Rows:
        y = super().linear_add(x, linear, residual=residual)
        for update in self._updates_of(linear.weight):
            y = super().linear_add(super().linear(x, Linear(update.a))[0], Linear(update.b), residual=y)
        return y

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: Activation) -> Rows:
        if not [*self._updates_of(gate.weight), *self._updates_of(up.weight)]:
            return super().gated(x, gate, up, activation)
        gates, ups = self.linear(x, gate, up)
        return self.multiply(self.activate(gates, activation), ups)

    def _take(self, name: str) -> list[_Update]:
        self._unused.pop(name, None)
        return self._updates.get(name, [])

    def _updates_of(self, weight: Weight) -> Iterator[_Update]:
        """`weight` is a matrix of the file, or a range of its rows. A rearranged copy gets none."""
        name = weight.name.partition("[")[0]
        if name == _TABLE:  # as a tied output matrix, which an update of the embedding leaves alone
            yield from self._take(_OUTPUT)
        elif name in self._updates and np.may_share_memory(weight.data, whole := self._model.weight(name).data):
            first = (weight.data.ctypes.data - whole.ctypes.data) // whole.strides[0]
            yield from (_Update(one.a, one.b.row_range(first, first + weight.rows)) for one in self._take(name))

    def _read(self, lora: Lora) -> None:
        file = lora.file
        theirs, ours = (one.metadata.get("general.architecture") for one in (file, self._model))
        if theirs != ours:
            raise self._mismatch(file, f"its architecture is {theirs}, and the model's is {ours}")
        if not file.tensors:
            raise BadModel(f"--lora: {file.path} holds no tensors")
        for name in dict.fromkeys(name.removesuffix(_A).removesuffix(_B) for name in file.tensors):
            # A model with no output matrix multiplies by its embedding table.
            target = self._model.tensors.get(name) or (self._model.tensors.get(_TABLE) if name == _OUTPUT else None)
            if target is None:
                raise self._mismatch(file, f"it changes {name}, which the model lacks")
            if name in file.tensors:
                self._read_norm(lora, name)
            elif len(target.shape) == 2:
                self._updates.setdefault(name, []).append(self._read_update(lora, name, *target.shape))
            if name not in file.tensors:
                self._unused[name] = lora

    def _read_norm(self, lora: Lora, name: str) -> None:
        """An adapter that was extracted from a fine-tuned model has that model's norms, whole."""
        if "norm" not in name:
            raise BadModel(f"--lora: {lora.file.path} has a tensor {name}, which is neither a LoRA's nor a norm")
        theirs, ours = (file.tensors[name].shape for file in (lora.file, self._model))
        if theirs != ours:
            raise self._mismatch(lora.file, f"its {name} has shape {list(theirs)}, and the model's {list(ours)}")
        base = self._model.floats(name)
        self.norms[name] = self.norms.get(name, base) + np.float32(lora.scale) * (lora.file.floats(name) - base)

    def _read_update(self, lora: Lora, name: str, rows: int, columns: int) -> _Update:
        file = lora.file
        a, b = file.weight(name + _A), file.weight(name + _B)
        rank = b.columns
        inner, made_for = (a.columns, (a.rows, b.rows)) if name.endswith(_TABLE) else (a.rows, (b.rows, a.columns))
        if inner != rank or a.experts or b.experts:
            raise BadModel(f"--lora: {file.path}: {a.name} and {b.name} are not two matrices of one rank")
        if made_for != (rows, columns):
            raise self._mismatch(file, f"its {name} has shape {list(made_for)}, and the model's {[rows, columns]}")
        alpha = file.metadata.get("adapter.lora.alpha", 0.0)
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise BadModel(f"--lora: {file.path}: adapter.lora.alpha is not a number")
        scale = lora.scale * alpha / rank if alpha else lora.scale
        return _Update(a, replace(b, scale=np.array([scale], np.float32)))

    def _mismatch(self, file: GGUFFile, difference: str) -> ModelMismatch:
        base = file.metadata.get("general.base_model.0.name")
        made_for = f"{base}, not for" if isinstance(base, str) else "another model than"
        return ModelMismatch(f"--lora: {file.path} was made for {made_for} {self._model.path}: {difference}")
