"""What the interpreter forgives: every kernel goes through Triton's compiler and ptxas, at real models' sizes."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pkgutil import iter_modules

import gpu_compile
import pytest

from tokend.kernels.gpu import ops

pytestmark = pytest.mark.xdist_group("gpu-compile")


@pytest.fixture(scope="module", params=gpu_compile.SHARED_BYTES, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability):
    command = [sys.executable, "-P", gpu_compile.__file__, str(capability)]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).splitlines()
    return [json.loads(line) for line in lines]


def test_every_kernel_compiles_and_fits(capability, compiled):
    modules = [import_module(f"{ops.__name__}.{module.name}") for module in iter_modules(ops.__path__)]
    functions = [value for module in modules for value in vars(module).values() if hasattr(value, "arg_names")]
    launched = {function.__name__ for function in functions if "program_id" in function.fn.__code__.co_names}
    assert {kernel["name"] for kernel in compiled} == launched
    assert [kernel for kernel in compiled if kernel["shared_bytes"] > gpu_compile.SHARED_BYTES[capability]] == []


def test_no_kernel_uses_atomics_or_rough_trigonometry(compiled):
    assert [kernel for kernel in compiled if kernel["atomics"] or kernel["rough_trigonometry"]] == []


def test_products_stream_their_weights_into_matrix_instructions(compiled):
    for kernel in compiled:
        if kernel["name"] == "_multiply":
            assert kernel["wide_async_copies"] and kernel["matrix_instructions"] and not kernel["stack_bytes"], kernel


def test_one_token_and_a_chunk_meet_the_same_instructions(compiled):
    """An operand's width decides which columns enter an instruction together."""
    tiles, arithmetic = defaultdict(set), defaultdict(set)
    for kernel in compiled:
        if kernel["name"] == "_multiply":
            tiles[kernel["form"]].add(kernel["tokens"])
            arithmetic[kernel["form"]].add((*kernel["matrix_instructions"], *kernel["operand_widths"]))
    assert {16, 128} in tiles.values()
    assert {form: kinds for form, kinds in arithmetic.items() if len(kinds) > 1} == {}
