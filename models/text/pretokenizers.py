"""How each byte-level tokenizer cuts text into words, by the name that `tokenizer.ggml.pre` gives it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

Pattern = Any  # of `regex`, or of `re`

_MAX_ASCII_CHARS = 1 << 16  # `re` holds the GIL throughout a match
_IN_ASCII = {"L": "A-Za-z", "Lu": "A-Z", "Ll": "a-z", "N": "0-9", "Lt": "", "Lm": "", "Lo": "", "M": ""}
_PROPERTY = r"\\p\{(\w+)\}"


class PreTokenizer(Struct, frozen=True):
    splits: tuple[str, ...]  # patterns for `split_words`. None may read a long run again from each of its characters
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


def patterns_for(splits: tuple[str, ...], text: str) -> Sequence[Pattern]:
    """ASCII needs no tables of Unicode, and so neither the `regex` package nor the 15 ms that it takes to import."""
    return (len(text) <= _MAX_ASCII_CHARS and text.isascii() and _for_ascii(splits)) or _for_any_text(splits)


@cache
def _for_any_text(splits: tuple[str, ...]) -> list[Pattern]:
    import regex  # type: ignore[import-untyped]

    return [regex.compile(pattern) for pattern in splits]


@cache
def _for_ascii(splits: tuple[str, ...]) -> list[Pattern]:
    """With each property written out as its ASCII characters. Empty for patterns that need more of `regex`."""
    whole = "".join(splits)
    if "(*" in whole or "(?V1)" in whole or not _IN_ASCII.keys() >= {*re.findall(_PROPERTY, whole)}:
        return []

    def write_out(found: re.Match[str]) -> str:
        members = re.sub(_PROPERTY, lambda named: _IN_ASCII[named[1]], found[0])
        return members if found[0].startswith("[") else f"[{members}]"

    return [re.compile(re.sub(rf"\[[^]]*\]|{_PROPERTY}", write_out, pattern), re.ASCII) for pattern in splits]


def split_words(patterns: Sequence[Pattern], text: str, timeout: float | None = None) -> Iterator[str]:
    """Each pattern in turn cuts every piece so far into its matches and the stretches between them."""
    words = iter([text])
    for pattern in patterns:
        words = _split(pattern, words, timeout)
    return words


def _split(pattern: Pattern, pieces: Iterable[str], timeout: float | None) -> Iterator[str]:
    for piece in pieces:
        done = 0
        for match in pattern.finditer(piece) if timeout is None else pattern.finditer(piece, timeout=timeout):
            start, end = match.span()
            if start > done:
                yield piece[done:start]
            yield piece[start:end]
            done = end
        if done < len(piece):
            yield piece[done:]


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_word(but: str = "") -> str:
    """Capitals, then small letters. Scripts with no case count as both. `but` takes a set out of them."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    return f"(?:{_LEAD}{upper}*{lower}+|{_LEAD}{upper}+{lower}*)"


GPT2_PATTERN = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT2 = PreTokenizer((GPT2_PATTERN,))
# GPT-2's, once every digit has been cut out: so a digit ends a run of spaces as the end of the text does.
_SINGLE_DIGITS = PreTokenizer((rf"\p{{N}}|'(?:[stmd]|re|ve|ll)| ?\p{{L}}+|{_SYMBOLS}|\s+(?![^\s\p{{N}}])|\s+",))
_GPT4 = PreTokenizer((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",))
_LLAMA3 = replace(_GPT4, whole_words=True, adds_bos=True)
_GLM4 = replace(_GPT4, whole_words=True)
_QWEN2 = PreTokenizer((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",))
_QWEN35 = PreTokenizer(
    (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
)
_GPT4O = PreTokenizer((rf"{_cased_word()}(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",))
_TEKKEN = PreTokenizer((rf"{_cased_word()}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",), whole_words=True, adds_bos=True)

_WORD_WITHOUT_HAN = _cased_word(but=r"--\p{Han}")
_KIMI = PreTokenizer(
    (rf"(?V1)\p{{Han}}+|{_WORD_WITHOUT_HAN}(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",),
    whole_words=True,
)


def _or_skip(pattern: str, run: str = r"\s") -> str:
    """The same matches, where none starts before the last of a `run`. Passing over it at once is ten times quicker."""
    return rf"{pattern}|{run}+(?={run})(*SKIP)(*FAIL)"


_FROM_SAMARITAN_TO_HANGUL = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = PreTokenizer(
    (r"[\r\n]", _or_skip(r"\s?\p{L}+"), _or_skip(r"\s?\p{P}+"), _FROM_SAMARITAN_TO_HANGUL, r"\p{N}")
)
# DeepSeek lists its letters one range at a time. They are those that have a case, within these stretches of Unicode.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}\u0295&&[\0-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\U000104fb"
    r"\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]]"
)
_DEEPSEEK_V2 = PreTokenizer(
    (
        r"[\r\n]",
        _or_skip(rf"(?V1)\s?{_DEEPSEEK_LETTERS}+"),
        _or_skip(r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", run=r"[^\S\u3000]"),
        r"\s++(*SKIP)\Z",
        _FROM_SAMARITAN_TO_HANGUL,
        r"\p{N}",
    )
)
_DEEPSEEK_V3 = PreTokenizer(
    (
        r"\p{N}{1,3}",
        r"[\u3040-\u30ff\u4e00-\u9fa5]+",  # kana and Han
        _or_skip(
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
            run=r"[^\s\p{L}\p{M}\p{P}\p{S}]",
        ),
    )
)

# Of the names for one way of cutting, the converter writes the first.
PRE_TOKENIZERS = {
    **dict.fromkeys(["gpt-2", "granite-docling", "gigachat", "roberta-bpe"], _GPT2),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _SINGLE_DIGITS),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "lfm2"], _LLAMA3),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _GPT4),
    **dict.fromkeys(["glm4", "glm5"], _GLM4),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _QWEN35,
    **dict.fromkeys(["gpt-4o", "llama4", "kanana2"], _GPT4O),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    "kimi-k2": _KIMI,
    "deepseek-coder": _DEEPSEEK_CODER,
    "deepseek-llm": _DEEPSEEK_V2,
    **dict.fromkeys(["deepseek-v3", "joyai-llm"], _DEEPSEEK_V3),
}
