"""The models that are already on this machine, and their names. Nothing here writes, or uses the network.

Each repository or converted folder has a home under the cache's `models/`:

    OWNER--REPO/QUANT.link        leads to what `owner/repo:QUANT` came to; `default.link` is for no QUANT
    OWNER--REPO/REPO-QUANT.gguf   a conversion. A ready GGUF stays in Hugging Face's cache
    OWNER--REPO/QUANT.head        leads to the prediction head that `--draft-model owner/repo:QUANT` came to
    OWNER--REPO/NAME.mmproj       leads to the image encoder of the download NAME, which may be yet to be fetched
    folder-DIGEST/VERSION-QUANT.gguf, and `source`, which holds the folder's path

A conversion's image encoder lies beside it.

A warm `ask` runs this, so it imports what a rarer case needs only in that case.
"""

import os
import re

from msgspec import Struct

from tokend.kernels.errors import BadRequest, IOFailure, NotFound
from tokend.models.cache import cache_path

DEFAULT_CONVERSION = "Q8_0"
SOURCE_FILE = "source"

_CONVERSION = r"-(B?F\d+|Q\d_\d|MXFP4)\.gguf"


class Stored(Struct, frozen=True):
    source: str  # owner/repo, or a folder's path; the home's name for a folder that was not recorded
    quant: str | None  # None for the one that `source` alone gives
    path: str  # of the GGUF file, or its first part
    home: str

    @property
    def name(self) -> str:
        return with_quant(self.source, self.quant)

    @property
    def converted(self) -> bool:
        return self.path in conversions(self.home)


def split_quant(spec: str) -> tuple[str, str | None]:
    """`source[:QUANT]`, with the home folder expanded. A colon may also be part of a file's name."""
    spec = os.path.expanduser(spec)
    source, colon, quant = spec.rpartition(":")
    if not colon or os.path.exists(spec) or not re.fullmatch(r"\w[\w.-]{0,200}", quant, re.ASCII):
        return spec, None
    return source, quant.upper()


def with_quant(source: str, quant: str | None) -> str:
    return f"{source}:{quant}" if quant else source


def is_repository(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None and not name.endswith(".gguf")


def no_model_at(name: str) -> NotFound:
    return NotFound(
        f"There is no model at {name}. Give a .gguf file, a Hugging Face folder, owner/repo, "
        "or a name that `tokend models` lists."
    )


def locate(spec: str) -> str | None:
    """The GGUF file that a path or `owner/repo[:QUANT]` comes to. None if it must first be fetched or converted."""
    source, quant = split_quant(spec)
    if os.path.isdir(source):
        from tokend.models.folders import file_for_folder

        return path if os.path.exists(path := file_for_folder(source, quant)) else None
    if os.path.exists(source):
        if quant:
            raise BadRequest(f"{source} is one file, so there is no {quant} to choose. Leave out ':{quant}'.")
        return source
    if not is_repository(source):
        raise no_model_at(source)
    converted = conversion_path(source, quant)
    return follow(link_path(source, quant)) or (converted if os.path.exists(converted) else None)


def repository_home(repo_id: str) -> str:
    return cache_path("models", repo_id.replace("/", "--"))


def link_path(repo_id: str, quant: str | None) -> str:
    return os.path.join(repository_home(repo_id), f"{quant or 'default'}.link")


def head_link(repo_id: str, quant: str | None) -> str:
    return os.path.join(repository_home(repo_id), f"{quant or 'default'}.head")


def conversion_path(repo_id: str, quant: str | None) -> str:
    return os.path.join(repository_home(repo_id), f"{repo_id.partition('/')[2]}-{quant or DEFAULT_CONVERSION}.gguf")


def follow(link: str) -> str | None:
    """The model that it leads to. Earlier releases could take a drafter or a prediction head for that."""
    try:
        path = os.path.join(os.path.dirname(link), os.readlink(link))
    except OSError:
        return None
    if not os.path.exists(path):
        return None
    if downloaded := as_download(path):
        from tokend.models.companions import is_companion

        return None if is_companion(downloaded[1], path) else path
    return path


def as_download(path: str) -> tuple[str, str] | None:
    """The repository and the name in it, of a file in Hugging Face's cache."""
    found = "/snapshots/" in path and re.fullmatch(r".*/models--([^/]+)/snapshots/[^/]+/(.+)", path)
    return (found[1].replace("--", "/", 1), found[2]) if found else None


def projector_link(model_path: str) -> str | None:
    """Only a downloaded model has a place for one."""
    if (download := as_download(model_path)) is None:
        return None
    return os.path.join(repository_home(download[0]), f"{download[1].replace('/', '--')}.mmproj")


def homes() -> dict[str, str]:
    """Each home, and the source that it is for."""
    paths = [cache_path("models", name) for name in list_folder(cache_path("models"))]
    return {home: source for home in paths if (source := _source_of(home))}


def conversions(home: str) -> dict[str, str]:
    """The files that tokend made there, and the type of each."""
    repository = os.path.basename(home).partition("--")[2]
    pattern = (re.escape(repository) or "[0-9a-f]{16}") + _CONVERSION
    return {os.path.join(home, name): made[1] for name in list_folder(home) if (made := re.fullmatch(pattern, name))}


def stored_models() -> list[Stored]:
    return [model for home, source in homes().items() for model in models_in(home, source)]


def models_in(home: str, source: str) -> list[Stored]:
    """One for each file. The one that needs no QUANT comes first."""
    links = sorted((name.removesuffix(".link") for name in list_folder(home) if name.endswith(".link")), key=len)
    linked = {link: path for link in links if (path := follow(os.path.join(home, f"{link}.link")))}
    made = {quant: path for path, quant in conversions(home).items()}
    default = linked.get("default") or made.get(DEFAULT_CONVERSION)
    quants: dict[str, str | None] = {default: None} if default else {}
    for quant, path in (*linked.items(), *made.items()):
        quants.setdefault(path, quant)
    return [Stored(source, quant, path, home) for path, quant in quants.items()]


def match_source(typed: str, sources: list[str]) -> str | None:
    """The one of which `typed` is the whole or the last part, in any case."""
    if typed in sources:
        return typed
    matches = sorted({source for source in sources if names_source(typed, source)})
    if len(matches) > 1:
        raise BadRequest(f"{typed} could be any of {', '.join(matches)}. Give the whole name.")
    return matches[0] if matches else None


def names_source(typed: str, source: str) -> bool:
    return typed.casefold() in (source.casefold(), os.path.basename(source).casefold())


def pick(source: str, quant: str | None, models: list[Stored]) -> Stored | None:
    """Among the models that are here. With no QUANT, the source's default, or else its only one."""
    own = [model for model in models if model.source == source]
    if quant is not None:
        label = re.compile(rf"(^|[-_.]){re.escape(quant)}($|[-.])", re.IGNORECASE)
        own = [model for model in own if model.quant == quant] or [
            model for model in own if label.search(os.path.basename(model.path))
        ]
    elif own and own[0].quant is None:
        return own[0]
    if len(own) > 1:
        names = ", ".join(model.name for model in own)
        raise BadRequest(f"{with_quant(source, quant)} could be any of {names}. Give one of those.")
    return own[0] if own else None


def list_folder(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise IOFailure(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from None


def _source_of(home: str) -> str | None:
    name = os.path.basename(home)
    if is_repository(repo_id := name.replace("--", "/", 1)):
        return repo_id
    if not name.startswith("folder-"):
        return None
    try:
        with open(os.path.join(home, SOURCE_FILE), "rb") as file:
            return os.fsdecode(file.read()) or name
    except OSError:
        return name
