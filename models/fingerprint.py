"""A digest of a model's content, which binds saved state to the weights that made it.

Hashing reads the whole model, so it waits until something needs the digest, and the result is remembered.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from tokend.kernels.errors import IOFailure
from tokend.models.cache import cache_folder
from tokend.models.cancellation import check_cancelled
from tokend.models.gguf_file import GGUFFile
from tokend.models.lora import Lora

_VERSION = 1
_CHUNK_BYTES = 1 << 20
# Names, provenance, packaging and the chat template: none changes the logits after given tokens.
_INERT_KEYS = re.compile(r"general\.(?!architecture$)|split\.|quantize\.|tokenizer\.chat_template")
# A file changed twice within one tick of a coarse clock keeps its times, so a new file's digest is not remembered.
SETTLED_NS = 2 * 10**9


class Fingerprint:
    """Make it when the model is loaded. It describes the files then open, whatever later becomes of their paths."""

    def __init__(self, file: GGUFFile, loras: Sequence[Lora] = ()) -> None:
        self._loras = [(Fingerprint(lora.file), lora.scale) for lora in loras]
        self._file = file.original or file
        self._loaded = self._stat()
        self._settled = all(time.time_ns() - part.st_ctime_ns > SETTLED_NS for part in self._loaded)
        self._lock = threading.Lock()
        self._value: str | None = None

    def value(self) -> str:
        with self._lock:
            if self._value is None:
                own = self.remembered() or self._compute()
                added = [(lora.value(), scale) for lora, scale in self._loras]
                self._value = xxhash.xxh3_128_hexdigest(repr((own, added)).encode()) if added else own
            return self._value

    def _stat(self) -> list[os.stat_result]:
        return [os.fstat(descriptor) for descriptor in self._file.descriptors]

    def _note(self, parts: list[os.stat_result]) -> Path:
        """Where the digest of these very files, in this very state, is remembered."""
        identity = [(p.st_dev, p.st_ino, p.st_size, p.st_mtime_ns, p.st_ctime_ns) for p in parts]
        return cache_folder() / "fingerprints" / xxhash.xxh3_128_hexdigest(repr((_VERSION, identity)).encode())

    def remembered(self) -> str | None:
        note = self._note(self._loaded)
        with suppress(OSError, UnicodeDecodeError):
            text = note.read_text()
            if text == _sealed(text[:32], note):
                return text[:32]
        return None

    def _compute(self) -> str:
        self._require_unchanged()
        try:
            value = _hash_model(self._file)
        except OSError as error:
            raise IOFailure(f"cannot read {self._file.path} to take its fingerprint: {error.strerror}") from None
        self._require_unchanged()
        note = self._note(self._loaded)
        if self._settled and note == self._note(self._stat()):
            with suppress(OSError):  # without a writable cache, the next process hashes again
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(_sealed(value, note))
        return value

    def _require_unchanged(self) -> None:
        """Not by ctime: deleting or replacing the path changes that, and leaves the content as it was."""
        for now, then in zip(self._stat(), self._loaded, strict=True):
            if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                raise IOFailure(f"{self._file.path} was changed after it was loaded; restart the daemon")


def _sealed(value: str, note: Path) -> str:
    """With a check, so that a torn or damaged note is not believed."""
    return f"{value} {xxhash.xxh3_64_hexdigest((value + note.name).encode())}\n"


def _hash_model(file: GGUFFile) -> str:
    metadata = sorted((key, value) for key, value in file.metadata.items() if not _INERT_KEYS.match(key))
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(metadata, enc_hook=list))
    for name, tensor in sorted(file.tensors.items()):
        digest.update(msgspec.msgpack.encode((name, tensor.type_name, tensor.shape)))
        # Read, not mapped: mapped pages would count towards the process's memory.
        for done in range(0, tensor.nbytes, _CHUNK_BYTES):
            check_cancelled()
            size = min(_CHUNK_BYTES, tensor.nbytes - done)
            digest.update(os.pread(file.descriptors[tensor.part], size, tensor.offset + done))
    return digest.hexdigest()
