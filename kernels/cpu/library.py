"""Finds and loads the compiled kernels."""

import ctypes
import functools
from importlib.util import find_spec

from tokend.kernels.errors import Unsupported


@functools.cache
def library() -> ctypes.CDLL:
    """It is built as an extension module but holds plain C, so calls release the GIL."""
    spec = find_spec("tokend.kernels.cpu._native")
    if spec is None or spec.origin is None:
        raise Unsupported("the CPU kernels are not built; run bin/tokend, or reinstall with `pip install .`")
    return ctypes.CDLL(spec.origin)
