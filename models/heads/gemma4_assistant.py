"""Gemma 4's assistant: a few narrow layers in a file of their own, which attend to the model's keys and values.

It stores nothing. Every row of a draft has the rope position of the context's newest token, and sees the tokens before
that one, since the model has run no further.
"""

import math

from tokend.kernels.errors import ModelMismatch
from tokend.kernels.graph import Rows
from tokend.kernels.ops import Ops
from tokend.kernels.state import KVCache
from tokend.models.companions import ASSISTANT
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.families.gemma3 import Gemma3
from tokend.models.gguf_file import GGUFFile
from tokend.models.heads.head import Head, trunk_of
from tokend.models.load import Model


class Gemma4Assistant(Gemma3):
    window_period = None  # the file must say

    def __init__(self, metadata: Metadata, tensors: Tensors, model: Model) -> None:
        super().__init__(metadata, tensors)
        self.trunk = trunk_of(model, self.eps_key)
        if (width := metadata.count("embedding_length_out")) != self.trunk.width:
            raise ModelMismatch(f"it reads rows of {width} columns, and the model's have {self.trunk.width}")
        if (vocab := tensors.weight("token_embd").rows) != model.graph.vocab:
            raise ModelMismatch(f"it has {vocab} tokens, and the model {model.graph.vocab}")
        self._last_caches = {cache.window is None: cache for cache in model.graph.state.caches}
        tensors.skip("masked_embd_centroids", "masked_embd_ordering")  # they only choose logits to leave out

    def embed(self, ops: Ops) -> Rows:
        token = ops.scale(ops.embed(self.trunk.embedding), math.sqrt(self.trunk.width))
        both = ops.concat(token, ops.given(self.trunk.width))
        return ops.linear(both, self.tensors.linear("nextn.pre_projection.weight", self.width))[0]

    def layer(self, ops: Ops, x: Rows, index: int) -> Rows:
        x, w = super().layer(ops, x, index), self.tensors.layer(index)
        x = ops.scale(x, w.floats("layer_output_scale", 1).item())
        if index < self.metadata.layers - 1:
            return x
        x = self.norm(ops, x, self.tensors, "output_norm")
        (fed_back,) = ops.linear(x, self.tensors.linear("nextn.post_projection.weight", self.trunk.width))
        return ops.concat(fed_back, x)

    def attend(self, ops: Ops, x: Rows, index: int) -> Rows:
        w, heads = self.tensors.layer(index), self.heads(index)
        q = self.norm(ops, ops.linear(x, heads.queries(w))[0], w, "attn_q_norm", heads.size)
        return ops.attention(q, None, None, self._cache(ops, index, heads.size), rope=self.rope(index), scale=1.0)

    def head(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(ops.columns(x, self.trunk.width, self.width), self.output())[0]

    def _cache(self, ops: Ops, index: int, head_size: int) -> KVCache:
        """The model's last of this layer's kind."""
        cache = self._last_caches.get(self.windows[index] is None)
        if cache is None or cache.head_size != head_size:
            raise ModelMismatch(f"the model has no keys and values that its layer {index} can read")
        # A row runs in the place of the token before the newest, and the newest token's own key is not there yet.
        return ops.borrow_cache(cache, cache.window and cache.window - 1)


def load_assistant(file: GGUFFile, model: Model) -> Head:
    if model.family != "gemma4":
        raise ModelMismatch(f"it is a Gemma 4 assistant, and the model is {model.family}")
    # The file counts all of its blocks as prediction layers, which would leave the adapter none.
    metadata = Metadata({**file.metadata, f"{ASSISTANT}.nextn_predict_layers": 0}, ASSISTANT)
    adapter = Gemma4Assistant(metadata, Tensors(file), model)
    graph = Ops().record(adapter.embed, adapter.layer, adapter.head, metadata.layers)
    adapter.tensors.refuse_unused(spare_layers=range(0))
    return Head(graph, adapter.trunk)
