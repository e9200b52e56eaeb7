"""Says how to draw a decode's next token, and those along a draft: the sampling options, penalties and mask."""

from array import array
from collections.abc import Sequence

from tokend.daemon.decoding.healing import Healing
from tokend.daemon.decoding.masks import Mask, only_token
from tokend.daemon.decoding.steering import Steering
from tokend.daemon.protocol.commands import SamplingCommand
from tokend.kernels.sampling import Draw, Sampling
from tokend.models.text.tokenizer import Tokenizer

# The bias of a token that the model's file suppresses. It is below any that a client may give, but finite, so that a
# constraint that allows nothing else can still be met.
_SUPPRESSED = -1e32


class LogitsProcessor:
    """A constraint applies to the text that the decode adds, so not to the bytes that healing spells again."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        command: SamplingCommand,
        context: Sequence[int],
        healing: Healing | None,
        steering: Steering | None,
    ) -> None:
        self._tokenizer, self._healing, self._steering = tokenizer, healing, steering
        self._sampling, self._ignore_eos = _sampling(command, tokenizer), command.ignore_eos
        self.context = array("i", context)
        del self.context[len(context) - len(self.missing) :]
        penalized = command.repeat_penalty != 1 or command.presence_penalty or command.frequency_penalty
        self._window = command.penalty_window if penalized else 0

    @property
    def missing(self) -> Sequence[int]:
        """The healed tokens that have yet to be spelt again."""
        return () if self._healing is None else self._healing.missing

    def is_end(self, token: int) -> bool:
        return token in self._tokenizer.end_tokens and not self._ignore_eos

    def draw(self, row: int, draft: Sequence[int], alternatives: int | None, ranked: int = 0) -> Draw:
        """For the token after the context and `draft`."""
        recent = [*self.context[-self._window :], *draft][-self._window :] if self._window else ()
        position = len(self.context) + len(draft)
        return Draw(row, position, self._sampling, recent, self._mask(draft), alternatives, ranked)

    def forced(self, draft: Sequence[int]) -> int | None:
        mask = self._mask(draft)
        return None if mask is None else only_token(mask)

    def admits(self, draft: Sequence[int], token: int) -> bool:
        """Whether `token` may join the draft. One that would finish the decode needs no row, so it may not."""
        return not self.is_end(token) and (self._steering is None or self._steering.look_ahead(draft, token))

    def take(self, token: int) -> bytes:
        """Add a token to the context, and return the bytes that it adds to the text."""
        self.context.append(token)
        if self._healing is not None and self._healing.missing:
            piece = self._healing.take(token)
            if self._steering is not None:
                self._steering.take_bytes(piece)
            return piece
        if self._steering is not None and not self.is_end(token):
            self._steering.take(token)
        return self._tokenizer.piece(token)

    def _mask(self, draft: Sequence[int]) -> Mask | None:
        if self._healing is not None and self._healing.missing:
            return self._healing.mask()
        return None if self._steering is None else self._steering.mask(draft)


def _sampling(command: SamplingCommand, tokenizer: Tokenizer) -> Sampling:
    bias = {int(token): value for token, value in (command.logit_bias or {}).items()}
    bias |= dict.fromkeys(tokenizer.vocabulary.suppressed, _SUPPRESSED)
    return Sampling(
        temperature=command.temperature,
        top_k=min(command.top_k, tokenizer.size),
        top_p=command.top_p,
        min_p=command.min_p,
        seed=command.seed or 0,
        bias=bias,
        repeat_penalty=command.repeat_penalty,
        presence_penalty=command.presence_penalty,
        frequency_penalty=command.frequency_penalty,
    )
