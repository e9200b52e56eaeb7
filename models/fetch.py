"""From what `--model` names to a GGUF file on this machine. A model that is already here costs no network call."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, NotFound
from tokend.models.cache import cache_folder
from tokend.models.choice import choose_gguf
from tokend.models.companions import companion_kind, may_be_companion, named_as_companion
from tokend.models.default import DEFAULT_MODEL
from tokend.models.gguf_file import open_gguf
from tokend.models.hub import Repository, files_under, is_checkpoint_file

DEFAULT_CONVERSION = "Q8_0"

_QUANT = re.compile(r"\w[\w.-]{0,200}", re.ASCII)

log = logging.getLogger(__name__)


def resolve_model(spec: str | None) -> Path:
    """A GGUF file, `folder[:QUANT]` or `owner/repo[:QUANT]`; the default model for None."""
    if spec is None:
        return _from_repository(Repository(DEFAULT_MODEL), None)
    source, colon, quant = os.path.expanduser(spec).rpartition(":")
    if not colon or os.path.exists(f"{source}:{quant}") or not _QUANT.fullmatch(quant):
        source, quant = os.path.expanduser(spec), ""
    if os.path.isdir(source):
        return _from_folder(Path(source), quant.upper() or None)
    if not os.path.exists(source):
        return _from_repository(Repository(source), quant.upper() or None)
    if quant:
        raise BadRequest(f"{source} is one file, so there is no {quant} to choose. Leave out ':{quant}'.")
    return Path(source)


def _from_folder(folder: Path, quant: str | None) -> Path:
    try:
        files = files_under(folder)
        states = [(file, (folder / file).stat()) for file in files if is_checkpoint_file(file)]
    except OSError as error:
        raise IOFailure(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from error
    if parts := choose_gguf(str(folder), files, quant):
        return folder / parts[0]
    quant = quant or DEFAULT_CONVERSION
    version = _digest([(file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for file, state in states])
    home = cache_folder() / "models" / f"folder-{_digest(folder.resolve())}"
    target = home / f"{version}-{quant}.gguf"
    if not os.path.exists(target):
        with _alone_in(home):
            for old in home.glob("*.gguf"):
                if not old.name.startswith(version):
                    old.unlink()
            _convert_once(str(folder), target, quant)
    return target


def _from_repository(repository: Repository, quant: str | None) -> Path:
    home = cache_folder() / "models" / repository.id.replace("/", "--")
    link = home / f"{quant or 'default'}.link"  # to what this request came to
    if not _leads_to_model(link):
        with _alone_in(home):
            if not _leads_to_model(link):
                model = _obtain(repository, quant, home)
                if repository.unreachable and quant is None and model.is_absolute():
                    return model  # it was only the best of those at hand, so it does not become the default
                link.unlink(missing_ok=True)
                link.symlink_to(model)
    return home / link.readlink()


def _leads_to_model(link: Path) -> bool:
    """Earlier releases could take a drafter or a prediction head for the model, and link to that."""
    if not os.path.exists(link):
        return False
    downloaded = re.fullmatch(r".*/models--[^/]+/snapshots/[^/]+/(.+)", str(link.readlink()))
    name = downloaded[1] if downloaded else ""
    if named_as_companion(name):
        return False
    return not (may_be_companion(name) and companion_kind(open_gguf(link.readlink())))


def _obtain(repository: Repository, quant: str | None, home: Path) -> Path:
    """A downloaded model's path, or a converted one's name in `home`, so that the cache can be moved."""
    converted = Path(f"{repository.name}-{quant or DEFAULT_CONVERSION}.gguf")
    if (home / converted).exists():
        return converted
    log.info(f"fetching {repository.id} from Hugging Face")
    try:
        parts = choose_gguf(repository.id, repository.files, quant)
    except (BadModel, NotFound) as error:
        if repository.unreachable:
            raise IOFailure(f"{repository.unreachable.message} Of the files already here: {error.message}") from None
        raise
    if not parts:
        _convert_once(repository.id, home / converted, quant or DEFAULT_CONVERSION)
        return converted
    if not repository.unreachable:
        from tokend.models.remote_check import check_remote

        check_remote(repository, parts[0])
    return repository.download(parts).absolute() / parts[0]


def _convert_once(source: str, target: Path, quant: str) -> None:
    from tokend.models.convert.converter import convert

    if not target.exists():  # or else another process made it while this one waited
        convert(source, target, quant)


@contextmanager
def _alone_in(home: Path) -> Iterator[None]:
    try:
        home.mkdir(parents=True, exist_ok=True)
        with open(home / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("waiting for another process to prepare this model")
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in home.glob("*.partial"):
                shutil.rmtree(abandoned)
            yield
    except OSError as error:
        raise IOFailure(f"Cannot write to {home}: {error.strerror}. Set TOKEND_CACHE to another folder.") from error


def _digest(value: object) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(repr(value).encode())
