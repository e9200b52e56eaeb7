"""From an open mmproj file to an image encoder for one model, by way of its kind's adapter."""

import importlib
from typing import TYPE_CHECKING

from tokend.kernels.encoder import EncoderInput
from tokend.kernels.errors import BadModel, ModelMismatch, Unsupported
from tokend.kernels.graph import Attention, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.gguf_file import GGUFFile
from tokend.models.load import Model
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.vision.kinds import check_projector, mismatch
from tokend.models.vision.layout import Layout, Tile
from tokend.models.vision.pictures import Picture

if TYPE_CHECKING:  # it imports Pillow
    from tokend.models.vision.adapter import VisionAdapter

__all__ = ["Projector", "Tile", "check_projector", "load_projector"]

_PREPROCESSING = 1  # raise it when a picture comes to other rows than before, so that saved state is not reused
_AUDIO = ("a.", "mm.a.")


class Projector:
    """`body` and `head` are the graphs for `open_encoder`. Safe to share between threads."""

    def __init__(self, file: GGUFFile, adapter: "VisionAdapter") -> None:
        self.file = file
        self.marker = adapter.marker  # the spelling of the token that a chat template writes for an image
        self.placeholder = adapter.placeholder  # the token id of an image's rows
        self.two_way = adapter.two_way  # whether a tile is a span, whose rows see each other
        self.identity = f"{type(adapter).__name__}/{_PREPROCESSING}"  # what decides the rows besides the file's bytes
        self._adapter = adapter
        layers = adapter.metadata.layers

        def layer(ops: Ops, x: Rows, index: int) -> Rows:
            x = adapter.layer(ops, x, index)
            return adapter.finish(ops, x) if index == layers - 1 else x

        self.body = Ops().record_encoder(adapter.embed, layer, layers)
        self.head = Ops().record_encoder(adapter.project, lambda _ops, x, _index: x, 1)

    def layout(self, width: int, height: int) -> Layout:
        """What replaces the marker, for a picture of this size. One that the model cannot take is refused."""
        return self._adapter.layout(width, height)

    def inputs(self, picture: Picture) -> list[EncoderInput]:
        """One for each tile of its layout. This resizes the picture, which is slow."""
        return self._adapter.inputs(picture.image)


def load_projector(mmproj: GGUFFile, model: Model, tokenizer: Tokenizer) -> Projector:
    kind = check_projector(mmproj, model.file)
    adapter = importlib.import_module(f"{__package__}.{kind.module}").ADAPTER
    try:
        if mmproj.metadata.get("clip.use_silu"):
            raise Unsupported("clip.use_silu is true, and this kind of encoder has GELU")
        keys = mmproj.metadata | ({} if adapter.has_blocks else {"clip.vision.block_count": 1})
        metadata, tensors = Metadata(keys, "clip.vision"), Tensors(mmproj)
        tensors.skip(*(name for name in mmproj.tensors if name.startswith(_AUDIO)))
        projector = Projector(mmproj, adapter(metadata, tensors, tokenizer.vocabulary))
        tensors.refuse_unused(spare_layers=range(0))
        _check_fit(projector, model)
    except ModelMismatch as error:
        raise mismatch(mmproj, model.file, error.message) from None
    except (BadModel, Unsupported) as error:
        if error.message.startswith(str(mmproj.path)):
            raise
        raise type(error)(f"{mmproj.path}: {error.message}. Download or convert it again.") from None
    return projector


def _check_fit(projector: Projector, model: Model) -> None:
    given, taken = projector.head.hidden.width, model.graph.embedding_width
    if given != taken:
        raise ModelMismatch(f"with their deepstack layers, its rows have {given} columns, and the model's {taken}")
    ropes = [node.rope for node in model.graph.nodes() if isinstance(node, Attention) and node.rope]
    follows_grid = any(isinstance(part, Tile) and part.grid for part in projector.layout(1, 1))
    if follows_grid and any(rope.axes is None for rope in ropes):
        raise ModelMismatch(f"it needs {model.family}.rope.dimension_sections, which the model lacks")
