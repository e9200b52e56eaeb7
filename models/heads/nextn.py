"""Multi-token prediction as DeepSeek-V3 has it: one more layer of the model's family, in the block after the last."""

from tokend.kernels.errors import ModelMismatch
from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.gguf_file import GGUFFile
from tokend.models.heads.head import Head, trunk_of
from tokend.models.load import Model, adapter_class

WINDOW = 1024  # rows that the head attends to. Its input sums up the whole context, and this bounds its state and time


class _WindowedOps(Ops):
    def kv_cache(
        self,
        heads: int,
        head_size: int,
        window: int | None = None,
        *,
        value_size: int | None = None,
        latent: bool = False,
    ) -> KVCache:
        return super().kv_cache(heads, head_size, min(window or WINDOW, WINDOW), value_size=value_size, latent=latent)


def load_nextn(file: GGUFFile, model: Model) -> Head:
    """`file` is the model's own, or one that holds the head alone. Of several such blocks, the first makes all guesses.

    Some files repeat the embedding and the output matrix in the block. They were trained as one with the model's.
    """
    family, index = model.family, len(model.graph.layers)
    if file.metadata.get("general.architecture") != family or Metadata(file.metadata, family).layers != index:
        raise ModelMismatch(f"it is not the head of a {family} model of {index} layers")
    # With no blocks set apart, the adapter reads the sizes of this one as it does those of any layer.
    metadata = Metadata({**file.metadata, f"{family}.nextn_predict_layers": 0}, family)
    tensors = Tensors(file)
    adapter, w = adapter_class(family)(metadata, tensors), tensors.layer(index)
    trunk = trunk_of(model, adapter.eps_key)
    if adapter.width != trunk.width:
        raise ModelMismatch(f"it reads rows of {adapter.width} columns, and the model's have {trunk.width}")

    def join(ops: Ops) -> Rows:
        token = adapter.norm(ops, ops.embed(trunk.embedding), w, "nextn.enorm.weight")
        hidden = adapter.norm(ops, ops.given(trunk.width), w, "nextn.hnorm.weight")
        return ops.linear(ops.concat(token, hidden), w.linear("nextn.eh_proj.weight", trunk.width))[0]

    def layer(ops: Ops, x: Rows, _: int) -> Rows:
        name = "nextn.shared_head_norm.weight"
        gain = w.floats(name, trunk.width) if name in w else trunk.output_norm
        return ops.rms_norm(adapter.prediction_layer(ops, x, index), gain, adapter.eps)

    return Head(_WindowedOps().record(join, layer, lambda ops, x: ops.linear(x, trunk.output)[0], 1), trunk)
