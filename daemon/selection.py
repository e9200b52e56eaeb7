"""From what the user named, or nothing, to a model and its flags. Every command and client comes through here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from tokend.daemon.settings import Settings
from tokend.kernels.errors import BadRequest, NotFound, TokendError
from tokend.models import stored
from tokend.models.default import DEFAULT_EMBEDDER, DEFAULT_MODEL
from tokend.models.stored import Stored, split_quant, with_quant


class Selection:
    """The model that was named; or else that of TOKEND_MODEL, that of the configuration file, or `default`."""

    def __init__(self, named: str | None, default: str = DEFAULT_MODEL) -> None:
        self.settings = settings = Settings()
        self._origin = ""
        if named is None and (named := os.environ.get("TOKEND_MODEL") or None):
            self._origin = "TOKEND_MODEL"
        if named is None and (named := settings.model):
            self._origin = f"{settings.path}: model"
        self.typed = default if named is None else named
        self.unaliased = without_alias(self.typed, settings)
        if self.unaliased != self.typed:
            self._origin = f"{settings.path}: aliases.{split_quant(self.typed)[0]}"

    def full_name(self) -> str:
        """A path that exists, or `owner/repo`; either may end in `:QUANT`."""
        with self.blaming():
            return _full_name(self.unaliased)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """A name that the user did not type is traced to where it was set."""
        try:
            yield
        except (NotFound, BadRequest) as error:
            raise (type(error)(f"{self._origin}: {error.message}") if self._origin else error) from None

    def flags(self, path: str | None) -> list[str]:
        """Those of the configuration file, as words for `serve`. `path` is the model's file, if that is here yet."""
        words = dict(self.settings.flags)
        for key in self.tables(path):
            words |= self.settings.models[key]
        return [word for some in words.values() for word in some]

    def tables(self, path: str | None) -> list[str]:
        """The NAME of each [models.NAME] that applies. The name in use comes last, and so has the last word."""
        if not self.settings.models:
            return []
        names = [self.full_name(), *filter(None, [path and stored_name(path)])]
        keys = sorted(self.settings.models, key=lambda key: key.casefold() == self.typed.casefold())
        return [key for key in keys if _is_about(without_alias(key, self.settings), names, path)]


def full_name(named: str | None, default: str = DEFAULT_MODEL) -> str:
    return Selection(named, default).full_name()


def default_embedder() -> str:
    """The user's default model most often writes text, so it counts only if it is here and gives vectors."""
    if (typed := Selection(None, DEFAULT_EMBEDDER).typed) != DEFAULT_EMBEDDER and (path := file_here(typed)):
        from tokend.models.encoders.pooling import gives_vectors
        from tokend.models.gguf_file import open_gguf

        if gives_vectors(open_gguf(path)):
            return typed
    return DEFAULT_EMBEDDER


def without_alias(name: str, settings: Settings) -> str:
    """An alias may stand for another. A `:QUANT` after it replaces its own."""
    source, quant = split_quant(name)
    trail = []
    while alias := settings.alias(source):
        if alias in trail:
            break  # it is also its model's short name, as in `gpt2 = "gpt2:F16"`
        trail.append(alias)
        source, own_quant = split_quant(settings.aliases[alias])
        quant = quant or own_quant
    return with_quant(source, quant) if trail else name


def stored_name(path: str) -> str | None:
    """What `tokend models` calls that file."""
    return next((model.name for model in stored.stored_models() if same_file(model.path, path)), None)


def same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _full_name(name: str) -> str:
    source, quant = split_quant(name)
    if os.path.exists(source):
        # The file itself stays a link if it is one, since a split model's other parts are found by its name.
        folder, file = os.path.split(source)
        return with_quant(os.path.normpath(os.path.join(os.path.realpath(folder), file)), quant)
    if stored.is_repository(source):
        if not os.path.isdir(stored.repository_home(source)):  # Hugging Face takes a name in any case
            source = stored.match_source(source, list(stored.homes().values())) or source
        return with_quant(source, quant)
    models = stored.stored_models()
    if (found := stored.match_source(source, [model.source for model in models])) is None:
        raise stored.no_model_at(source)
    if (model := stored.pick(found, quant, models)) is None:
        return with_quant(found, quant)
    return model.name if stored.is_repository(found) or os.path.isdir(found) else model.path


def _is_about(key: str, names: list[str], path: str | None) -> bool:
    """Whether the table [models.KEY] applies. A key with no QUANT covers them all."""
    source, quant = split_quant(key)
    if any(stored.names_source(source, own) and quant in (None, kind) for own, kind in map(split_quant, names)):
        return True
    with suppress(TokendError):  # the table may be for a model that is not on this machine
        return bool(path and (file := stored.locate(_full_name(key))) and same_file(file, path))
    return False


class Available(Struct, frozen=True):
    name: str
    path: str  # of the GGUF file
    modified: int  # in Unix time


def available_models() -> list[Available]:
    """Those that tokend keeps, then those that the user's own settings name. Each can run with no download."""
    settings = Settings()
    paths = {model.name: model.path for model in stored.stored_models()}
    for alias in settings.aliases:
        if path := file_here(alias):
            paths[alias] = path
    if (path := file_here(None)) and not any(same_file(path, other) for other in paths.values()):
        paths[os.path.basename(path).removesuffix(".gguf")] = path
    return [_available(name, path) for name, path in paths.items()]


def find_available(name: str | None) -> Available:
    """For a name from a stranger, which is compared with the known ones and never opened. None is the default model."""
    listed = available_models()
    if name is None:
        path = file_here(None)
    elif exact := {model.name: model for model in listed}.get(Settings().alias(name) or name):
        return exact
    else:
        path = model.path if (model := _stored_as(name)) else None
    for candidate in listed:
        if path and same_file(candidate.path, path):
            return candidate
    wanted = Selection(None).typed if name is None else name
    here = ", ".join(model.name for model in listed) or "none"
    raise NotFound(f"{wanted[:200]} is not on this machine; `tokend pull` fetches a model. Those here: {here}.")


def _stored_as(name: str) -> Stored | None:
    models = stored.stored_models()
    source, _, quant = name.partition(":")
    found = stored.match_source(source, [model.source for model in models])
    return stored.pick(found, quant.upper() or None, models) if found else None


def file_here(name: str | None) -> str | None:
    """The file that a name from the user comes to, if it is on this machine."""
    with suppress(TokendError):
        return stored.locate(full_name(name))
    return None


def _available(name: str, path: str) -> Available:
    return Available(name, path, int(os.path.getmtime(path)))
