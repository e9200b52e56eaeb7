"""Files from a Hugging Face repository, kept in that library's own cache."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tokend.kernels.errors import IOFailure, NotFound, TokendError
from tokend.models.gguf_file import part_names

log = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|model\.safetensors\.index)\.json"
    r"|model[^/]*\.safetensors|chat_template\.jinja|additional_chat_templates/tool_use\.jinja"
)


def is_checkpoint_file(name: str) -> bool:
    """Whether a conversion reads this file of a repository or folder."""
    return _CHECKPOINT_FILE.fullmatch(name) is not None


def files_under(folder: Path) -> list[str]:
    """Named as a repository names them. Quantizations are often kept a folder down."""
    return sorted(
        str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth) if path.is_file()
    )


class Repository:
    """Making one costs nothing: huggingface_hub is imported, and the network used, only when files are needed."""

    def __init__(self, repo_id: str) -> None:
        if not _REPOSITORY.fullmatch(repo_id) or repo_id.endswith(".gguf"):
            raise NotFound(f"There is no model at {repo_id}. Give a .gguf file, a Hugging Face folder, or owner/repo.")
        self.id = repo_id
        self.name = repo_id.partition("/")[2]
        self.unreachable: IOFailure | None = None  # set if `files` had to come from the cache
        self._cached: dict[str, Path] = {}  # the folder of each such file

    @cached_property
    def files(self) -> list[str]:
        """Where Hugging Face is out of reach, those that are already in its cache."""
        import huggingface_hub as hub

        try:
            with self._explaining_failures():
                return hub.list_repo_files(self.id)
        except IOFailure as error:
            self._cached = self._find_cached()
            if not self._cached:
                raise
            self.unreachable = error
            log.warning(f"Hugging Face is out of reach, so using the files of {self.id} that are here")
            return sorted(self._cached)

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
            return Path(hub.snapshot_download(self.id, allow_patterns=[glob.escape(name) for name in names]))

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

    def _find_cached(self) -> dict[str, Path]:
        """Whole GGUF models of any revision, the newest first, and the current revision's other files."""
        import huggingface_hub as hub

        config = hub.try_to_load_from_cache(self.id, "config.json")
        found = dict.fromkeys(files_under(Path(config).parent), Path(config).parent) if isinstance(config, str) else {}
        found = {name: folder for name, folder in found.items() if not name.endswith(".gguf")}
        revisions = Path(hub.constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}").glob("snapshots/*")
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
