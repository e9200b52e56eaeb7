"""From a path or `owner/repo` to a GGUF file on this machine. A model that is already here costs no network call."""

from __future__ import annotations

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tokend.kernels.errors import BadModel, IOFailure, NotFound
from tokend.models import stored
from tokend.models.choice import choose_gguf, choose_head
from tokend.models.default import DEFAULT_MODEL
from tokend.models.file_names import projector_of
from tokend.models.folders import file_for_folder, folder_home
from tokend.models.stored import DEFAULT_CONVERSION
from tokend.models.vision.names import published_projector

if TYPE_CHECKING:
    from tokend.models.gguf_file import GGUFFile
    from tokend.models.hub import Repository

LOCK_FILE = "lock"

log = logging.getLogger(__name__)


def resolve_model(spec: str | None) -> Path:
    """A GGUF file, `folder[:QUANT]` or `owner/repo[:QUANT]`; the default model for None."""
    spec = DEFAULT_MODEL if spec is None else spec
    if path := stored.locate(spec):
        return Path(path)
    source, quant = stored.split_quant(spec)
    return _from_folder(source, quant) if os.path.isdir(source) else _from_repository(_repository(source), quant)


def resolve_drafter(spec: str) -> Path:
    """As `resolve_model`, but it may also come to a prediction head's file in a repository."""
    source, quant = stored.split_quant(spec)
    if stored.locate(spec) or os.path.isdir(source):
        return resolve_model(spec)
    link = Path(stored.head_link(source, quant))
    with alone_in(link.parent):
        if not link.exists() and (head := _download_head(_repository(source), quant)):
            _relink(link, head)
    return link.readlink() if link.exists() else resolve_model(spec)


def _download_head(repository: Repository, quant: str | None) -> Path | None:
    from tokend.models.remote_check import is_remote_head

    parts = choose_head(repository.id, list(repository.files), quant)
    if not (parts and (repository.unreachable or is_remote_head(repository, parts[0]))):
        return None
    log.info(f"fetching {parts[0]} from Hugging Face")
    return repository.download(parts).absolute() / parts[0]


def resolve_offline(spec: str) -> Path:
    """As `resolve_model`, but nothing is downloaded, and so only a local folder is converted."""
    source, quant = stored.split_quant(spec)
    if os.path.isdir(source) or stored.locate(spec):
        return resolve_model(spec)
    cached = _repository(source).cached_files()
    with suppress(BadModel, NotFound):
        if parts := choose_gguf(source, sorted(cached), quant):
            return cached[parts[0]] / parts[0]
    raise NotFound(f"There is no file {spec}, and no such model is on this machine. `tokend pull` fetches one.")


def _repository(repo_id: str) -> Repository:
    from tokend.models.hub import Repository  # a model that is here starts sooner without it

    return Repository(repo_id)


def _from_folder(folder: str, quant: str | None) -> Path:
    target = Path(file_for_folder(folder, quant))
    home, version = Path(folder_home(folder)), target.name.partition("-")[0]
    if target.parent != home:  # the folder has gained a GGUF file since it was looked at
        return target
    with alone_in(home):
        (home / stored.SOURCE_FILE).write_bytes(os.fsencode(os.path.realpath(folder)))
        for old in map(Path, stored.conversions(str(home))):
            if not old.name.startswith(version):
                old.unlink()
                projector_of(old).unlink(missing_ok=True)
        _convert_once(folder, target, quant)
    return target


def _from_repository(repository: Repository, quant: str | None) -> Path:
    link = Path(stored.link_path(repository.id, quant))
    with alone_in(link.parent):
        if made_meanwhile := stored.follow(str(link)):
            return Path(made_meanwhile)
        model = _obtain(repository, quant)
        # Offline, a download is only the best of those at hand, so it does not become the default.
        if not (repository.unreachable and quant is None and model.is_absolute()):
            _relink(link, model)
    return link.parent / model


def _obtain(repository: Repository, quant: str | None) -> Path:
    """A downloaded model's path, or a converted one's name in its home, so that the cache can be moved."""
    converted = Path(stored.conversion_path(repository.id, quant))
    if converted.exists():
        return Path(converted.name)
    log.info(f"fetching {repository.id} from Hugging Face")
    try:
        parts = choose_gguf(repository.id, list(repository.files), quant)
    except (BadModel, NotFound) as error:
        if repository.unreachable:
            raise IOFailure(f"{repository.unreachable.message} Of the files already here: {error.message}") from None
        raise
    if not parts:
        _convert_once(repository, converted, quant)
        return Path(converted.name)
    if not repository.unreachable:
        from tokend.models.remote_check import check_remote

        check_remote(repository, parts[0])
    folder = repository.download(parts).absolute()
    link = stored.projector_link(str(folder / parts[0]))
    if link and (projector := published_projector(parts[0], list(repository.files))):
        _relink(Path(link), folder / projector)  # so that `ready` knows of it before it is fetched
    return folder / parts[0]


def fetch_projector(model: GGUFFile) -> Path | None:
    """The image encoder in the repository that a model was downloaded from, if there are both."""
    from tokend.models.remote_check import check_remote_projector

    path = os.path.abspath(model.path)
    if not ((download := stored.as_download(path)) and (place := stored.projector_link(path))):
        return None
    repository, name, link = _repository(download[0]), download[1], Path(place)
    with alone_in(link.parent):
        if not link.exists():  # or else another process fetched it while this one waited
            if (projector := published_projector(name, list(repository.files))) is None:
                if repository.unreachable:
                    raise repository.unreachable
                link.unlink(missing_ok=True)
                return None
            if not repository.unreachable:
                check_remote_projector(repository, projector, model)
            _relink(link, repository.download([projector]).absolute() / projector)
        return link.readlink()


def _relink(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _convert_once(source: str | Repository, target: Path, quant: str | None) -> None:
    from tokend.models.convert.converter import convert

    if not target.exists():  # or else another process made it while this one waited
        convert(source, target, quant or DEFAULT_CONVERSION)


@contextmanager
def alone_in(home: Path, wait: bool = True) -> Iterator[None]:
    """Holds a model's home against other processes. A home that is left empty is removed."""
    import shutil

    try:
        with _lock(home, wait):
            for abandoned in home.glob("*.partial"):
                shutil.rmtree(abandoned)
            try:
                yield
            finally:
                if set(os.listdir(home)) <= {LOCK_FILE, stored.SOURCE_FILE}:
                    for name in (stored.SOURCE_FILE, LOCK_FILE):
                        (home / name).unlink(missing_ok=True)
                    with suppress(OSError):  # the next process may be in already
                        home.rmdir()
    except OSError as error:
        raise IOFailure(f"Cannot write to {home}: {error.strerror}. Set TOKEND_CACHE to another folder.") from error


def _lock(home: Path, wait: bool) -> TextIO:
    while True:
        home.mkdir(parents=True, exist_ok=True)
        try:
            lock = open(home / LOCK_FILE, "w")  # noqa: SIM115
        except FileNotFoundError:
            if home.exists():
                raise
            continue
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                lock.close()
                raise IOFailure("Another process is preparing this model. Let it finish, or interrupt it.") from None
            log.info("waiting for another process to prepare this model")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_nlink:  # or else its last holder removed the home
            return lock
        lock.close()
