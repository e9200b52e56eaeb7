"""Runs of token ids, as arrays of type code "i" or their bytes."""

from array import array

import numpy as np


def common_prefix(a: "bytes | array[int]", b: "bytes | array[int]") -> int:
    """How many leading tokens are the same."""
    first, second = np.frombuffer(a, np.int32), np.frombuffer(b, np.int32)
    length = min(first.size, second.size)
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if different.size else length
