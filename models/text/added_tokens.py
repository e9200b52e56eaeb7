"""Tokens that are found whole in a text, before any merging."""

import re
from collections.abc import Iterator, Mapping

from tokend.models.cancellation import check_cancelled

_HEAD = 2  # characters by which candidates are found: one pattern for thousands of spellings is slow to compile
_SEARCH_CHARS = 1 << 18  # in one search, which holds the GIL


class AddedTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._lengths = sorted({len(spelling) for spelling in ids}, reverse=True)
        self._heads = re.compile("|".join(re.escape(head) for head in {spelling[:_HEAD] for spelling in ids}))

    def find(self, text: str, start: int = 0) -> tuple[int, str] | None:
        """The place and spelling of the first token from `start` on, and the longest of those that begin there."""
        while self.ids and start < len(text):
            check_cancelled()
            if not (head := self._heads.search(text, start, start + _SEARCH_CHARS + _HEAD)):
                start += _SEARCH_CHARS
                continue
            start = head.start()
            for length in self._lengths:
                if (spelling := text[start : start + length]) in self.ids:
                    return start, spelling
            start += 1
        return None

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens, and the stretches of text around them, none of which is empty."""
        done = 0
        while found := self.find(text, done):
            start, spelling = found
            if start > done:
                yield text[done:start]
            yield self.ids[spelling]
            done = start + len(spelling)
        if done < len(text):
            yield text[done:]
