"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's maths, with a DeltaNet's weights in order of their key heads."""

import numpy as np
from msgspec.structs import replace

from tokend.kernels.graph import Linear, Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import Recurrent
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.qwen35moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    grouped_value_heads = True

    def delta_net_inputs(self, ops: Ops, x: Rows, w: Tensors, block: Recurrent) -> list[Rows]:
        inner, group = block.value_heads * block.value_size, block.value_heads // block.key_heads
        if "ssm_in" in w:
            projections = _sorted_projections(w, block)
        else:
            projections = [w.linear("attn_qkv", block.channels), w.linear("attn_gate", inner)]
        qkv, gate, both = ops.linear(x, *projections, w.linear("ssm_ba", 2 * block.value_heads))
        return [qkv, gate, *(ops.columns(both, start, group, groups=block.key_heads) for start in (0, group))]


def _sorted_projections(w: Tensors, block: Recurrent) -> list[Linear]:
    """The first files have one matrix, with the rows of q, k, v and the gate for one key head after another."""
    values = block.value_heads // block.key_heads * block.value_size
    whole = w.weight("ssm_in", block.channels + block.key_heads * values)
    kinds = np.tile(np.repeat(range(4), [block.key_size, block.key_size, values, values]), block.key_heads)
    whole = replace(whole, data=whole.data[..., np.argsort(kinds, kind="stable"), :], mapped=False)
    return [Linear(whole.row_range(0, block.channels)), Linear(whole.row_range(block.channels, whole.rows))]


ADAPTER = Qwen3Next
