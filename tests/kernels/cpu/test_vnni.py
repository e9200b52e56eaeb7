"""When the VNNI kernels are built, chosen and trusted. The `instruction_set` fixture tests their results."""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import wire
from digests import MODELS
from emulated_vnni import LANES
from native_build import NATIVE
from op_cases import assert_same_bits, case_graph, run_in_tiles
from programs import require
from screened_heads import head_graph, random_head

from tokend.kernels.cpu import abi, backend, library, screening, trial
from tokend.kernels.cpu.backend import CpuShard
from tokend.kernels.weights import WeightType
from tokend.models.gguf_file import open_gguf
from tokend.models.load import load_model

pytestmark = [pytest.mark.skipif(platform.machine() != "x86_64", reason="it is x86's"), pytest.mark.xdist_group("vnni")]

ROOT = Path(__file__).parents[3]
QUANTIZED = [kind.name for kind in WeightType if kind.block_weights > 1]


@pytest.fixture(autouse=True)
def forget_trials(monkeypatch):
    monkeypatch.delenv("TOKEND_ISA", raising=False)
    monkeypatch.setattr(library, "_failed_trial", set())
    trial._matches.cache_clear()
    yield
    trial._matches.cache_clear()


@pytest.fixture
def faults(emulate):
    """Both sets are emulated, with these errors in their byte products."""
    errors = {name: emulate(name) for name in LANES}
    yield errors
    for error in errors.values():
        error.value = 0


def chosen(graph):
    return CpuShard(graph, range(len(graph.layers)), 1).instruction_set


@pytest.mark.parametrize("name", LANES)
def test_sound_kernels_pass_their_trial(faults, digest_model, name, monkeypatch, caplog):
    monkeypatch.setenv("TOKEND_ISA", name)
    graphs = [load_model(open_gguf(digest_model(model))).graph for model in MODELS]
    assert {chosen(graph) for graph in graphs} == {name} and caplog.messages == []


@pytest.mark.parametrize("kind", QUANTIZED)
def test_the_least_fault_in_any_weight_type_fails_the_trial(faults, kind):
    graph = case_graph(f"product-{kind}")
    faults["avx_vnni"].value = 1
    assert trial.matches_avx2("avx512_vnni", graph) and not trial.matches_avx2("avx_vnni", graph)


@pytest.mark.parametrize("name", LANES)
@pytest.mark.parametrize("lost", [None, abi.BuildScreenOp, abi.ScreenOp])
def test_a_fault_in_the_screen_alone_fails_the_trial_of_a_model_that_gets_one(faults, name, lost, monkeypatch):
    def run_plan(ops, first, end, *rest):
        return end if abi.OP_KINDS[ops[first].kind] is lost else library.plan_runner(name)(ops, first, end, *rest)

    monkeypatch.setattr(backend, "plan_runner", lambda _: run_plan)
    graph = head_graph(random_head("Q8_0"))
    assert trial.matches_avx2(name, graph)
    monkeypatch.setattr(screening, "MIN_SAVED_BYTES", 0)
    assert trial.matches_avx2(name, graph) == (lost is None)


@pytest.mark.parametrize("table", ["errors", "slacks"])
def test_a_bound_that_is_a_little_too_small_fails_the_trial(faults, table, monkeypatch):
    def run_plan(ops, first, end, *rest):
        reached = library.plan_runner("avx_vnni")(ops, first, end, *rest)
        if abi.OP_KINDS[ops[first].kind] is abi.BuildScreenOp:
            ctypes.c_float.from_address(getattr(abi.ScreenOp.from_address(ops[first].arguments), table)).value *= 0.999
        return reached

    monkeypatch.setattr(backend, "plan_runner", lambda _: run_plan)
    monkeypatch.setattr(screening, "MIN_SAVED_BYTES", 0)
    assert not trial.matches_avx2("avx_vnni", head_graph(random_head("Q8_0")))


def many_tokens(name, kind):
    return run_in_tiles(CpuShard(case_graph(f"product-{kind}"), range(1), 2, instruction_set=name))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_avx512_gives_the_same_bits_whether_or_not_it_folds(folding, folds, kind):
    folding(folds)
    assert_same_bits(many_tokens("avx512_vnni", kind), many_tokens("avx2", kind))


@pytest.mark.parametrize(("kind", "can_fold"), [("Q4_0", True), ("Q4_K", True), ("Q5_K", False)])
def test_codes_of_four_bits_are_folded(faults, emulation, kind, can_fold, monkeypatch):
    """Only faulty byte products can show it, since the two ways take different ones."""
    faults["avx512_vnni"].value = 1
    [(folded, _)] = many_tokens("avx512_vnni", kind)
    monkeypatch.setattr(ctypes.c_int.in_dll(ctypes.CDLL(emulation("avx512_vnni")), "tk_avx512_folds"), "value", 0)
    [(plain, _)] = many_tokens("avx512_vnni", kind)
    assert (folded.tobytes() != plain.tobytes()) == can_fold


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_only_amd_folds():
    if not hasattr(library.library(), "tk_avx512_folds"):
        pytest.skip("the compiler lacks AVX-512")
    folds = ctypes.c_int.in_dll(library.library(), "tk_avx512_folds").value
    assert folds == ("AuthenticAMD" in Path("/proc/cpuinfo").read_text())


def test_the_fastest_that_passes_is_used(faults, monkeypatch):
    said = []
    monkeypatch.setattr(library.log, "warning", said.append)
    assert chosen(case_graph("product-Q8_0")) == "avx512_vnni"
    faults["avx512_vnni"].value = 1
    assert chosen(case_graph("product-Q4_0")) == "avx_vnni"
    faults["avx_vnni"].value = 1
    assert chosen(case_graph("product-Q4_K")) == chosen(case_graph("product-Q8_0")) == "avx2"
    assert len(said) == 2


def test_a_daemon_with_faulty_kernels_says_so_once_and_answers_rightly(emulation, tiny_model, monkeypatch):
    model = tiny_model(kind="Q8_0")
    script = [
        {"op": "generate", "session": "s", "text": "Hello", "max_tokens": 9, "temperature": 1, "seed": 1},
        {"op": "logits", "session": "s", "full": True},
    ]
    _, wanted = wire.pipe(model, script)
    start = f"""if True:
        import emulated_vnni, tokend.daemon.__main__
        emulated_vnni.install("avx_vnni", {str(emulation("avx_vnni"))!r}).value = 1
        tokend.daemon.__main__.main()
    """
    monkeypatch.setattr(wire, "TOKEND", [sys.executable, "-P", "-c", start])
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("TOKEND_ISA", "avx_vnni")
    run, done = wire.pipe(model, script, "--draft-model", model)
    assert run.returncode == 0 and run.stderr.count(b"not using the avx_vnni kernels") == 1
    assert (done[0]["tokens"], done[1]["logits"]) == (wanted[0]["tokens"], wanted[1]["logits"])


def test_a_set_needs_both_the_cpu_and_the_operating_system(tmp_path):
    """The CPU's features are leaf 1's ECX, leaf 7's EBX and ECX, its second subleaf's EAX, and XCR0."""
    avx2, avx512 = 1 << 5, 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31
    basic, vnni, avx_vnni = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29, 1 << 11, 1 << 4
    cases = {
        (basic, avx2, 0, 0, 0x07): "100",
        (basic, avx2, 0, avx_vnni, 0x07): "110",
        (basic, avx2 | avx512, 0, 0, 0xE7): "100",
        (basic, avx2 | avx512, vnni, 0, 0xE7): "101",
        (basic, avx2 | avx512, vnni, avx_vnni, 0xE7): "111",
        (basic, avx2 | avx512, vnni, avx_vnni, 0x07): "110",  # the system does not save AVX-512's registers
        (basic, avx2 | avx512, vnni, avx_vnni, 0x03): "000",
        (basic, avx2 | 1 << 16, vnni, 0, 0xE7): "100",
        (basic ^ 1 << 12, avx2 | avx512, vnni, avx_vnni, 0xE7): "000",
    }
    features = ", ".join("{" + ", ".join(f"{word}u" for word in case) + "}" for case in cases)
    code = f"""#include <stdio.h>
        #include "isa/x86_features.h"
        int main(void) {{
            const Features cases[] = {{{features}}};
            for (const Features *f = cases; f < cases + {len(cases)}; f++)
                printf("%d%d%d ", runs_avx2(*f), runs_avx_vnni(*f), runs_avx512_vnni(*f));
        }}"""
    program = tmp_path / "features"
    subprocess.run([require("gcc"), "-I", NATIVE, "-xc", "-", "-o", program], input=code, text=True, check=True)
    assert subprocess.check_output([program], text=True).split() == list(cases.values())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_the_sets_that_linux_reports_are_found():
    """An older kernel has no name for the newer ones, so more may be found."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    built = {name for name in ("avx2", *LANES) if hasattr(library.library(), f"tk_run_{name}")}
    assert set(library.instruction_sets()) >= built & flags
    assert len(built) == 3 or os.environ.get("CI") != "true"


def test_a_compiler_that_lacks_a_target_builds_the_rest(tmp_path):
    """This one knows AVX-512 but not AVX-VNNI, as gcc 10 does. It lists the sources, and compiles each as empty."""
    compiler, listed = tmp_path / "cc", tmp_path / "sources"
    compiler.write_text(
        f"""#!/bin/sh
        for argument; do
          shift
          case $argument in *.c)
            ! grep -q avxvnni "$argument" || exit 1
            basename "$argument" >> {shlex.quote(str(listed))}
            argument=-xc\\ /dev/null
          esac
          set -- "$@" $argument
        done
        exec {require("gcc")} "$@"
        """
    )
    compiler.chmod(0o755)
    command = [sys.executable, "-I", "setup.py", "-q", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": str(compiler)}, capture_output=True, text=True)
    assert run.returncode == 0 and "leaving out the avx_vnni kernels" in run.stderr, run.stderr
    assert set(listed.read_text().split()) - {"probe.c"} == {path.name for path in NATIVE.rglob("*.c")} - {"avx_vnni.c"}
