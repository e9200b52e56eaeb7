"""The fields that conversion reads in tokenizer.json and tokenizer_config.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from tokend.kernels.errors import Unsupported

Piece = dict[str, dict[str, Any]]  # of a post-processor's template: {"SpecialToken" or "Sequence": {"id": its name}}


class _SpecialToken(Struct):
    ids: list[int]


class Step(Struct):
    """A normalizer, pre-tokenizer or post-processor, or a sequence of them."""

    type: str
    normalizers: list["Step"] = []
    pretokenizers: list["Step"] = []
    processors: list["Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    individual_digits: bool = False
    add_prefix_space: bool | None = None
    use_regex: bool = True
    prepend_scheme: str = "always"
    # BertNormalizer's
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None  # None: if it lowercases
    precompiled_charsmap: bytes | None = None
    # TemplateProcessing's
    single: list[Piece] = []
    pair: list[Piece] = []
    special_tokens: dict[str, _SpecialToken] = {}
    # BertProcessing's and RobertaProcessing's
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None


class AddedToken(Struct):
    content: str
    id: int = 0
    special: bool = False


class _Model(Struct):
    type: str | None = None
    vocab: dict[str, int] | list[tuple[str, Annotated[float, Meta(ge=-1e30, le=1e30)]]] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None
    unk_id: int | None = None
    continuing_subword_prefix: str | None = None
    max_input_chars_per_word: int | None = None

    @property
    def kind(self) -> str:
        """Files from early releases of the library have no `type`, and it tells them by their fields."""
        if isinstance(self.vocab, list):
            return "Unigram"
        return self.type or ("WordPiece" if self.max_input_chars_per_word else "BPE")

    def spellings(self) -> dict[int, str]:
        if isinstance(self.vocab, list):
            return {token: spelling for token, (spelling, _) in enumerate(self.vocab)}
        return {token: spelling for spelling, token in self.vocab.items()}


class TokenizerFile(Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class _NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[_NamedTemplate] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    model_max_length: float | None = None  # 1e30 where there is no limit


def steps_of(step: Step | None) -> Iterator[Step]:
    if step is not None and step.type != "Sequence":
        yield step
    elif step is not None:
        for inner in [*step.normalizers, *step.pretokenizers, *step.processors]:
            yield from steps_of(inner)


def unsupported_tokenizer(path: Path, what: str) -> Unsupported:
    return Unsupported(f"{path} uses {what}, which tokend cannot convert. Use a GGUF of this model.")
