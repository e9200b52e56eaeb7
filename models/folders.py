"""Which GGUF file a local folder comes to."""

from pathlib import Path

import xxhash

from tokend.kernels.errors import IOFailure
from tokend.models.cache import cache_path
from tokend.models.choice import choose_gguf
from tokend.models.file_names import files_under, is_checkpoint_file
from tokend.models.stored import DEFAULT_CONVERSION


def file_for_folder(source: str, quant: str | None) -> str:
    """One of its own, or else the place in the cache for a conversion of it as it now is."""
    folder = Path(source)
    try:
        files = files_under(folder)
        states = [(file, (folder / file).stat()) for file in files if is_checkpoint_file(file)]
    except OSError as error:
        raise IOFailure(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from error
    if parts := choose_gguf(str(folder), files, quant):
        return str(folder / parts[0])
    version = _digest([(file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for file, state in states])
    return f"{folder_home(source)}/{version}-{quant or DEFAULT_CONVERSION}.gguf"


def folder_home(source: str) -> str:
    return cache_path("models", f"folder-{_digest(Path(source).resolve())}")


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
