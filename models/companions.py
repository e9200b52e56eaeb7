"""The GGUF files that are published beside a model and are not one: drafters, prediction heads, image encoders."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokend.models.gguf_file import GGUFFile

# Every start imports this file and few match these patterns, so `re` compiles them at their first use.
_DRAFTERS = "mtp|eagle3|dflash|dspark"
# llama.cpp's converter puts these first in a file's name, and publishers use them as folders.
# `ple-` holds per-layer embeddings alone, and `no-ple-` the rest of that model.
_COMPANION = rf"(?i)(^|/)({_DRAFTERS}|imatrix|ple|no-ple)[-_./]|mmproj[^/]*$"
_DRAFTER_WORD = rf"(?i)[-_.]({_DRAFTERS})[-_./]"
_QUANTIZED = r"(?i)(^|[-_./])([IT]?Q\d|[A-Z]{2}FP4)"

ASSISTANT = "gemma4-assistant"  # the architecture of Gemma 4's prediction head
_HEAD_WORDS = {"mtp", "assistant"}
_WORD = re.compile(r"[a-z0-9]+")
_PRECISION = r"(?<![a-z0-9])(ud-)?([it]?q\d(_[a-z0-9]+)*|b?f(16|32)|[a-z]{2}fp4)(?![a-z0-9])"

_BY_TYPE = {"mmproj": "an image or audio encoder", "adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
_BY_ARCHITECTURE = {"clip": _BY_TYPE["mmproj"], **dict.fromkeys(["eagle3", "dflash", ASSISTANT], "a drafter")}


def named_as_companion(name: str) -> bool:
    """`name` is a path within a repository or folder."""
    return re.search(_COMPANION, name) is not None


def named_as_head(name: str) -> bool:
    """A whole model that has kept its head may be named so too."""
    return not _HEAD_WORDS.isdisjoint(_WORD.findall(name.lower()))


def may_be_companion(name: str) -> bool:
    """Whole models are named so too: `X-MTP-Q8_0` may be the head alone, or X with its head kept."""
    return bool(re.search(_DRAFTER_WORD, name) or ("imatrix" in name.lower() and not re.search(_QUANTIZED, name)))


def is_companion(name: str, path: str) -> bool:
    """By its name within a repository, and by its header where that leaves doubt."""
    if named_as_companion(name) or not may_be_companion(name):
        return named_as_companion(name)
    from tokend.models.gguf_file import open_gguf

    return companion_kind(open_gguf(path)) is not None


def companion_kind(file: GGUFFile) -> str | None:
    """What its header shows the file to be, if that is not a model."""
    if _holds_only_nextn(file):
        return "a prediction head"
    kind, architecture = (str(file.metadata.get(key)) for key in ("general.type", "general.architecture"))
    return _BY_TYPE.get(kind) or _BY_ARCHITECTURE.get(architecture)


def is_head(file: GGUFFile) -> bool:
    """Whether it holds a prediction head, and no model."""
    return file.metadata.get("general.architecture") == ASSISTANT or _holds_only_nextn(file)


def heads_beside(model: str) -> list[str]:
    """The files named as the head of the model at this path, in its folder or in an `MTP` folder there.

    Such a name has `mtp` or `assistant`, perhaps a quantization, and otherwise only words of the model's name.
    """
    folder, name = os.path.split(model)
    own, found = set(_WORD.findall(name.lower())), []
    for inner in ("", "MTP", "mtp"):
        with suppress(OSError):
            for other in sorted(os.listdir(os.path.join(folder or ".", inner))):
                if other.endswith(".gguf") and (inner or other != name):
                    words = set(_WORD.findall(re.sub(_PRECISION, "", f"{inner}/{other}".lower())))
                    if words & _HEAD_WORDS and words - _HEAD_WORDS <= own:
                        found.append(os.path.join(folder, inner, other))
    return found


def _holds_only_nextn(file: GGUFFile) -> bool:
    return "blk.0.attn_norm.weight" not in file.tensors and any(".nextn." in name for name in file.tensors)
