"""The sizes and per-head matrices of multi-head latent attention, in both of the layouts that files have."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokend.kernels.errors import BadModel
from tokend.kernels.graph import Linear
from tokend.kernels.ops import MAX_HEAD_SIZE
from tokend.kernels.weights import Weight, WeightType
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors


class LatentHeads(Struct, frozen=True):
    count: int
    rank: int  # of the latent vector, from which every head's key and value are made
    nope: int  # the elements of a query or key that come before those that the rope turns
    rope: int
    value: int

    def expansions(self, w: Tensors) -> tuple[Linear, Linear]:
        """Two stacks with a matrix per head: from a query to the latent space, and from there to a value."""
        if "attn_kv_b" not in w:
            stacks = w.weight("attn_k_b", self.rank, self.nope), w.weight("attn_v_b", self.value, self.rank)
            for stack in stacks:
                if stack.experts != self.count:
                    raise BadModel(f"{stack.name} does not hold a matrix for each of {self.count} heads")
            return Linear(stacks[0]), Linear(stacks[1])
        # Older files have one matrix, and its keys' part must be transposed, which quantized blocks cannot be.
        w.skip("attn_k_b", "attn_v_b")  # some also have its two parts, in a layout of their own
        whole = w.weight("attn_kv_b", self.count * (self.nope + self.value), self.rank)
        scale = None if whole.scale is None else whole.scale.repeat(self.count)
        stack = replace(whole, data=whole.data.reshape(self.count, self.nope + self.value, -1), scale=scale)
        keys = np.stack([stack.floats(head, slice(self.nope)).T.astype("<f2", order="C") for head in range(self.count)])
        transposed = Weight(f"{whole.name}[keys]", WeightType.F16, keys.view(np.uint8))
        return Linear(transposed), Linear(stack.row_range(self.nope, self.nope + self.value))


def read_latent_heads(metadata: Metadata) -> LatentHeads:
    # Where there are keys that end in _mla, those without describe llama.cpp's cache.
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    key, value = metadata.count(f"attention.key_length{suffix}"), metadata.count(f"attention.value_length{suffix}")
    rope = metadata.count("rope.dimension_count", most=min(key - 1, MAX_HEAD_SIZE))
    count, rank = metadata.count("attention.head_count"), metadata.count("attention.kv_lora_rank")
    return LatentHeads(count, rank, key - rope, rope, value)
