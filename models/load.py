"""From an open GGUF file to the graph that backends run, by way of its architecture's adapter."""

import importlib
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from tokend.kernels.errors import BadModel, Unsupported
from tokend.kernels.graph import Graph
from tokend.models import families, ollama
from tokend.models.companions import companion_kind, heads_beside, is_head
from tokend.models.families.blocks.adapter import Adapter
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.lora import Lora, LoraOps
from tokend.models.string_table import StringTable

if TYPE_CHECKING:
    from tokend.models.encoders.load import TextEncoder

_ENCODERS = ("bert", "gemma-embedding", "nomic-bert")  # and qwen3, where its file says how to pool
_WITH_UNDERSCORES = ("nemotron_h", "nemotron_h_moe")  # in any other module's name, an underscore stands for a hyphen


class Model(Struct, frozen=True, eq=False):
    file: GGUFFile
    name: str
    family: str  # the GGUF architecture
    context: int  # the trained length
    graph: Graph
    # Empty, unless one file can give several graphs. Then it names this one, and belongs in the keys of saved state.
    variant: str = ""
    loras: Sequence[Lora] = ()


def architectures() -> list[str]:
    """Those of language models that have an adapter."""
    modules = Path(families.__file__).parent.glob("[!_]*.py")
    return sorted(
        module.stem if module.stem in _WITH_UNDERSCORES else module.stem.replace("_", "-") for module in modules
    )


def adapter_class(family: str) -> type[Adapter]:
    """For one of `architectures()`."""
    adapter: type[Adapter] = importlib.import_module(f"{families.__name__}.{family.replace('-', '_')}").ADAPTER
    return adapter


def load_model(file: GGUFFile, ctx: int | None = None, loras: Sequence[Lora] = ()) -> Model:
    """As `load_model_or_encoder`, where only a language model will do."""
    model = load_model_or_encoder(file, ctx, loras)
    if not isinstance(model, Model):
        raise Unsupported(f"{file.path} is {model.purpose}. A language model is needed here.")
    return model


def load_model_or_encoder(file: GGUFFile, ctx: int | None = None, loras: Sequence[Lora] = ()) -> "Model | TextEncoder":
    """Checks all that the maths depends on. It reads norms and biases, and only those matrices that it must reorder.

    `ctx` is the most tokens that a context will hold, or None for the trained length.
    """
    if kind := companion_kind(file):
        raise Unsupported(f"{file.path} is {kind}, which goes with a model and is not one. Give the model itself.")
    file = ollama.translate(file)
    ops = LoraOps(file, loras)
    try:
        model = _load(file, ctx, ops)
    except (BadModel, Unsupported) as error:
        if error.message.startswith(str(file.path)):
            raise
        advice = "Use another model" if isinstance(error, Unsupported) else "Download or convert the model again"
        raise type(error)(f"{file.path}: {error.message}. {ollama.ADVICE if file.original else advice}.") from None
    ops.refuse_unused()
    return model


def find_head(model: Model) -> GGUFFile | None:
    """The model's own file if it has a head, or else a head's file beside it. Nothing is downloaded."""
    if model.family != "gemma4" and adapter_class(model.family).prediction_layer is Adapter.prediction_layer:
        return None
    block = f"blk.{len(model.graph.layers)}."
    if any(name.startswith(block) for name in model.file.tensors):
        return model.file
    return next(filter(is_head, map(open_gguf, heads_beside(str(model.file.path)))), None)


def _load(file: GGUFFile, ctx: int | None, ops: LoraOps) -> "Model | TextEncoder":
    family = _architecture(file)
    metadata, tensors = Metadata(file.metadata, family, ctx), Tensors(file, replaced=ops.norms)
    if file.original:
        metadata.choices.add("ollama")  # state saved when its keys were ignored is not valid
    name = file.metadata.get("general.name")
    name = name if isinstance(name, str) and name else file.path.stem
    model: Model | TextEncoder
    if family in _ENCODERS or (family == "qwen3" and metadata.count("pooling_type", 0, least=0)):
        from tokend.models.encoders.load import record_text_encoder

        model = record_text_encoder(file, name, family, metadata, tensors, ops)
    else:
        adapter = adapter_class(family)(metadata, tensors)
        graph = ops.record(adapter.embed, adapter.layer, adapter.head, metadata.layers)
        model = Model(file, name, family, adapter.context, graph, ",".join(sorted(metadata.choices)), ops.loras)
    metadata.refuse_unread()
    tensors.refuse_unused(spare_layers=range(metadata.layers, metadata.blocks))

    tokens, vocab = file.metadata.get("tokenizer.ggml.tokens"), model.graph.vocab
    if isinstance(tokens, StringTable | list) and len(tokens) != vocab:
        raise BadModel(f"tokenizer.ggml.tokens has {len(tokens)} entries, but token_embd.weight {vocab} rows")
    return model


def _architecture(file: GGUFFile) -> str:
    family, known = file.metadata.get("general.architecture"), [*architectures(), *_ENCODERS]
    if not isinstance(family, str):
        raise BadModel("general.architecture is absent or not a string")
    if family not in known:
        raise Unsupported(f"the architecture {reprlib.repr(family)} has no adapter; tokend runs {', '.join(known)}")
    if "prism.hadamard.version" in file.metadata:
        raise Unsupported("prism.hadamard.version says that its weights are rotated, which tokend cannot undo")
    return family
