"""Files from a Hugging Face repository, kept in that library's own cache."""

import glob
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tokend.kernels.errors import IOFailure, NotFound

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
        self._offline_copy: Path | None = None

    @cached_property
    def files(self) -> list[str]:
        import huggingface_hub as hub

        try:
            with self._explaining_failures():
                return hub.list_repo_files(self.id)
        except IOFailure:
            config = hub.try_to_load_from_cache(self.id, "config.json")
            if not isinstance(config, str):
                raise
            print(f"tokend: Hugging Face is out of reach, so using the copy of {self.id} here", file=sys.stderr)
            self._offline_copy = Path(config).parent
            return files_under(self._offline_copy)

    def download(self, names: Sequence[str]) -> Path:
        """The folder that now holds these files."""
        import huggingface_hub as hub

        for name in names:
            if name not in self.files:
                raise NotFound(f"{self.id} has no {name}. Choose a repository with GGUF files or a transformers model.")
        if self._offline_copy is not None:
            return self._offline_copy
        with self._explaining_failures():
            return Path(hub.snapshot_download(self.id, allow_patterns=[glob.escape(name) for name in names]))

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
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
