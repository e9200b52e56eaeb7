"""Which mmproj files are a model's, going by the names in its folder or repository."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from tokend.models.companions import named_as_companion

_QUANT = r"(?<![a-z\d])(?:[it]?q\d(?:_[a-z\d]{1,3})*|b?fp?(?:16|32)|[a-z]{2}fp4(?:_moe)?)(?![a-z\d])"
_ENDING = r"(-\d{5}-of-\d{5})?\.gguf$"
_SAYS_NOTHING = {"mmproj", "model", "ggml", "gguf", "ud", "i1", "imat", "imatrix"}
_PREFERRED_QUANTS = ("q8_0", "f16", "fp16", "bf16", "f32")


def is_quant_label(name: str) -> bool:
    """Such as `UD-Q4_K_XL`. A model in a folder so named shares the mmproj files of the folder above."""
    return bool(re.search(_QUANT, name.lower())) and not _words(name)


def projectors_near(model: str, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that can only be for this model, and those that could be for another one there too. The best come first.

    One is a model's if their names differ only in quantization, or if its name has only some words of the model's, as
    `mmproj-F16` and `mmproj-4B` do, and no other model has exactly that name.
    """
    own, others = _words(model), _other_models(model, files)
    candidates = _candidates(model, files)
    if named := [name for name in candidates if _words(name) == own]:
        return named, []
    vague = [name for name in candidates if _words(name) < own and _words(name) not in others]
    shared = [name for name in vague if any(_words(name) < other for other in others)]
    return [name for name in vague if name not in shared], shared


def published_projector(model: str, files: Sequence[str]) -> str | None:
    """A repository's mmproj is there for its models, so it need not bear their name: a fine-tune's often does not."""
    certain, shared = projectors_near(model, files)
    any_name = [] if _other_models(model, files) else _candidates(model, files)
    return next(iter(certain or shared or any_name), None)


def _candidates(model: str, files: Iterable[str]) -> list[str]:
    """Those in its own folder, or else those at the top. First come any of the model's own quantization."""
    found = [PurePosixPath(name) for name in files if name.endswith(".gguf")]
    found = [path for path in found if "mmproj" in path.name.lower()]
    near = [path for path in found if path.parent == PurePosixPath(model).parent]
    order = (*_quants(model), *_PREFERRED_QUANTS)

    def rank(name: str) -> tuple[int, str]:
        return min((order.index(quant) for quant in _quants(name) if quant in order), default=len(order)), name

    return sorted(map(str, near or (path for path in found if len(path.parts) == 1)), key=rank)


def _other_models(model: str, files: Iterable[str]) -> set[frozenset[str]]:
    return {_words(name) for name in files if name.endswith(".gguf") and not named_as_companion(name)} - {_words(model)}


def _quants(name: str) -> list[str]:
    return re.findall(_QUANT, PurePosixPath(name).name.lower())


def _words(name: str) -> frozenset[str]:
    """Those of a file's name that tell one model from another."""
    stem = re.sub(_QUANT, "", re.sub(_ENDING, "", PurePosixPath(name).name).lower())
    return frozenset(re.findall(r"(?:\d\.\d|[^\W_])+", stem)) - _SAYS_NOTHING
