"""The end of a decode's context: what may be drawn there, and further on along a draft."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokend.daemon.decoding.healing import Healing
from tokend.daemon.decoding.masks import Mask, only_token
from tokend.daemon.decoding.options import DecodeOptions
from tokend.kernels.sampling import Draw
from tokend.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokend.daemon.decoding.constraints.constraint import Constraint


class LogitsProcessor:
    """A constraint applies to the text that the decode adds, so not to the bytes that healing spells again."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: DecodeOptions,
        context: Sequence[int],
        healing: Healing | None,
        constraint: "Constraint | None",
    ) -> None:
        self._tokenizer, self._options, self._healing, self._constraint = tokenizer, options, healing, constraint
        self.context = array("i", context)
        del self.context[len(context) - len(self.missing) :]
        sampling = options.sampling
        penalized = sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._window = options.penalty_window if penalized else 0

    @property
    def missing(self) -> Sequence[int]:
        """The healed tokens that have yet to be spelt again."""
        return () if self._healing is None else self._healing.missing

    @property
    def complete(self) -> bool:
        return self._constraint is not None and self._constraint.complete

    def is_end(self, token: int) -> bool:
        return token in self._tokenizer.end_tokens and not self._options.ignore_eos

    def draw(self, row: int, draft: Sequence[int], alternatives: int | None) -> Draw:
        """For the token after the context and `draft`."""
        recent = [*self.context[-self._window :], *draft][-self._window :] if self._window else ()
        position = len(self.context) + len(draft)
        return Draw(row, position, self._options.sampling, recent, self._mask(draft), alternatives)

    def forced(self, draft: Sequence[int]) -> int | None:
        mask = self._mask(draft)
        return None if mask is None else only_token(mask)

    def admits(self, draft: Sequence[int], token: int) -> bool:
        """Whether `token` may join the draft. One that would finish the decode needs no row, so it may not."""
        return not self.is_end(token) and (self._constraint is None or self._constraint.look_ahead(draft, token))

    def take(self, token: int) -> bytes:
        """Add a token to the context, and return the bytes that it adds to the text."""
        self.context.append(token)
        if self._healing is not None and self._healing.missing:
            piece = self._healing.take(token)
            if piece and self._constraint is not None:
                self._constraint.take_bytes(piece)
            return piece
        if self._constraint is not None and not self.is_end(token):
            self._constraint.take(token)
        return self._tokenizer.piece(token)

    def _mask(self, draft: Sequence[int]) -> Mask | None:
        if self._healing is not None and self._healing.missing:
            return self._healing.mask(None if self._constraint is None else self._constraint.may_begin)
        return None if self._constraint is None else self._constraint.mask(draft)
