"""Sets of tokens, in the form that a `Draw` takes."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Mask = NDArray[np.uint32]


def mask_of(tokens: ArrayLike, vocab: int) -> Mask:
    allowed = np.zeros(vocab + -vocab % 32, np.bool_)
    allowed[np.asarray(tokens, np.intp)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def mask_without(tokens: ArrayLike, vocab: int) -> Mask:
    everything = np.full(-(-vocab // 32), 0xFFFFFFFF, np.uint32)
    everything[-1] >>= -vocab % 32
    return everything & ~mask_of(tokens, vocab)


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def only_token(mask: Mask) -> int | None:
    """The token that the mask allows, if it allows just one."""
    if np.count_nonzero(mask) != 1:
        return None
    index = int(mask.argmax())
    word = int(mask[index])
    return index * 32 + word.bit_length() - 1 if word.bit_count() == 1 else None
