"""Files from a Hugging Face repository, kept in that library's own cache."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from tokend.kernels.errors import IOFailure, NotFound, TokendError
from tokend.models.downloads import UNFINISHED, Downloads, hub_folder
from tokend.models.file_names import files_under, part_names
from tokend.models.progress import Bar, progress, size_text
from tokend.models.stored import is_repository, no_model_at

log = logging.getLogger(__name__)

_NOTABLE_BYTES = 100_000  # less than this, as a config.json is, gets no bar and no line


class Repository:
    """Making one costs nothing: huggingface_hub is imported, and the network used, only when files are needed."""

    def __init__(self, repo_id: str) -> None:
        if not is_repository(repo_id):
            raise no_model_at(repo_id)
        self.id = repo_id
        self.name = repo_id.partition("/")[2]
        self.unreachable: IOFailure | None = None  # set if `files` had to come from the cache
        self._cached: dict[str, Path] = {}  # the folder of each such file
        self._snapshot: Path | None = None  # of the first download, so that all files are of one commit

    @cached_property
    def files(self) -> dict[str, int]:
        """With their sizes. Where Hugging Face is out of reach, those that are already in its cache."""
        import huggingface_hub as hub

        try:
            with self._explaining_failures():
                entries = hub.list_repo_tree(self.id, recursive=True)
                return {entry.path: entry.size for entry in entries if isinstance(entry, hub.hf_api.RepoFile)}
        except IOFailure as error:
            self._cached = self.cached_files()
            if not self._cached:
                raise
            self.unreachable = error
            log.warning(f"Hugging Face is out of reach, so using the files of {self.id} that are here")
            return {name: (folder / name).stat().st_size for name, folder in sorted(self._cached.items())}

    def download(self, names: Sequence[str]) -> Path:
        """The folder that now holds these files."""
        import huggingface_hub as hub

        for name in names:
            if name not in self.files:
                raise self.unreachable or NotFound(
                    f"{self.id} has no {name}. Choose a repository with GGUF files or a transformers model."
                )
        if self.unreachable:
            return self._cached[names[0]]
        with self._explaining_failures():
            here = [name for name in names if isinstance(hub.try_to_load_from_cache(self.id, name), str)]
            sizes = {name: 0 if name in here else self.files[name] for name in names}
            notable = (total := sum(sizes.values())) >= _NOTABLE_BYTES
            with progress(f"downloading {self.name}", total, delay=0 if notable else math.inf) as bar:
                if notable and not bar.on_terminal:
                    log.info(f"downloading {size_text(total)}")
                with _warnings_above(bar):
                    for name in names:
                        before = bar.done
                        folder = self._download(name, bar)
                        bar.reach(before + sizes[name])
            return folder

    def _download(self, name: str, bar: Bar) -> Path:
        """One file at a time, and on this thread, so that Ctrl-C stops it at once. Returns the snapshot's folder."""
        import huggingface_hub as hub

        record, blobs = Downloads(self.id), hub_folder(self.id) / "blobs"
        others, fetched = set(blobs.glob(f"*{UNFINISHED}")), False

        def begin() -> None:
            nonlocal fetched
            fetched = True
            for unfinished in set(blobs.glob(f"*{UNFINISHED}")) - others:
                record.add(unfinished)  # it stays behind if this process is killed

        commit = self._snapshot.name if self._snapshot else None
        path = Path(hub.hf_hub_download(self.id, name, revision=commit, tqdm_class=_relay(begin, bar))).absolute()
        if fetched:
            record.add(path)
            record.delete_attempts_at(path)
        self._snapshot = path.parents[name.count("/")]
        return self._snapshot

    @contextmanager
    def stream_start(self, name: str, most: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """A file's whole size, and up to `most` of its first bytes, which are received only as they are taken."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url, timeout = hub.hf_hub_url(self.id, name), hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers = build_hf_headers() | {"Range": f"bytes=0-{most - 1}", "Accept-Encoding": "identity"}
        with (
            self._explaining_failures(),
            hub.get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply,
        ):
            hub.hf_raise_for_status(reply)
            # A mirror may ignore the range and start to send the whole file.
            size = reply.headers.get("Content-Range", "").partition("/")[2] or reply.headers["Content-Length"]
            yield int(size), reply.iter_bytes()

    def cached_files(self) -> dict[str, Path]:
        """Whole GGUF models of any revision, the newest first, and the current revision's other files."""
        import huggingface_hub as hub

        config = hub.try_to_load_from_cache(self.id, "config.json")
        found = dict.fromkeys(files_under(Path(config).parent), Path(config).parent) if isinstance(config, str) else {}
        found = {name: folder for name, folder in found.items() if not name.endswith(".gguf")}
        revisions = hub_folder(self.id).glob("snapshots/*")
        for folder in sorted(revisions, key=os.path.getmtime):
            names = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf") if path.is_file()]
            found |= {name: folder for name in names if set(part_names(name)) <= set(names)}
        return found

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except TokendError:
            raise
        except errors.GatedRepoError as error:
            raise IOFailure(f"{self.id} is gated. Accept its terms on huggingface.co, and set HF_TOKEN.") from error
        except Exception as error:  # the HTTP library's errors share no other base
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
                raise NotFound(
                    f"There is no file or folder {self.id}, and Hugging Face gives no such repository. "
                    "Check the name, or set HF_TOKEN if it is private."
                ) from error
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise IOFailure(
                f"Cannot download {self.id}: {cause.rstrip('.')}. Check the network and the disk, then retry."
            ) from error


def _relay(begin: Callable[[], None], bar: Bar) -> Any:
    """A class for the library's bars, which moves ours. One is made only for a file that is not here yet."""
    from tqdm import tqdm

    before = bar.done

    class Relay(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

        def __init__(self, *_: object, total: int | None = None, initial: int = 0, **__: object) -> None:
            super().__init__(total=total, disable=True)
            self._written = self._received = initial
            begin()

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            bar.reach(before + max(self._written, self._received))

        def update_transfer(self, n: float | None = 1) -> None:
            """Xet writes in large steps, long after it has received the bytes."""
            self._received += int(n or 0)
            self.update(0)

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            pass

    return Relay


def _warnings_above(bar: Bar) -> AbstractContextManager[None]:
    """The library logs each retry, which must not land in the middle of the bar."""
    if not bar.on_terminal:
        return nullcontext()
    from tqdm.contrib.logging import logging_redirect_tqdm

    return logging_redirect_tqdm([logging.getLogger("huggingface_hub")])
