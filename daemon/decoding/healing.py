"""Token healing: takes a half-typed word off the context, so that the model can choose a token that finishes it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import compress

from tokend.daemon.decoding.masks import Mask, mask_of
from tokend.daemon.decoding.steering import Steering
from tokend.daemon.decoding.text import text_pieces
from tokend.models.text.tokenizer import Tokenizer

MAX_HEALED = 4


class PieceIndex:
    """The vocabulary in the order of its bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.pieces = text_pieces(tokenizer)
        self._order = sorted(range(tokenizer.size), key=self.pieces.__getitem__)

    def starting_with(self, prefix: bytes) -> list[int]:
        def head(token: int) -> bytes:
            return self.pieces[token][: len(prefix)]

        return self._order[bisect_left(self._order, prefix, key=head) : bisect_right(self._order, prefix, key=head)]


class Healing:
    """Until the bytes taken off are spelt again, a token must either cover them all or be the next one taken off.

    So what is missing is always a run of the original tokens, which a decode that ends early can put back.
    """

    def __init__(self, index: PieceIndex, context: Sequence[int], most: int, steering: Steering | None) -> None:
        self._index = index
        self.missing: list[int] = []
        for count in range(1, min(most, MAX_HEALED, len(context) - 1) + 1):
            run = list(context[-count:])
            if not index.pieces[run[0]]:
                break
            if any(token != run[0] for token in index.starting_with(self._spell(run))):
                self.missing = run
        # A constraint may be slow to answer, so it is asked now about each mask that could be needed.
        self._masks = {
            len(self.missing) - start: self._mask_for(self.missing[start:], steering)
            for start in range(len(self.missing) if steering else 0)
        }

    def mask(self) -> Mask:
        return self._masks[len(self.missing)] if self._masks else self._mask_for(self.missing, None)

    def take(self, token: int) -> bytes:
        """Returns the bytes that the token adds to the text."""
        if token == self.missing[0]:
            del self.missing[0]
            return b""
        prefix, self.missing = self._spell(self.missing), []
        return self._index.pieces[token][len(prefix) :]

    def _mask_for(self, missing: Sequence[int], steering: Steering | None) -> Mask:
        prefix, pieces = self._spell(missing), self._index.pieces
        tokens = self._index.starting_with(prefix)
        if steering is not None:
            tokens = list(compress(tokens, steering.may_begin([pieces[token][len(prefix) :] for token in tokens])))
        return mask_of([*tokens, missing[0]], len(pieces))

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._index.pieces[token] for token in tokens)
