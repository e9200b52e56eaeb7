"""Which of a folder's or repository's files is the wanted model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from tokend.kernels.errors import BadModel, BadRequest, NotFound
from tokend.models.companions import may_be_companion, named_as_companion, named_as_head
from tokend.models.file_names import SPLIT_NAME, is_checkpoint_file

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "F16", "BF16", "F32")

_Models = Mapping[str, list[str]]  # the files of each, by its path without the ending


def choose_gguf(source: str, files: Sequence[str], quant: str | None) -> list[str]:
    """The parts of the wanted model; empty if it must be converted."""
    ggufs = sorted(file for file in files if file.endswith(".gguf"))
    models = _group(file for file in ggufs if not named_as_companion(file))
    certain = {name: parts for name, parts in models.items() if not may_be_companion(parts[0])}
    if parts := _find(source, certain, quant):
        return parts
    convertible = any(is_checkpoint_file(file) and file.endswith(".safetensors") for file in files)
    # A name in doubt is taken when it is asked for or there is nothing else. Its header then shows what it is.
    if (quant or not (certain or convertible)) and (parts := _find(source, models, quant)):
        return parts
    if convertible:
        return []
    if ggufs and not models:
        raise BadModel(f"{source} holds only files that go with a model: {_names(ggufs)}. Give the model itself.")
    if not models:
        raise BadModel(f"{source} holds no GGUF model and no model.safetensors. Choose one that has either.")
    raise NotFound(f"{source} has no {quant or 'usual'} quantization. Add ':NAME', with one of {_names(models)}.")


def choose_head(source: str, files: Sequence[str], quant: str | None) -> list[str] | None:
    """The parts of a file that is named as a prediction head, if `quant` asks for one or there is no other model."""
    ggufs = sorted(file for file in files if file.endswith(".gguf"))
    others = [file for file in ggufs if not (named_as_head(file) or named_as_companion(file))]
    if others and not named_as_head(quant or ""):
        return None
    return _find(source, _group(filter(named_as_head, ggufs)), quant)


def _group(files: Iterable[str]) -> _Models:
    models: dict[str, list[str]] = {}
    for file in files:
        split = SPLIT_NAME.fullmatch(file)
        models.setdefault(split["stem"] if split else file.removesuffix(".gguf"), []).append(file)
    # A model that is there both whole and in parts is taken whole.
    return {name: [f"{name}.gguf"] if f"{name}.gguf" in parts else parts for name, parts in models.items()}


def _find(source: str, models: _Models, quant: str | None) -> list[str] | None:
    if quant is None and len(models) == 1:
        return next(iter(models.values()))
    for wanted in [quant.removesuffix(".GGUF")] if quant else _PREFERRED_QUANTS:
        label = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./]|_imat)", re.IGNORECASE)
        matches = [name for name in models if label.search(name)]
        exact = [name for name in matches if PurePosixPath(name).name.upper() == wanted]
        if len(exact or matches) > 1:
            raise BadRequest(f"{source} has several {wanted} models. Add ':NAME', with one of {_names(matches)}.")
        if matches:
            return models[(exact or matches)[0]]
    return None


def _names(models: Iterable[str]) -> str:
    return ", ".join(PurePosixPath(name).name for name in models)
