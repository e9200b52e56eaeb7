"""Elementary functions whose bits are the same on every machine, for all that is computed on the way to a logit.

IEEE 754 fixes the results of + - * / and sqrt. But `**`, `math.log`, `np.exp` and their kin depend on the C library and
the CPU, and `@`, `np.sum` and Python's `sum` add in an order of their own. These take their place, in float64.
"""

import ctypes
from collections.abc import Iterable
from functools import reduce
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tokend.kernels.cpu.library import library

Doubles = NDArray[np.float64]


class _Function:
    """One of cpu/native/elementary.h, for a number or for each number of an array."""

    def __init__(self, symbol: str) -> None:
        self._symbol = symbol

    @overload
    def __call__(self, x: NDArray[Any]) -> Doubles: ...

    @overload
    def __call__(self, x: float) -> float: ...

    def __call__(self, x: NDArray[Any] | float) -> Doubles | float:
        values = np.array(x, np.float64, order="C")
        getattr(library(), self._symbol)(ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(values.size))
        return values if isinstance(x, np.ndarray) else float(values)


exp, log, sin, cos = map(_Function, ("tk_exp", "tk_log", "tk_sin", "tk_cos"))


def power(base: float, exponents: NDArray[Any]) -> Doubles:
    """Of a positive base."""
    return exp(exponents.astype(np.float64) * log(base))


def total(rows: Iterable[NDArray[Any]]) -> Doubles:
    """The sum of one or more rows, such as a matrix's, first to last. For the sum of some numbers, use `math.fsum`."""
    return reduce(np.add, (np.asarray(row, np.float64) for row in rows))
