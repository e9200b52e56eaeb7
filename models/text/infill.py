"""The prompt that asks a model to fill in the text at a cursor."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from tokend.models.text.tokenizer import Tokenizer

# Models were trained to see names here. These stand in for those that a request does not give.
_REPOSITORY_NAME = "project"
_CURRENT_FILE_NAME = "current"


class InfillPrompt(Struct, frozen=True):
    tokens: list[int]  # with no BOS
    prefix_only: bool  # the model has no markers, so it will continue the prefix without seeing the suffix
    num_typed_tokens: int = 0  # at the end, after the middle marker


def encode_infill(
    tokenizer: Tokenizer,
    prefix: str,
    suffix: str,
    files: Sequence[tuple[str, str]] = (),
    limit: int | None = None,
    typed: str = "",
    name: str | None = None,
) -> InfillPrompt:
    """`files` are (name, text), and `name` is the edited file's.

    The parts are tokenized apart, and what was `typed` comes last, so that a keystroke leaves all the rest cached.
    """
    markers = tokenizer.vocabulary.infill
    opening = list(_lay_out_files(tokenizer, files, name))
    num_chars = len(prefix) + len(typed) + sum(len(part) for part in opening if isinstance(part, str))
    # The last blank of an indentation belongs to the next word's token. If it were merged with the others, no word
    # could follow as the model has seen words follow, and it would indent further or end the line.
    typed, blank = (typed[:-1], typed[-1]) if typed.endswith(("  ", "\t\t", "\t ")) else (typed, "")
    loose = tokenizer.encode(blank, continuation=True)
    if markers.prefix is None or markers.suffix is None or markers.middle is None:
        tokens = tokenizer.encode_parts([*opening, prefix + typed], False, limit, num_chars)
        return InfillPrompt(tokens + loose, prefix_only=True)
    before = tokenizer.encode_parts([*opening, markers.prefix, prefix], False, limit, num_chars)
    after, begun = (tokenizer.encode(text, continuation=True, limit=limit) for text in (suffix, typed))
    return InfillPrompt([*before, markers.suffix, *after, markers.middle, *begun, *loose], False, len(begun + loose))


def _lay_out_files(tokenizer: Tokenizer, files: Sequence[tuple[str, str]], current: str | None) -> Iterator[str | int]:
    markers = tokenizer.vocabulary.infill
    if files and markers.repository is not None and markers.file is not None:
        yield from (markers.repository, f"{_REPOSITORY_NAME}\n")
    for name, text in files:
        body = f"{name}\n{text}" if text.endswith("\n") else f"{name}\n{text}\n"
        yield from (f"{body}\n",) if markers.file is None else (markers.file, body)
    if markers.file is not None and (files or current):
        yield from (markers.file, f"{current or _CURRENT_FILE_NAME}\n")
    elif current:
        yield f"{current}\n"
