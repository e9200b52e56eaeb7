"""A model's image encoder when none is named: beside its file, in its repository, or in ollama's store."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from tokend.kernels.errors import TokendError, Unsupported
from tokend.models import ollama, stored
from tokend.models.fetch import fetch_projector
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.vision.kinds import FAMILIES, check_projector
from tokend.models.vision.names import is_quant_label, projectors_near


def has_projector(model: GGUFFile) -> bool:
    """Whether one that suits it is here, or is known to be in its repository. It uses no network."""
    if not _can_see(model):
        return False
    link = _link(model)
    if link and link.is_symlink() and not link.exists():
        return True
    return any(_suits(path, model) for path in _candidates(model))


def find_projector(model: GGUFFile) -> Path:
    """It downloads one that is not here yet. If there is none, the refusal says what to do."""
    if not _can_see(model):
        family = model.metadata.get("general.architecture")
        raise Unsupported(f"{model.path} takes no images: it is {family}, and only {', '.join(FAMILIES)} do.")
    candidates = list(_candidates(model))
    if path := next((path for path in candidates if _suits(path, model)), None):
        return path
    if path := fetch_projector(model):
        candidates.insert(0, path)
    if candidates:
        check_projector(open_gguf(candidates[0]), model)  # which says why, if it does not suit
        return candidates[0]
    if any(name.startswith("v.") for name in (model.original or model).tensors):
        raise Unsupported(f"{model.path} holds its own image encoder, which tokend cannot read. {ollama.ADVICE}.")
    raise Unsupported(f"{model.path} has no image encoder beside it. If it has an mmproj file, give it with --mmproj.")


def _can_see(model: GGUFFile) -> bool:
    return model.metadata.get("general.architecture") in FAMILIES


def _suits(path: Path, model: GGUFFile) -> bool:
    with suppress(TokendError):
        check_projector(open_gguf(path), model)
        return True
    return False


def _link(model: GGUFFile) -> Path | None:
    link = stored.projector_link(os.path.abspath(model.path))
    return Path(link) if link else None


def _candidates(model: GGUFFile) -> Iterator[Path]:
    path = Path(os.path.abspath(model.path))
    if (link := _link(model)) and link.exists():
        yield link.readlink()
    yield from _beside(path, model)
    if path.is_symlink():
        yield from _beside(path.resolve(), model)
    yield from _in_ollama(path.resolve())


def _beside(path: Path, model: GGUFFile) -> Iterator[Path]:
    top = path.parent.parent if is_quant_label(path.parent.name) else path.parent
    files = [str(file.relative_to(top)) for folder in {top, path.parent} for file in folder.glob("*.gguf")]
    certain, shared = projectors_near(str(path.relative_to(top)), files)
    yield from (top / name for name in certain)
    own_name = model.metadata.get("general.name")
    for name in shared:
        with suppress(TokendError):  # llama.cpp's converter gives a model and its encoder one name
            if own_name and open_gguf(top / name).metadata.get("general.name") == own_name:
                yield top / name


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def _in_ollama(blob: Path) -> Iterator[Path]:
    """Its files are named by their digests, and a manifest lists each model's."""
    if blob.parent.name != "blobs" or not blob.name.startswith("sha256-"):
        return
    for path in sorted(blob.parent.parent.glob("manifests/*/*/*/*")):
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            layers = msgspec.json.decode(path.read_bytes(), type=_Manifest).layers
            blobs = {layer.media_type: blob.with_name(layer.digest.replace(":", "-")) for layer in layers}
            if blob in blobs.values() and (projector := blobs.get("application/vnd.ollama.image.projector")):
                yield projector
