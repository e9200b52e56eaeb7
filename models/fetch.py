"""From what `--model` names to a GGUF file on this machine. A model that is already here costs no network call."""

import fcntl
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tokend.kernels.errors import BadModel, BadRequest, IOFailure, NotFound
from tokend.models.cache import cache_folder
from tokend.models.default import DEFAULT_MODEL
from tokend.models.gguf_file import SPLIT_NAME
from tokend.models.hub import Repository, files_under, is_checkpoint_file

DEFAULT_CONVERSION = "Q8_0"

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "F16", "BF16", "F32")
_QUANT = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
_NOT_A_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)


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


def choose_gguf(source: str, files: Sequence[str], quant: str | None) -> list[str]:
    """The parts of the wanted model among a folder's or repository's files; empty if it must be converted."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(file).name):
            split = SPLIT_NAME.fullmatch(file)
            models.setdefault(split["stem"] if split else file.removesuffix(".gguf"), []).append(file)
    if quant is None and len(models) == 1:
        return models.popitem()[1]

    for wanted in [quant] if quant else _PREFERRED_QUANTS:
        label = re.compile(rf"(^|[-_./]){re.escape(wanted.removesuffix('.GGUF'))}($|[-./])", re.IGNORECASE)
        matches = [name for name in models if label.search(name)]
        exact = [name for name in matches if PurePosixPath(name).name.upper() == wanted.removesuffix(".GGUF")]
        if len(exact or matches) > 1:
            raise BadRequest(f"{source} has several {wanted} models. Add ':NAME', with one of {_names(matches)}.")
        if matches:
            parts = models[(exact or matches)[0]]
            return [part for part in parts if not SPLIT_NAME.fullmatch(part)] or parts  # if it is there whole too

    if any(is_checkpoint_file(file) and file.endswith(".safetensors") for file in files):
        return []
    if not models:
        raise BadModel(f"{source} holds no GGUF model and no model.safetensors. Choose one that has either.")
    raise NotFound(f"{source} has no {quant or 'usual'} quantization. Add ':NAME', with one of {_names(models)}.")


def _names(models: Iterable[str]) -> str:
    return ", ".join(PurePosixPath(name).name for name in models)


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
    if not os.path.exists(link):
        with _alone_in(home):
            if not link.exists():
                model = _obtain(repository, quant, home)
                link.unlink(missing_ok=True)
                link.symlink_to(model)
    return home / link.readlink()


def _obtain(repository: Repository, quant: str | None, home: Path) -> Path:
    """A downloaded model's path, or a converted one's name in `home`, so that the cache can be moved."""
    converted = Path(f"{repository.name}-{quant or DEFAULT_CONVERSION}.gguf")
    if (home / converted).exists():
        return converted
    print(f"tokend: fetching {repository.id} from Hugging Face", file=sys.stderr, flush=True)
    if parts := choose_gguf(repository.id, repository.files, quant):
        return repository.download(parts).absolute() / parts[0]
    _convert_once(repository.id, home / converted, quant or DEFAULT_CONVERSION)
    return converted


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
                print("tokend: waiting for another process to prepare this model", file=sys.stderr, flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in home.glob("*.partial"):
                shutil.rmtree(abandoned)
            yield
    except OSError as error:
        raise IOFailure(f"Cannot write to {home}: {error.strerror}. Set TOKEND_CACHE to another folder.") from error


def _digest(value: object) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(repr(value).encode())
