"""Qwen3: Qwen2 with each head of the queries and keys normalized."""

from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    def before_rope(self, ops: Ops, q: Rows, k: Rows, w: Tensors) -> tuple[Rows, Rows]:
        return self.norm(ops, q, w, "attn_q_norm", self.head_size), self.norm(ops, k, w, "attn_k_norm", self.head_size)


ADAPTER = Qwen3
