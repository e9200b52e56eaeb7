"""The disk that the stored models take, and giving it back. Only what tokend fetched or made is ever deleted."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tokend.kernels.cpu.weight_cache import Entry, WeightCache
from tokend.kernels.errors import IOFailure
from tokend.models import stored
from tokend.models.cache import weights_folder
from tokend.models.downloads import Downloads, hub_folder
from tokend.models.fetch import alone_in
from tokend.models.file_names import files_under, is_checkpoint_file, part_names, projector_of
from tokend.models.stored import Stored


class Holding:
    """All that is on disk for one repository or converted folder, as of when it is first asked."""

    def __init__(self, home: str, source: str) -> None:
        self.home, self.source = Path(home), source
        self._downloads = Downloads(source) if stored.is_repository(source) else None

    @cached_property
    def models(self) -> list[Stored]:
        return stored.models_in(str(self.home), self.source)

    @cached_property
    def downloaded(self) -> list[Path]:
        """By tokend itself."""
        return self._downloads.files() if self._downloads else []

    def checkpoint(self, model: Stored) -> list[Path]:
        """The downloads that it was converted from. They serve every conversion, and are counted with the first."""
        if self._downloads is None or model != next((each for each in self.models if each.converted), None):
            return []
        snapshots = hub_folder(self.source).glob("snapshots/*")
        found = [folder / name for folder in snapshots for name in files_under(folder) if is_checkpoint_file(name)]
        # HF_HOME may have been another folder then.
        return found + [path for path in self.downloaded if _is_checkpoint(path) and path not in found]

    def foreign(self, model: Stored) -> list[Path]:
        """Those of its files that tokend has no record of downloading."""
        files = self.checkpoint(model) if model.converted else parts(model)
        return [path for path in files if path not in self.downloaded]

    def size(self, model: Stored) -> int:
        """Its GGUF files, whoever fetched them, and the checkpoint if tokend did."""
        return size_of([*parts(model), *(path for path in self.checkpoint(model) if path in self.downloaded)])

    def leftovers(self) -> list[Path]:
        """Unfinished work, and downloads that no model here needs."""
        needed = {path for model in self.models for path in (*parts(model), *self.checkpoint(model))}
        return [*self.home.glob("*.partial/*"), *(path for path in self.downloaded if path not in needed)]

    def remove(self, model: Stored | None) -> tuple[int, list[Path]]:
        """The model, if one is given, and the leftovers. Returns the bytes freed, and the files that had to stay."""
        last = model is not None and not (model.converted and sum(each.converted for each in self.models) > 1)
        kept = self.foreign(model) if model and last else []
        freed = size_of(self.home.glob("*.partial/*"))
        with alone_in(self.home, wait=False):  # which removes those
            try:
                if model is not None and model.converted:
                    freed += size_of(parts(model))
                    for path in parts(model):
                        path.unlink()
                for link in self.home.glob("*.link"):
                    if stored.follow(str(link)) in (None, model and model.path):
                        link.unlink()
                rest = Holding(str(self.home), self.source)
                for link in self.home.glob("*.mmproj"):
                    if all(stored.projector_link(each.path) != str(link) for each in rest.models):
                        link.unlink()
                if self._downloads:
                    freed += self._downloads.delete(rest.leftovers())
            except OSError as error:
                raise IOFailure(f"Cannot delete {error.filename}: {error.strerror}.") from None
        return freed, kept


def holdings() -> list[Holding]:
    return [Holding(home, source) for home, source in stored.homes().items()]


def packed_weights(model_path: str | None = None) -> list[Entry]:
    """The weight cache's entries for one model's files, or all of them."""
    try:
        entries = WeightCache(weights_folder()).entries()
    except OSError as error:
        path = error.filename or weights_folder()
        raise IOFailure(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if model_path is None:
        return entries
    files = [os.path.realpath(path) for path in _files_of(model_path)]
    return [entry for entry in entries if entry.source in files]


def parts(model: Stored) -> list[Path]:
    return _files_of(model.path)


def _files_of(model_path: str) -> list[Path]:
    """Its GGUF files, with its image encoder if that is here."""
    link = stored.projector_link(model_path)
    projector = Path(os.readlink(link)) if link and os.path.islink(link) else projector_of(Path(model_path))
    return [*map(Path, part_names(model_path)), *([projector] if projector.exists() else [])]


def size_of(files: Iterable[Path]) -> int:
    """A file that several of them link to counts once, and one that has gone counts for nothing."""
    sizes = {}
    for path in files:
        with suppress(OSError):
            status = path.stat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def _is_checkpoint(path: Path) -> bool:
    return is_checkpoint_file(path.name) or is_checkpoint_file(f"{path.parent.name}/{path.name}")
