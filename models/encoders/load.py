"""From an encoder's GGUF file to the graphs that run it."""

import importlib

from msgspec import Struct

from tokend.kernels.encoder import MAX_ROWS
from tokend.kernels.errors import BadRequest
from tokend.kernels.graph import Graph, Rows
from tokend.kernels.ops import Ops
from tokend.models.encoders.adapter import EncoderAdapter
from tokend.models.encoders.pooling import Readout, read_readout
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.gguf_file import GGUFFile

PROMPT_KEY = "tokenizer.prompt."  # before the kind of text that a prompt is for


class TextEncoder(Struct, frozen=True, eq=False):
    file: GGUFFile
    name: str
    family: str  # the GGUF architecture
    context: int  # the most tokens in one input
    graph: Graph  # as far as the rows that are pooled
    readout: Readout
    token_types: int

    @property
    def purpose(self) -> str:
        return (
            "a reranker, which is for `rerank`" if self.readout.reranks else "an embedding model, which is for `embed`"
        )

    @property
    def prompts(self) -> dict[str, str]:
        entries = self.file.metadata.items()
        return {
            key.removeprefix(PROMPT_KEY): text
            for key, text in entries
            if key.startswith(PROMPT_KEY) and isinstance(text, str)
        }


def record_text_encoder(
    file: GGUFFile, name: str, family: str, metadata: Metadata, tensors: Tensors, ops: Ops
) -> TextEncoder:
    module = importlib.import_module(f"{__package__}.{family.replace('-', '_')}")
    adapter: EncoderAdapter = module.ADAPTER(metadata, tensors)

    def layer(ops: Ops, x: Rows, index: int) -> Rows:
        x = adapter.layer(ops, x, index)
        return adapter.head(ops, x) if index == metadata.layers - 1 else x

    graph = ops.record_encoder(adapter.embed, layer, metadata.layers)
    return TextEncoder(file, name, family, _context(adapter), graph, read_readout(adapter), adapter.token_types)


def _context(adapter: EncoderAdapter) -> int:
    """A sentence-transformers model may have been trained on shorter inputs than it has positions for."""
    most, asked = min(adapter.context, MAX_ROWS), adapter.metadata.ctx
    usual = min(most, adapter.metadata.count("max_sequence_length", most))
    if asked is not None and asked > most:
        raise BadRequest(f"--ctx is {asked}, but an input of this model has {most} tokens at most; lower it")
    return asked or usual
