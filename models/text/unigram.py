"""SentencePiece's unigram tokenizer, as XLM-RoBERTa has it: normalize a word, then find its likeliest pieces."""

import math
import re
import struct
from array import array
from collections.abc import Iterator

from tokend.models.cancellation import check_cancelled
from tokend.models.text.schemes import SPACE, Scheme
from tokend.models.text.vocabulary import Vocabulary

_UNKNOWN_PENALTY = 10.0  # an unknown character scores this far below the rarest piece
_STEPS_PER_CHECK = 1024  # within one word, between two checks for cancellation
_WORD_BREAK = re.compile(rf"{SPACE}|[^\S\x1c-\x1f]")  # Unicode's white space, which has four fewer than Python's


class _CharacterMap:
    """SentencePiece's compiled normalization: a double-array trie over UTF-8, then its leaves' texts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._damaged = vocabulary.damaged("precompiled_charsmap", "is damaged")
        self._units, self._replacements = array("I"), b""
        if vocabulary.setting("precompiled_charsmap", list):
            data = bytes(byte & 0xFF for byte in vocabulary.array("precompiled_charsmap", int))
            size = int.from_bytes(data[:4], "little")
            if size % 4 or not 0 < size <= len(data) - 4:
                raise self._damaged
            self._units.extend(struct.unpack_from(f"<{size // 4}I", data, 4))
            self._replacements = data[4 + size :]

    def normalize(self, text: str) -> str:
        if not self._units:
            return text
        data, result, at = text.encode(), bytearray(), 0
        try:
            while at < len(data):
                replacement, at = self._longest_match(data, at)
                result += replacement
                if not at % _STEPS_PER_CHECK:
                    check_cancelled()
            return result.decode()
        except (IndexError, ValueError):
            raise self._damaged from None

    def _longest_match(self, data: bytes, start: int) -> tuple[bytes, int]:
        """What replaces the longest key at `start`, and where that key ends. With no key there, the byte stays."""
        units, found = self._units, (data[start : start + 1], start + 1)
        node = _offset(units[0])
        for at in range(start, len(data)):
            node ^= data[at]
            unit = units[node]
            if not data[at] or unit & 0x800000FF != data[at]:
                break
            node ^= _offset(unit)
            if unit & 0x100:  # a key ends here
                place = units[node] & 0x7FFFFFFF
                found = self._replacements[place : self._replacements.index(0, place)], at + 1
        return found


def _offset(unit: int) -> int:
    return (unit >> 10) << (8 if unit & 0x200 else 0)


class Unigram(Scheme):
    """Any run of spaces counts as one, and spaces at the ends as none, as in every such encoder's tokenizer."""

    space_prefix = True
    keeps_length = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = vocabulary.scores()
        self._characters = _CharacterMap(vocabulary)
        self._unknown = vocabulary.required("unknown", "<unk>")
        self._unknown_score = min(self._scores) - _UNKNOWN_PENALTY
        self._longest = max(map(len, vocabulary.spellings))
        spaces = "".join(space for space in "\t\n\r" if self._characters.normalize(space) == " ")
        self._word = re.compile(f"[^ {spaces}]+")

    def words(self, text: str) -> Iterator[str]:
        return (match[0] for match in self._word.finditer(text))

    def encode_word(self, word: str) -> list[int]:
        parts = _WORD_BREAK.split(self._characters.normalize(word))
        return [token for part in parts if part for token in self._likeliest(SPACE + part)]

    def _likeliest(self, word: str) -> list[int]:
        # For each length of the word's start: its best score, and that cut's last token and where it begins.
        best = [0.0] + [-math.inf] * len(word)
        last = [(self._unknown, end - 1) for end in range(len(word) + 1)]
        for start in range(len(word)):
            for end in range(start + 1, min(len(word), start + self._longest) + 1):
                if (token := self._plain_token(word[start:end])) is not None:
                    score = best[start] + self._scores[token]
                elif end == start + 1:
                    token, score = self._unknown, best[start] + self._unknown_score
                else:
                    continue
                if score > best[end]:
                    best[end], last[end] = score, (token, start)
            if not start % _STEPS_PER_CHECK:
                check_cancelled()
        tokens: list[int] = []
        end = len(word)
        while end:
            token, end = last[end]
            if token != self._unknown or tokens[-1:] != [token]:  # a run of unknown characters is one token
                tokens.append(token)
        return tokens[::-1]
