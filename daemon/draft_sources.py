"""Opens the sources of drafts that `--drafts` allows and the model has at hand."""

from collections.abc import Callable
from typing import Any

from tokend.daemon.config import Config
from tokend.daemon.decoding.speculation.ngrams import ContextSource
from tokend.daemon.decoding.speculation.source import Source
from tokend.daemon.defaults import DRAFT_SOURCES
from tokend.kernels.backend import Backend
from tokend.kernels.errors import Unsupported
from tokend.models.fetch import resolve_model
from tokend.models.load import Model
from tokend.models.text.tokenizer import Tokenizer

_Opener = Callable[[Config, Model, Tokenizer, Backend], Source[Any] | None]


def open_sources(config: Config, model: Model, tokenizer: Tokenizer, backend: Backend) -> list[Source[Any]]:
    """In the order in which they are asked: the free ones first. One that is not allowed is not even loaded."""
    sources: list[Source[Any]] = [ContextSource(tokenizer, copies="context" in (config.drafts or DRAFT_SOURCES))]
    for name, (opener, lack) in _OPTIONAL.items():
        if config.drafts is None or name in config.drafts:
            if source := opener(config, model, tokenizer, backend):
                sources.append(source)
            elif config.drafts is not None:
                raise Unsupported(f"--drafts names `{name}`, but {lack}")
    return sources


def _head(config: Config, model: Model, tokenizer: Tokenizer, backend: Backend) -> Source[Any] | None:
    return None


def _draft_model(config: Config, model: Model, tokenizer: Tokenizer, backend: Backend) -> Source[Any] | None:
    if config.draft_model is None:
        return None
    from tokend.daemon.decoding.speculation.draft_model import open_draft_model
    from tokend.daemon.decoding.speculation.model_guesses import ModelSource

    path = resolve_model(config.draft_model)
    return ModelSource(open_draft_model(path, tokenizer, config.device, config.threads), tokenizer.size)


_OPTIONAL: dict[str, tuple[_Opener, str]] = {
    "head": (_head, "this model's file has no prediction head"),
    "model": (_draft_model, "no --draft-model is given"),
}
