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

FAULTY = """
import sys
sys.path.append(sys.argv[1])
import gpu_compile, torch, triton, triton.language as tl

@triton.jit
def product(a, b, out, steps):
    at, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        for group in tl.static_range(2):
            tile = at + (2 * step + group) * 4096
            total = tl.dot(tl.load(a + tile).to(tl.float16), tl.load(b + tile), total)
    tl.store(out + at, total)

gpu_compile.pretend_to_have(90)
kernel = product.warmup(torch.int8, torch.float16, torch.float32, 9, grid=(1,))
print([gpu_compile.chained_dots(kernel), gpu_compile.dots_left_in_flight(kernel)])
"""

# Every kernel for one card, and for others those that differ most there. TOKEND_TEST_ALL_GPUS=1 compiles all for all.
PRODUCTS = ["--kernels", "_multiply", "_attend"]
TELLING = {
    90: [],
    86: ["llama_8b", "most_staged", "widest_heads", "deepseek_v3", *PRODUCTS],
    100: ["llama_8b", *PRODUCTS],
}
CHOSEN = {capability: [] for capability in gpu_compile.CARDS} if gpu_compile.EXHAUSTIVE else TELLING


@pytest.fixture(scope="module", params=CHOSEN, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def compiled(capability):
    return run_compiler(gpu_compile.__file__, str(capability), *CHOSEN[capability])


def run_compiler(*arguments):
    command = [sys.executable, "-P", *arguments]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).splitlines()
    return [json.loads(line) for line in lines]


def test_every_kernel_compiles_and_fits(capability, compiled):
    modules = [import_module(f"{ops.__name__}.{module.name}") for module in iter_modules(ops.__path__)]
    functions = [value for module in modules for value in vars(module).values() if hasattr(value, "arg_names")]
    launched = {function.__name__ for function in functions if "program_id" in function.fn.__code__.co_names}
    assert {kernel["name"] for kernel in compiled} == (set(PRODUCTS[1:]) if CHOSEN[capability] else launched)
    assert [kernel for kernel in compiled if kernel["shared_bytes"] > gpu_compile.CARDS[capability].shared_bytes] == []


def test_no_dots_are_in_a_form_that_triton_miscompiles(compiled):
    """See `accumulate`. Latent attention chains two dots, but of too few rows for the instructions at fault."""
    for kernel in compiled:
        at_risk = kernel["name"] == "_multiply" or any("tcgen05" in name for name in kernel["matrix_instructions"])
        assert not (at_risk and kernel["chained_dots"]) and not kernel["dots_left_in_flight"], kernel


def test_those_forms_would_be_noticed(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (found,) = run_compiler(tmp_path / "faulty.py", os.path.dirname(gpu_compile.__file__))
    assert found == [1, 1]


def test_no_kernel_uses_atomics_or_rough_trigonometry(compiled):
    assert [kernel for kernel in compiled if kernel["atomics"] or kernel["rough_trigonometry"]] == []


def test_products_stream_their_weights_into_matrix_instructions(capability, compiled):
    """ptxas may spill a few words to fit one more program. Older instructions leave less room for a chunk's sums."""
    for kernel in compiled:
        if kernel["name"] == "_multiply":
            assert kernel["wide_async_copies"] and kernel["matrix_instructions"], kernel
            crowded = kernel["tokens"] == 128 and capability not in (90, 100)
            assert kernel["stack_bytes"] <= (384 if crowded else 64), kernel


def test_one_token_and_a_chunk_meet_the_same_instructions(compiled):
    """An operand's width decides which columns enter an instruction together."""
    tiles, arithmetic = defaultdict(set), defaultdict(set)
    for kernel in compiled:
        if kernel["name"] == "_multiply":
            tiles[kernel["form"]].add(kernel["tokens"])
            arithmetic[kernel["form"]].add((*kernel["matrix_instructions"], *kernel["operand_widths"]))
    assert {16, 128} in tiles.values()
    assert {form: kinds for form, kinds in arithmetic.items() if len(kinds) > 1} == {}


def test_a_row_is_summed_in_one_order_whether_or_not_it_came_in_parts(capability, compiled):
    if CHOSEN[capability]:
        pytest.skip("only its products were compiled")
    whole = {kernel["kind"]: kernel["sum_layouts"] for kernel in compiled if not kernel["has_parts"]}
    parted = [kernel for kernel in compiled if kernel["has_parts"] and kernel["kind"] in whole]
    assert {kernel["name"] for kernel in parted if kernel["sum_layouts"]} >= gpu_compile.SUMMING
    assert [
        kernel
        for kernel in parted
        if kernel["sum_layouts"] != whole[kernel["kind"]] and kernel["name"] in gpu_compile.SUMMING
    ] == []
