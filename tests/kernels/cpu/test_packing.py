"""Weights in the kernels' layout: shared within a process, and kept on disk between processes."""

import ctypes
import gc
import weakref

import numpy as np

from tokend.kernels.cpu.library import thread_pool
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.weights import Weight, WeightType


def address(packed, weight):
    return packed.matrix(weight, None).data


def test_a_second_shard_uses_the_first_ones_copy_and_keeps_it_alive():
    shared, own = (Weight("w", WeightType.F32, np.full((16, 4), n, np.float32).view(np.uint8)) for n in (1, 2))
    first = PackedWeights([shared], thread_pool(1))
    second = PackedWeights([own, shared], thread_pool(1))
    assert address(second, shared) == address(first, shared) != address(second, own)
    region = weakref.ref(first.regions[0])
    del first
    gc.collect()
    assert ctypes.string_at(address(second, shared), 256) == shared.data.tobytes()
    del second
    assert region() is None
