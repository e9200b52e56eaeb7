"""One decode's way through a compiled constraint."""

from collections.abc import Mapping, Sequence

import numpy as np
from llguidance import LLMatcher
from msgspec import Struct

from tokend.daemon.decoding.constraints.grammars import refusal
from tokend.daemon.decoding.masks import Mask, allows
from tokend.kernels.errors import BadRequest


class Vocabulary(Struct, frozen=True):
    size: int
    ends: Mask
    byte_tokens: Mapping[int, int]


class Constraint:
    """It can look ahead along a draft. The matcher stays there, so that accepted tokens are not parsed twice."""

    def __init__(self, compiled: LLMatcher, field: str, vocabulary: Vocabulary, ignore_eos: bool) -> None:
        self._compiled, self._field, self._vocabulary, self._ignore_eos = compiled, field, vocabulary, ignore_eos
        self._matcher = compiled.deep_copy()
        self._taken: list[int] = []
        self._ahead: list[int] = []  # drafted tokens that the matcher has consumed as well
        self._masks: list[Mask | None] = []  # after none of them, after one, and so on; None once complete
        self._may_look_ahead = True

    @property
    def complete(self) -> bool:
        """Whether nothing may follow."""
        return self.mask() is None

    def mask(self, draft: Sequence[int] = ()) -> Mask | None:
        """What may follow the tokens taken and a draft that passed `look_ahead`."""
        return self._masks[len(draft)]

    def replay(self, tokens: Sequence[int], position: int) -> None:
        """Start, from the tokens that the context holds from `position` on."""
        fitting = self._matcher.try_consume_tokens(list(tokens))
        self._check()
        self._taken += tokens[:fitting]
        rest = tokens[fitting:]
        if not rest:
            self._settle()
        elif len(rest) == 1 and allows(self._vocabulary.ends, rest[0]) and self._matcher.is_accepting():
            self._masks = [None]
        else:
            raise BadRequest(
                f"`constraint_from`: the token at position {position + fitting} does not fit `{self._field}`; "
                "give the position at which the constrained text began"
            )

    def take(self, token: int) -> None:
        if self._ahead[:1] == [token]:
            del self._ahead[0], self._masks[0]
            self._taken.append(token)
        else:
            self._take_anew([token])

    def may_begin(self, text: bytes) -> bool:
        """Whether these bytes may come next, whatever tokens spell them."""
        tokens = self._spell(text)
        return len(tokens) == len(text) and self._matcher.validate_tokens(tokens) == len(tokens)

    def take_bytes(self, text: bytes) -> None:
        self._take_anew(self._spell(text))

    def look_ahead(self, draft: Sequence[int], token: int) -> bool:
        """Whether `token` may follow a draft that passed already, and more may follow it.

        A fault on the way only ends the draft: the decode might never have gone there.
        """
        depth, mask = len(draft), self.mask(draft)
        if self._ahead[depth : depth + 1] != [token]:
            if mask is None or not allows(mask, token):
                return False
            self._go_back_to(depth)
            if not self._may_look_ahead:
                return False
            self._matcher.consume_token(token)
            following = self._compute_mask()
            if self._matcher.is_error():
                self._rebuild(depth)
                return False
            self._ahead.append(token)
            self._masks.append(following)
        return self._masks[depth + 1] is not None

    def _spell(self, text: bytes) -> list[int]:
        byte_tokens = self._vocabulary.byte_tokens
        return [byte_tokens[byte] for byte in text if byte in byte_tokens]

    def _take_anew(self, tokens: list[int]) -> None:
        self._go_back_to(0)
        self._matcher.consume_tokens(tokens)
        self._taken += tokens
        self._settle()

    def _settle(self) -> None:
        self._masks = [self._compute_mask()]
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise refusal(self._field, self._matcher.get_error())

    def _go_back_to(self, depth: int) -> None:
        if len(self._ahead) > depth and not self._matcher.rollback(len(self._ahead) - depth):
            self._rebuild(depth)  # some features of Lark cannot be rolled back
        del self._ahead[depth:], self._masks[depth + 1 :]

    def _rebuild(self, depth: int) -> None:
        """A matcher never leaves an error. Replacing it takes time, so it is not risked twice."""
        self._may_look_ahead = False
        self._matcher = self._compiled.deep_copy()
        self._matcher.consume_tokens(self._taken + self._ahead[:depth])

    def _compute_mask(self) -> Mask | None:
        if self._matcher.is_stopped():
            return None
        size, ends = self._vocabulary.size, self._vocabulary.ends
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        may_end = allows(words, size)  # llguidance's end token lies just past the vocabulary
        words[size // 32] &= (1 << size % 32) - 1
        mask = words[: len(ends)]
        if not mask.any():
            return None
        return mask | ends if may_end and not self._ignore_eos else mask
