"""Sampling and log-probabilities for logits in host memory, by native/sampler.c."""

import ctypes
import functools
import math
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from ctypes import c_double, c_int32, c_int64, c_uint64, c_void_p

import numpy as np
from msgspec.structs import replace

from tokend.kernels.cpu.library import library
from tokend.kernels.sampling import LOGPROB_FLOOR, Draw, Pick
from tokend.kernels.weights import Floats


class _NativeDraw(ctypes.Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("repeat_penalty", c_double),
        ("presence_penalty", c_double),
        ("frequency_penalty", c_double),
        ("seed", c_uint64),
        ("position", c_uint64),
        ("top_k", c_int32),
        ("biased", c_int32),
        ("penalized", c_int32),
        ("biased_tokens", c_void_p),
        ("biases", c_void_p),
        ("penalized_tokens", c_void_p),
        ("counts", c_void_p),
        ("mask", c_void_p),
        ("ranked", c_int32),
        ("ranking", c_void_p),
        ("gaps", c_void_p),
    )


@functools.cache
def _native() -> ctypes.CDLL:
    native = library()
    native.tk_sampler_scratch.argtypes = (c_int32, c_int32)
    native.tk_sampler_scratch.restype = c_int64
    native.tk_sample.argtypes = (c_void_p, c_int32, ctypes.POINTER(_NativeDraw), c_void_p)
    native.tk_sample.restype = c_int32
    native.tk_logprobs.argtypes = (c_void_p, c_int32, c_int32, c_int32, c_void_p, c_void_p, c_void_p)
    native.tk_logprobs.restype = c_double
    return native


def _address(values: "array[int] | array[float]") -> int:
    return values.buffer_info()[0]


class HostLogits:
    """`Logits` over a float32 array of [rows, vocabulary], which it never changes."""

    def __init__(self, rows: Floats) -> None:
        if rows.ndim != 2 or rows.dtype != np.float32 or not rows.shape[1]:
            raise ValueError(f"logits must be float32 [rows, vocabulary], not {rows.dtype} {list(rows.shape)}")
        self._rows = rows if rows.strides[1] == rows.itemsize else np.ascontiguousarray(rows)
        self._first_row: int = self._rows.ctypes.data
        self._vocab: int = rows.shape[1]
        self._room_for, self._memory_address = -1, 0

    def sample(self, draws: Sequence[Draw]) -> list[Pick]:
        picks = []
        for draw in draws:
            token, ranking = self._draw(draw)
            if token < 0:
                picks.append(Pick(None))
            elif draw.alternatives is None:
                picks.append(Pick(token, ranking=ranking))
            else:
                picks.append(replace(self._with_logprobs(draw.row, token, draw.alternatives), ranking=ranking))
        return picks

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        self._check_tokens(tokens)
        picks = (self._with_logprobs(row, token, 0) for row, token in zip(rows, tokens, strict=True))
        return [math.nan if pick.logprob is None else pick.logprob for pick in picks]

    def read(self, row: int) -> Floats:
        return np.array(self._rows[row])

    def _draw(self, draw: Draw) -> tuple[int, Sequence[tuple[int, float]]]:
        sampling = draw.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab else 0
        native = _NativeDraw(
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.repeat_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.seed,
            draw.position,
            top_k,
        )
        # These locals keep alive the memory that `native` points to.
        if sampling.bias:
            biased, biases = sampling.bias_arrays
            self._check_tokens((int(biased.min()), int(biased.max())))
            native.biased, native.biased_tokens, native.biases = len(biased), biased.ctypes.data, biases.ctypes.data
        if draw.recent:
            seen = Counter(draw.recent)
            self._check_tokens(seen)
            penalized, counts = array("i", seen), array("i", seen.values())
            native.penalized, native.penalized_tokens, native.counts = len(seen), _address(penalized), _address(counts)
        if draw.mask is not None:
            mask = np.ascontiguousarray(draw.mask, np.uint32)
            if mask.size * 32 < self._vocab:
                raise ValueError(f"a mask of {mask.size} words does not cover {self._vocab} tokens")
            native.mask = mask.ctypes.data
        if ranked := max(0, min(draw.ranked, self._vocab)):
            ranking, gaps = array("i", [0]) * ranked, array("f", [0]) * ranked
            native.ranked, native.ranking, native.gaps = ranked, _address(ranking), _address(gaps)
        token: int = _native().tk_sample(self._row(draw.row), self._vocab, native, self._scratch(max(top_k, ranked)))
        return token, list(zip(ranking, gaps, strict=True)) if ranked else ()

    def _with_logprobs(self, row: int, token: int, alternatives: int) -> Pick:
        ranked = max(0, min(alternatives, self._vocab))
        tokens, logprobs = array("i", [0]) * ranked, array("d", [0]) * ranked
        logprob = _native().tk_logprobs(
            self._row(row), self._vocab, token, ranked, _address(tokens), _address(logprobs), self._scratch(ranked)
        )
        if math.isnan(logprob):
            return Pick(None)
        top = [(best, max(value, LOGPROB_FLOOR)) for best, value in zip(tokens, logprobs, strict=True)]
        return Pick(token, max(logprob, LOGPROB_FLOOR), top)

    def _row(self, row: int) -> int:
        if not 0 <= row < len(self._rows):
            raise IndexError(f"there is no row {row} among {len(self._rows)} rows of logits")
        return self._first_row + row * self._rows.strides[0]

    def _scratch(self, ranked: int) -> int:
        """The address of working memory for ranking that many tokens."""
        if ranked > self._room_for:
            self._memory = np.empty(_native().tk_sampler_scratch(self._vocab, ranked), np.uint8)
            self._room_for, self._memory_address = ranked, int(self._memory.ctypes.data)
        return self._memory_address

    def _check_tokens(self, tokens: Collection[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab:
            raise IndexError(f"token ids must be from 0 to {self._vocab - 1}")
