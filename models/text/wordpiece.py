"""BERT's tokenizer: clean the text, cut it at spaces and around punctuation, then take each word's longest pieces."""

import string
import unicodedata
from collections.abc import Iterator

from tokend.models.cancellation import check_cancelled
from tokend.models.text.schemes import SPACE, Scheme
from tokend.models.text.vocabulary import Vocabulary

LONGEST_WORD = 100  # in characters; a longer one is unknown

_CHUNK_CHARS = 4096  # cleaned at once, so that the start of a long text costs no more than a short one
_REMEMBERED_CHARS = 1 << 16
# Each of these is a word of its own. transformers leaves out U+2B820 to U+2B91F, and the models learnt it so.
_IDEOGRAPHS = (
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF)),
    *((0x20000, 0x2A6DF), (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)


class _Cleaning(dict[int, str]):
    """A table for `str.translate`, filled as characters are met. What is a word by itself gets spaces around it."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def __missing__(self, point: int) -> str:
        cleaned = self._clean(chr(point))
        if len(self) < _REMEMBERED_CHARS:
            self[point] = cleaned
        return cleaned

    def _clean(self, character: str) -> str:
        if character in "\t\n\r":
            return " "
        if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
            return ""
        text = character
        if self._strip_accents:  # this also takes a Hangul syllable apart, into jamo that are letters and so stay
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        if self._lowercase:
            text = text.lower()
        if any(first <= ord(character) <= last for first, last in _IDEOGRAPHS):
            return f" {text} "
        return "".join(f" {part} " if _is_punctuation(part) else part for part in text)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


class WordPiece(Scheme):
    """GGUF marks a piece that starts a word with SentencePiece's space, and drops the ## from the others."""

    space_prefix = True
    keeps_length = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        lowercase = vocabulary.setting("normalizer.lowercase", bool)
        if lowercase is None:  # older files do not say, but only a cased vocabulary has capitals
            lowercase = f"{SPACE}A" not in vocabulary.ids
        strip_accents = vocabulary.setting("normalizer.strip_accents", bool)
        self._cleaning = _Cleaning(lowercase, lowercase if strip_accents is None else strip_accents)
        self._unknown = vocabulary.required("unknown", "[UNK]")

    def added_tokens(self) -> dict[str, int]:
        added = super().added_tokens().items()
        return {bare: token for spelling, token in added if (bare := spelling.removeprefix(SPACE))}

    def words(self, text: str) -> Iterator[str]:
        unfinished = ""
        for start in range(0, len(text), _CHUNK_CHARS):
            check_cancelled()
            cleaned = unfinished + text[start : start + _CHUNK_CHARS].translate(self._cleaning)
            words = cleaned.split()
            unfinished = words.pop()[: LONGEST_WORD + 1] if cleaned[-1:].strip() else ""
            yield from words
        if unfinished:
            yield unfinished

    def encode_word(self, word: str) -> list[int]:
        if len(word) > LONGEST_WORD:
            return [self._unknown]
        tokens, start = [], 0
        while start < len(word):
            if start and word[start] == SPACE:  # the character itself, which must not pass for the start of a word
                return [self._unknown]
            for end in range(len(word), start, -1):
                if (token := self._plain_token(word[start:end] if start else SPACE + word[:end])) is not None:
                    break
            else:
                return [self._unknown]
            tokens.append(token)
            start = end
        return tokens
