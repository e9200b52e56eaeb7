"""How plain text becomes tokens: cut it into words, then merge each word's characters. Encoders have two more ways.

Merges are looked up in the file's own strings. A tokenizer library would first build tables from them, which for a
large vocabulary takes longer than all the rest of start-up.
"""

import heapq
import logging
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from itertools import count

import numpy as np

from tokend.kernels.errors import Unsupported
from tokend.models.cancellation import check_cancelled
from tokend.models.string_table import StringIndex
from tokend.models.text.pretokenizers import PRE_TOKENIZERS, patterns_for, split_words
from tokend.models.text.vocabulary import TokenKind, Vocabulary

SPACE = "▁"  # how SentencePiece writes one

_STEPS_PER_CHECK = 1024  # of merging one word, between two checks for cancellation
_NO_TEXT = (TokenKind.CONTROL, TokenKind.UNKNOWN, TokenKind.UNUSED)
BYTE_SPELLING = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level tokens write each byte as a visible character: itself if it is one, or else the next from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SHOW_BYTES = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN_BYTES)}
_HIDE_BYTES = {shown: byte for byte, shown in _SHOW_BYTES.items()}


class Scheme(ABC):
    adds_bos = True  # unless the file says otherwise
    space_prefix = False  # a text starts with a space that is not its own
    keeps_length = True  # a token stands for no more characters than its spelling has, and no character is dropped

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @abstractmethod
    def words(self, text: str) -> Iterator[str]:
        """Stretches of the text that no token crosses."""

    @abstractmethod
    def encode_word(self, word: str) -> list[int]: ...

    def added_tokens(self) -> dict[str, int]:
        """Those that their spelling in a text always becomes."""
        return self._vocabulary.of_kind(TokenKind.USER_DEFINED)

    def piece(self, token: int) -> bytes:
        kind, spelling = self._vocabulary.kind(token), self._vocabulary.spellings[token]
        if kind in _NO_TEXT:
            return b""
        if kind == TokenKind.BYTE and (byte := BYTE_SPELLING.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return _raw_bytes(spelling) if kind == TokenKind.USER_DEFINED else self._unspell(spelling)

    def _unspell(self, spelling: str) -> bytes:
        return _raw_bytes(spelling.replace(SPACE, " "))

    def _plain_token(self, spelling: str) -> int | None:
        token = self._vocabulary.ids.get(spelling)
        return None if token is None or self._vocabulary.kind(token) in _NO_TEXT else token


class Merging(Scheme):
    @abstractmethod
    def _rank(self, left: str, right: str) -> float | None:
        """Lower ranks merge first, and None never."""

    def encode_word(self, word: str) -> list[int]:
        return [token for symbol in self._merge(word) for token in self._tokens(symbol)]

    def _tokens(self, symbol: str) -> Iterator[int]:
        """The symbol's own token, or else those of its characters, or else those of their bytes."""
        if (token := self._plain_token(symbol)) is not None:
            yield token
        elif len(symbol) > 1:
            for character in symbol:
                yield from self._tokens(character)
        else:
            for byte in self._unspell(symbol):
                if (token := self._plain_token(f"<0x{byte:02X}>")) is None:
                    _warn_of_lost_byte(byte)
                else:
                    yield token

    def _merge(self, word: str) -> Iterator[str]:
        """Join neighbours for as long as any can be joined: the lowest rank first, and the leftmost among equals."""
        size = len(word)
        ends = array("i", range(1, size + 1))  # of the symbol that starts at each place; 0 where none does
        previous = array("i", range(-1, size))  # where the symbol before each place starts
        queue: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and (middle := ends[start]) < size:
                rank = self._rank(word[start:middle], word[middle : ends[middle]])
                if rank is not None:
                    heapq.heappush(queue, (rank, start, ends[middle]))

        for start in range(size):
            offer(start)
            if start % _STEPS_PER_CHECK == _STEPS_PER_CHECK - 1:
                check_cancelled()
        for step in count(1):
            if not queue:
                break
            if not step % _STEPS_PER_CHECK:
                check_cancelled()
            _, start, end = heapq.heappop(queue)
            middle = ends[start]
            if 0 < middle < size and ends[middle] == end:  # neither symbol has changed since the offer
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return (word[start:end] for start, end in enumerate(ends) if end)


class MergeList(Merging):
    """Merges in the order that the file lists them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._ranks: Mapping[str, int] = StringIndex(vocabulary.strings("merges"), last=False)

    def _rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")


class ByteLevel(MergeList):
    """GPT-2's scheme, and that of most models since: merges over a word's UTF-8 bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        name = vocabulary.setting("pre", str)
        if name not in PRE_TOKENIZERS:
            problem = "names no pre-tokenizer" if name is None else f"has the unknown pre-tokenizer {name[:80]!r}"
            raise Unsupported(
                f"{vocabulary.path} {problem} (tokenizer.ggml.pre). "
                f"Use a model with one of {', '.join(PRE_TOKENIZERS)}."
            )
        super().__init__(vocabulary)
        rules = PRE_TOKENIZERS[name]
        self.adds_bos = rules.adds_bos
        self._whole_words = rules.whole_words
        self._splits = rules.splits

    def words(self, text: str) -> Iterator[str]:
        return split_words(patterns_for(self._splits, text), text)

    def encode_word(self, word: str) -> list[int]:
        shown = word.encode().decode("latin-1").translate(_SHOW_BYTES)
        if self._whole_words and (token := self._plain_token(shown)) is not None:
            return [token]
        return super().encode_word(shown)

    def _unspell(self, spelling: str) -> bytes:
        try:
            return spelling.translate(_HIDE_BYTES).encode("latin-1")
        except UnicodeEncodeError:  # an added token that was stored as it reads
            return _raw_bytes(spelling)


class CharacterLevel(Merging):
    """Merges over characters, with a token for each byte of those that the vocabulary lacks."""

    def words(self, text: str) -> Iterator[str]:
        return (match[0] for match in self._word.finditer(text.replace(" ", SPACE)))

    @cached_property
    def _word(self) -> re.Pattern[str]:
        """These schemes merge across a whole text, but it can be cut between any characters that no token joins."""
        spellings = "\0".join(self._vocabulary.spellings)
        points = np.frombuffer(spellings.encode("utf-32-le", "surrogatepass"), "<u4")
        joined = []
        for separator in SPACE + "\n":
            before = "".join(map(chr, set(points[:-1][points[1:] == ord(separator)].tolist())))
            joined.append(f"(?<=[\0{re.escape(before)}]){separator}")
        return re.compile(f"(?s).(?:[^{SPACE}\n]++|{'|'.join(joined)})*+")


class SentencePiece(CharacterLevel):
    """Any neighbours that together spell a token merge, the best score first."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.space_prefix = vocabulary.setting("add_space_prefix", bool) is not False
        self._scores = vocabulary.scores()

    def _rank(self, left: str, right: str) -> float | None:
        token = self._plain_token(left + right)
        return None if token is None else -self._scores[token]


class Gemma4(CharacterLevel, MergeList):
    def words(self, text: str) -> Iterator[str]:
        for line in re.finditer(r"\n+|[^\n]+", text):
            if line[0].startswith("\n"):
                yield line[0]
            else:
                yield from super().words(line[0])

    def encode_word(self, word: str) -> list[int]:
        if word.startswith("\n") and (token := self._plain_token(word)) is not None:
            return [token]
        return super().encode_word(word)


def _open_wordpiece(vocabulary: Vocabulary) -> Scheme:
    from tokend.models.text.wordpiece import WordPiece

    return WordPiece(vocabulary)


def _open_unigram(vocabulary: Vocabulary) -> Scheme:
    from tokend.models.text.unigram import Unigram

    return Unigram(vocabulary)


_SCHEMES: dict[str, Callable[[Vocabulary], Scheme]] = {
    "gpt2": ByteLevel,
    "llama": SentencePiece,
    "gemma4": Gemma4,
    "bert": _open_wordpiece,
    "t5": _open_unigram,
}


def open_scheme(vocabulary: Vocabulary) -> Scheme:
    name = vocabulary.setting("model", str)
    if name is None:
        raise vocabulary.damaged("model", "is missing")
    if name not in _SCHEMES:
        raise Unsupported(
            f"{vocabulary.path} has the unknown tokenizer {name[:80]!r} (tokenizer.ggml.model). "
            f"Use a model with one of {', '.join(_SCHEMES)}."
        )
    return _SCHEMES[name](vocabulary)


def _raw_bytes(spelling: str) -> bytes:
    return spelling.encode(errors="surrogateescape")


@cache
def _warn_of_lost_byte(byte: int) -> None:
    logging.getLogger(__name__).warning(
        "the model has no token for the byte 0x%02X, so it is left out of any text", byte
    )
