"""Logits, draws and saved state are the same on every CPU, whatever its C library and numpy make of exp and log."""

import ast
import ctypes
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from digests import MODELS, digests, recorded
from engine_rig import Rig, noise, prefill
from lane_cases import reserved, seeing_graph, seeing_lane
from numpy._core._multiarray_umath import __cpu_dispatch__
from programs import require
from tiny_models import VARIANTS

from tokend.daemon.protocol.commands import Restore, Snapshot
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.cpu.library import fuses_multiply_add, library

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[3]
needs_fma = pytest.mark.skipif(not fuses_multiply_add("portable"), reason="this CPU has no fused multiply-add")
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it names glibc's symbols")


@needs_fma
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_draws_have_the_recorded_digests(instruction_set, digest_model, name):
    assert digests(digest_model(name)) == recorded(name), "see tests/support/digests.py"


def test_rows_with_embeddings_positions_and_spans_have_the_same_bits(instruction_set):
    shards = [CpuShard(seeing_graph(), range(3), 1, instruction_set=name) for name in (instruction_set, "portable")]
    ours, theirs = (reserved(shard).start([seeing_lane(0, 330)]).run().hidden for shard in shards)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
def test_saved_state_moves_between_instruction_sets(instruction_set, tiny_model, family, tmp_path, monkeypatch):
    first, text, path = Rig(tiny_model(family), cache_dir=tmp_path / "cache"), noise(1, 700), str(tmp_path / "a.snap")
    first.call(prefill(text))
    first.call(Snapshot(path=path))
    first.drain()
    monkeypatch.setenv("TOKEND_ISA", "portable")
    second = Rig(tiny_model(family))
    assert second.call(Restore(path=path)).replayed == 0
    second.assert_exact("s", text)
    assert Rig(tiny_model(family), cache_dir=tmp_path / "cache").call(prefill(text)).cached > 0


def test_state_from_the_first_arithmetic_is_rebuilt(tiny_model, tmp_path):
    first = Rig(tiny_model(), arithmetic="cpu-avx2-1", cache_dir=tmp_path / "cache")
    text, path = noise(1, 700), str(tmp_path / "a.snap")
    first.call(prefill(text))
    first.call(Snapshot(path=path))
    first.drain()
    assert Rig(tiny_model(), cache_dir=tmp_path / "cache").call(prefill(text)).cached == 0
    assert Rig(tiny_model()).call(Restore(path=path)).replayed == 700


@needs_fma
def test_a_cpu_with_no_fused_multiply_add_has_a_tag_of_its_own(monkeypatch):
    def tag():
        return CpuShard(seeing_graph(), range(3), 1, instruction_set="portable").arithmetic

    shared = tag()
    monkeypatch.setattr(library(), "tk_portable_fuses", ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0))
    assert tag() != shared


@needs_glibc
def test_the_library_imports_no_maths_that_could_round_differently():
    def symbols(path, which):
        listing = subprocess.check_output([require("nm"), "-D", which, path], text=True)
        return set(re.findall(r" (\w+)(?:@.*)?$", listing, re.MULTILINE))

    libm = subprocess.check_output([require("gcc"), "-print-file-name=libm.so.6"], text=True).strip()
    maths, imported = symbols(libm, "--defined-only"), symbols(library()._name, "--undefined-only")
    assert "exp" in maths and "pthread_create" in imported
    assert imported & maths <= {"fmin", "fmax", "sqrtf", "fmaf"}


@needs_glibc
def test_no_family_depends_on_the_c_librarys_or_numpys_maths(tiny_model, tmp_path):
    """With its own SIMD turned off, numpy too calls the C library."""
    bent, paths = tmp_path / "bent.so", [tiny_model(variant) for variant in VARIANTS]
    subprocess.run([require("gcc"), "-shared", "-fPIC", "-fno-builtin", HERE / "bent_libm.c", "-o", bent], check=True)
    script = """if True:
        import json, math, sys, numpy, digests
        assert min(math.exp(0), 1.5**0.5 / math.sqrt(1.5), numpy.exp(numpy.float32([0]))[0]) > 1.0005
        print(json.dumps([digests.digests(path) for path in sys.argv[1:]]))
    """
    environment = {
        "LD_PRELOAD": str(bent),
        "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
        "PYTHONPATH": str(ROOT / "tests/support"),
    }
    output = subprocess.check_output([sys.executable, "-P", "-c", script, *paths], env=os.environ | environment)
    assert json.loads(output) == [digests(path) for path in paths]


INEXACT_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "pow", "power", "float_power", "cbrt"),
    *("sin", "cos", "tan", "tanh", "sinc", "erf", "hypot", "interp", "geomspace", "logspace"),
    *("linalg", "matmul", "einsum", "inner", "tensordot", "convolve", "average"),
}
UNORDERED_SUMS = {"sum", "mean", "std", "var", "dot"}


def may_differ(node):
    match node:
        case ast.Attribute(value=ast.Name(id="math" | "np"), attr=name) if name in INEXACT_FUNCTIONS:
            return True
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in UNORDERED_SUMS
        case ast.BinOp(op=ast.Pow(), left=ast.Constant(value=int() | 2.0)):
            return False
    return isinstance(getattr(node, "op", None), ast.Pow | ast.MatMult)


def test_no_source_on_the_way_to_a_logit_uses_such_maths():
    """This covers what the tiny models do not reach, such as the converter. kernels/elementary.py has the remedies."""
    patterns = "models/**/*.py", "kernels/*.py", "kernels/cpu/*.py", "daemon/ops/*.py", "daemon/decoding/*.py"
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if may_differ(node)
    ]
    assert paths and found == []
