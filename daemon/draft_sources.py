"""Opens the sources of drafts that `--drafts` allows and the model has at hand."""

import logging
from typing import Any

from tokend.daemon.config import Config
from tokend.daemon.decoding.speculation.context import ContextSource
from tokend.daemon.decoding.speculation.memory import MemorySource
from tokend.daemon.decoding.speculation.reply_learning import Archive
from tokend.daemon.decoding.speculation.reply_table import CAPACITY, ENTRY, SKETCH_BITS
from tokend.daemon.decoding.speculation.source import Source
from tokend.daemon.defaults import DRAFT_SOURCES
from tokend.kernels.backend import Backend
from tokend.kernels.errors import TokendError, Unsupported
from tokend.kernels.gpu.budget import bytes_for, wanted_context
from tokend.kernels.gpu.faults import GpuFailure
from tokend.models.companions import is_head
from tokend.models.fetch import resolve_drafter
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.load import Model, find_head
from tokend.models.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def open_sources(config: Config, model: Model, tokenizer: Tokenizer, backend: Backend) -> list[Source[Any]]:
    """In the order in which they are asked: the cheap ones first. One that is not allowed is not even loaded."""
    allowed, named = set(config.drafts or DRAFT_SOURCES), set(config.drafts or ())
    sources: list[Source[Any]] = [ContextSource(tokenizer, copies="context" in allowed)]
    if "memory" in allowed:
        sources.append(MemorySource(model.graph.vocab, _reply_files(config, model)))
    given = (
        open_gguf(resolve_drafter(config.draft_model)) if config.draft_model and allowed & {"head", "model"} else None
    )
    if given is not None and is_head(given):  # it then answers to both names
        sources.append(_open_head(given, model, backend, config))
        sources[-1].is_draft_model = True
        return sources
    if "head" in allowed and (head := _own_head(model, backend, config, required="head" in named)):
        sources.append(head)
    if "model" in allowed and given is not None:
        from tokend.daemon.decoding.speculation.draft_model import open_draft_model
        from tokend.daemon.decoding.speculation.model_guesses import ModelSource

        cache = config.cache_bytes or bytes_for(backend.state.layout, wanted_context(config.ctx, model.context))
        draft = open_draft_model(given, tokenizer, backend.device, config.threads, auto=config.auto_device, spare=cache)
        sources.append(ModelSource(draft, tokenizer.size))
    elif "model" in named:
        raise Unsupported("--drafts names `model`, but no --draft-model is given")
    return sources


def _reply_files(config: Config, model: Model) -> Archive | None:
    """Filed by name and shape, which need no hashing of the weights. Another model's replies would only guess badly."""
    if config.cache_dir is None:
        return None
    from tokend.daemon.storage.disk_cache import DEFAULT_CAP
    from tokend.daemon.storage.reply_files import ReplyFiles

    graph, cap = model.graph, config.cache_dir_bytes or DEFAULT_CAP
    name = repr((model.name, model.family, graph.vocab, graph.hidden.width, len(graph.layers)))
    return ReplyFiles(config.cache_dir, cap, name, ENTRY, SKETCH_BITS, CAPACITY)


def _own_head(model: Model, backend: Backend, config: Config, *, required: bool) -> Source[Any] | None:
    """No answer depends on a head, so one that cannot be used stops the start only if it is `required`."""
    try:
        if file := find_head(model):
            return _open_head(file, model, backend, config)
    except TokendError as error:
        if required:
            raise
        log.warning(f"{error.message.rstrip('.')}. Going on without a prediction head.")
    if required:
        raise Unsupported("--drafts names `head`, but this model's file has no prediction head, and none is beside it")
    return None


def _open_head(file: GGUFFile, model: Model, backend: Backend, config: Config) -> Source[Any]:
    from tokend.daemon.decoding.speculation.head_guesses import HeadSource
    from tokend.models.heads.load import load_head

    try:
        return HeadSource(load_head(file, model), backend, always=set(config.drafts or ()) == {"head"})
    except GpuFailure:
        raise  # the file is not to blame
    except TokendError as error:
        cause = error.message.removeprefix(f"{file.path}: ").rstrip(".")
        raise type(error)(f"the prediction head in {file.path} cannot be used: {cause}", **error.details) from None
