"""A file's tensors by name, with a record of those that an adapter took, so that none is left out unnoticed."""

from collections.abc import Mapping

from msgspec.structs import replace

from tokend.kernels.errors import BadModel
from tokend.kernels.graph import Linear
from tokend.kernels.weights import Floats, Weight, WeightType
from tokend.models.gguf_file import GGUFFile


class Tensors:
    """A name without a dot stands for its `.weight`."""

    def __init__(
        self,
        file: GGUFFile,
        prefix: str = "",
        taken: set[str] | None = None,
        replaced: Mapping[str, Floats] | None = None,
    ) -> None:
        self._file = file
        self._replaced = replaced or {}  # small tensors, in place of the file's
        self._prefix = prefix
        self._taken = set() if taken is None else taken
        self._scaled: dict[str, Weight] = {}  # so that a tied table is one object, which backends load once

    def layer(self, index: int) -> "Tensors":
        return self.under(f"blk.{index}.")

    def under(self, prefix: str) -> "Tensors":
        return Tensors(self._file, prefix, self._taken, self._replaced)

    def __contains__(self, name: str) -> bool:
        return self._full(name) in self._file.tensors

    def weight(self, name: str, rows: int | None = None, columns: int | None = None) -> Weight:
        weight = self._file.weight(self._take(self._full(name)))
        for unit, found, needed in ("rows", weight.rows, rows), ("columns", weight.columns, columns):
            if needed is not None and found != needed:
                raise BadModel(f"{weight.name} has {found} {unit}, where the metadata makes it {needed}")
        return self._with_scale(weight) if weight.type is WeightType.NVFP4 else weight

    def floats(self, name: str, *shape: int) -> Floats:
        return self._floats(self._full(name), shape)

    def bare(self, name: str, *shape: int) -> Floats:
        """For the few tensors whose names have no suffix."""
        return self._floats(self._prefix + name, shape)

    def linear(self, name: str, rows: int | None = None) -> Linear:
        """The weight, with its bias if the file has one."""
        weight, bias = self.weight(name, rows), f"{name}.bias"
        return Linear(weight, self.floats(bias, *weight.data.shape[:-1]) if bias in self else None)

    def linears(self, fused: str, rows: Mapping[str, int]) -> list[Linear]:
        """Projections of one input, which a file holds either under their own names or in order in `fused`."""
        if fused not in self:
            return [self.linear(name, count) for name, count in rows.items()]
        return self.split(fused, *rows.values())

    def split(self, fused: str, *rows: int) -> list[Linear]:
        """The consecutive parts of one matrix, without a copy."""
        whole, parts, start = self.linear(fused, sum(rows)), [], 0
        for count in rows:
            bias = None if whole.bias is None else whole.bias[..., start : start + count].copy()
            parts.append(Linear(whole.weight.row_range(start, start + count), bias))
            start += count
        return parts

    def require(self, *names: str) -> None:
        """Insist on tensors that other families may leave out."""
        for name in map(self._full, names):
            self._check_present(name)

    def skip(self, *names: str) -> None:
        """Accept these tensors, if they are there, although the model's maths has no use for them."""
        self._taken.update(map(self._full, names))

    def refuse_unused(self, spare_layers: range) -> None:
        spare = tuple(f"blk.{index}." for index in spare_layers)
        unused = [name for name in self._file.tensors if name not in self._taken and not name.startswith(spare)]
        if unused:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise BadModel(f"the adapter would leave {', '.join(name[:80] for name in unused[:3])}{more} unused")

    def _with_scale(self, weight: Weight) -> Weight:
        """NVFP4 has a factor for each whole matrix. Its `input_scale` serves only to round activations to NVFP4."""
        stem = weight.name.removesuffix(".weight")
        self._taken.add(f"{stem}.input_scale")
        if f"{stem}.scale" in self._file.tensors and stem not in self._scaled:
            self._scaled[stem] = replace(weight, scale=self._floats(f"{stem}.scale", (weight.experts or 1,)))
        return self._scaled.get(stem, weight)

    def _full(self, name: str) -> str:
        return self._prefix + (name if "." in name else f"{name}.weight")

    def _check_present(self, name: str) -> None:
        if name not in self._file.tensors:
            raise BadModel(f"the tensor {name} is missing")

    def _take(self, name: str) -> str:
        self._check_present(name)
        self._taken.add(name)
        return name

    def _floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        found = self._file.tensors[self._take(name)].shape
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise BadModel(f"{name} has shape {list(found)}, where {list(shape)} is needed")
        return (self._replaced[name] if name in self._replaced else self._file.floats(name)).reshape(shape)
