"""Which files in Hugging Face's cache tokend itself downloaded. Other programs share that cache.

There, `models--OWNER--REPO/snapshots/COMMIT/NAME` is a link to a file in `blobs/`, which other commits may link to as
well, and which may in turn be a link into a store that all the repositories share.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from tokend.models.stored import repository_home

_RECORD_FILE = "downloads.jsonl"
UNFINISHED = ".incomplete"


def hub_folder(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}").absolute()


class Downloads:
    """The record for one repository. Whatever it does not hold, or has changed since, is somebody else's."""

    def __init__(self, repo_id: str) -> None:
        self._record = Path(repository_home(repo_id), _RECORD_FILE)

    def add(self, path: Path) -> None:
        with suppress(OSError):  # without the entry, the file is only kept when it could have been deleted
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with open(self._record, "a") as record:
                record.write(_entry(path))

    def files(self) -> list[Path]:
        """Links in snapshots, and unfinished files."""
        found: dict[Path, None] = {}
        with suppress(FileNotFoundError), open(self._record, errors="replace") as record:
            for line in record:
                with suppress(OSError, ValueError, LookupError, TypeError):
                    if _entry(path := Path(json.loads(line)["path"])) == line:
                        found[path] = None
        return list(found)

    def delete(self, paths: list[Path]) -> int:
        """Those of them that are tokend's. Returns the bytes freed."""
        own = self.files()
        freed = sum(_delete(path) for path in own if path in paths)
        if kept := [path for path in own if path not in paths]:
            self._record.write_text("".join(map(_entry, kept)))
        else:
            self._record.unlink(missing_ok=True)
        return freed

    def delete_attempts_at(self, path: Path) -> None:
        """What killed processes left of a file that is now whole. The library never resumes from it."""
        blob = _linked_from(path)
        if attempts := [each for each in self.files() if blob and each.name.startswith(f"{blob.name}.")]:
            self.delete(attempts)


def _entry(path: Path) -> str:
    """An unfinished file grows, but its name is never used again."""
    status, leads_to = path.stat(), os.path.relpath(path.resolve(), path.parent.resolve())
    version = None if path.name.endswith(UNFINISHED) else [leads_to, status.st_size, status.st_mtime_ns]
    return json.dumps({"path": str(path), "version": version}) + "\n"


def _delete(path: Path) -> int:
    """The link goes, and so does each step behind it that nothing else leads to."""
    repository = next(folder for folder in path.parents if folder.name.startswith("models--"))
    size, blob = path.stat().st_size, _linked_from(path)
    path.unlink()
    if blob is not None:
        if blob in map(_linked_from, repository.glob("snapshots/**/*")):
            return 0
        shared = _linked_from(blob)
        blob.unlink()
        if shared is not None:
            if shared in map(_linked_from, repository.parent.glob("*--*/blobs/*")):
                size = 0
            else:
                shared.unlink()
                shared.with_name(f"{shared.name}.refs").unlink(missing_ok=True)
    _remove_if_empty(repository)
    return size


def _linked_from(path: Path) -> Path | None:
    """One step, where `resolve` would take them all."""
    if not path.is_symlink():
        return None
    target = path.parent / path.readlink()
    return target.parent.resolve() / target.name


def _remove_if_empty(repository: Path) -> None:
    """All else that the library keeps there is notes about the files."""
    if not any(names for part in ("blobs", "snapshots") for _, _, names in os.walk(repository / part)):
        shutil.rmtree(repository, ignore_errors=True)
