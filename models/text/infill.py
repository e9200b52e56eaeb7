"""The prompt that asks a model to fill in the text at a cursor."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from tokend.models.text.tokenizer import Tokenizer

# Models were trained to see names here, and a request has none to give. They are fixed, so that they stay cached.
_REPOSITORY_NAME = "project"
_CURRENT_FILE_NAME = "current"


class InfillPrompt(Struct, frozen=True):
    tokens: list[int]  # with no BOS
    prefix_only: bool  # the model has no markers, so it will continue the prefix without seeing the suffix


def encode_infill(
    tokenizer: Tokenizer, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = (), limit: int | None = None
) -> InfillPrompt:
    """`files` are (name, text). They come first and are tokenized apart, so that typing leaves their tokens cached."""
    markers = tokenizer.vocabulary.infill
    opening = list(_lay_out_files(tokenizer, files))
    num_chars = len(prefix) + sum(len(part) for part in opening if isinstance(part, str))
    if markers.prefix is None or markers.suffix is None or markers.middle is None:
        return InfillPrompt(tokenizer.encode_parts([*opening, prefix], False, limit, num_chars), prefix_only=True)
    before = tokenizer.encode_parts([*opening, markers.prefix, prefix], False, limit, num_chars)
    after = tokenizer.encode(suffix, continuation=True, limit=limit)
    return InfillPrompt([*before, markers.suffix, *after, markers.middle], prefix_only=False)


def _lay_out_files(tokenizer: Tokenizer, files: Sequence[tuple[str, str]]) -> Iterator[str | int]:
    markers = tokenizer.vocabulary.infill
    if files and markers.repository is not None and markers.file is not None:
        yield from (markers.repository, f"{_REPOSITORY_NAME}\n")
    for name, text in files:
        body = f"{name}\n{text}" if text.endswith("\n") else f"{name}\n{text}\n"
        yield from (f"{body}\n",) if markers.file is None else (markers.file, body)
    if files and markers.file is not None:
        yield from (markers.file, f"{_CURRENT_FILE_NAME}\n")
