import subprocess
import sys

import gguf
import numpy as np
import pytest

from tokend.kernels.weights import Weight, WeightType, dequantize

HALF = np.float16(0.5).tobytes()


@pytest.mark.parametrize(
    "kind", [kind for kind in WeightType if kind in gguf.GGML_QUANT_SIZES], ids=lambda kind: kind.name
)
def test_names_and_sizes_are_those_of_the_gguf_package(kind):
    assert gguf.GGMLQuantizationType(kind).name == kind.name
    assert gguf.GGML_QUANT_SIZES[kind] == (kind.block_weights, kind.block_bytes)


@pytest.mark.parametrize(
    "kind, first_bytes, first_values",
    [
        (WeightType.Q1_0, [0b10000110, 0b1], [-1, 1, 1, -1, -1, -1, -1, 1, 1]),
        (WeightType.Q2_0, [0b11100100, 0b10], [-1, 0, 1, 2, 1]),
    ],
)
def test_the_types_that_the_gguf_package_lacks(kind, first_bytes, first_values):
    block = np.frombuffer(HALF + bytes(first_bytes).ljust(16, b"\0"), np.uint8)
    values = [*first_values, *[-1] * (kind.block_weights - len(first_values))]
    assert np.array_equal(dequantize(kind, np.tile(block, (3, 2))), np.tile(values, (3, 2)) / 2)


def test_each_expert_has_its_own_scale_in_any_range_of_rows():
    stack = Weight("w", WeightType.F32, np.ones((2, 5, 3), np.float32).view(np.uint8), scale=np.float32([2, 7]))
    assert [stack.row_range(1, 2).floats(expert).tolist() for expert in (0, 1)] == [[[2, 2, 2]], [[7, 7, 7]]]


def test_only_a_type_with_a_codebook_imports_the_gguf_package():
    program = """
import sys, numpy
from tokend.kernels.cpu.library import thread_pool
from tokend.kernels.cpu.packing import PackedWeights
from tokend.kernels.weights import Weight, WeightType as T
for kind in T.Q4_K, T.IQ4_XS, T.TQ1_0, T.NVFP4, T.IQ3_S:
    PackedWeights([Weight("w", kind, numpy.zeros((1, kind.block_bytes), "u1"))], thread_pool(1))
    print("gguf" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split() == [*["False"] * 4, "True"]
