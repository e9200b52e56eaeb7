"""What limits the tokens that a decode may draw: a constraint, or the guide of a chat reply."""

from collections.abc import Sequence
from typing import Protocol

from tokend.daemon.decoding.masks import Mask


class Steering(Protocol):
    """`may_begin` and `wait` may be slow, so they belong off the engine's thread."""

    @property
    def pending(self) -> bool:
        """Whether it has yet to find what may follow the tokens taken. If so, call `wait` before all else."""

    @property
    def complete(self) -> bool:
        """Whether nothing may follow."""

    def collect(self) -> None:
        """Call it before the methods below. A mask may have been left to be found meanwhile, and now be `pending`."""

    def mask(self, draft: Sequence[int] = ()) -> Mask | None:
        """What may follow the tokens taken and a draft that passed `look_ahead`. It is never changed in place."""

    def look_ahead(self, draft: Sequence[int], token: int) -> bool:
        """Whether `token` may follow a draft that passed already, and more may follow it."""

    def may_begin(self, texts: Sequence[bytes]) -> list[bool]:
        """For each text, whether its bytes may come next, whatever tokens spell them."""

    def take(self, token: int) -> None: ...

    def take_bytes(self, text: bytes) -> None:
        """In place of `take`, for a token that spells healed text again. `text` is what it adds to that."""

    def wait(self) -> None:
        """Until it is no longer `pending`."""

    def close(self) -> None: ...
