"""LFM2 with routed experts after its first few layers."""

from tokend.kernels.graph import Routing
from tokend.models.families.blocks.routing import read_routing
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.lfm2 import Lfm2


class Lfm2Moe(Lfm2):
    def routing(self, w: Tensors) -> Routing:
        w.require("exp_probs_b.bias")
        return read_routing(self.metadata, w, normalized=True)


ADAPTER = Lfm2Moe
