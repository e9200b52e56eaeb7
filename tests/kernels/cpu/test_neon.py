"""The kernels for Arm, cross-compiled and run under qemu-user on a copy of each step's memory."""

import ctypes
import functools
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from digests import digests, recorded
from native_build import FLAGS, NATIVE
from op_cases import CASES, assert_same_bits, case_contexts, case_graph, run_contexts
from programs import require
from screened_heads import estimates, likely_inputs, random_head, screened_shard

from tokend.kernels.cpu.backend import CpuShard, CpuStep

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm CPU runs these kernels itself, in test_ops.py"),
    pytest.mark.xdist_group("neon"),
]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "replay"
    sources = [
        Path(__file__).with_name("replay.c"),
        NATIVE / "pool.c",
        NATIVE / "isa/neon.c",
        NATIVE / "isa/portable.c",
    ]
    compiler = require("aarch64-linux-gnu-gcc")
    subprocess.run([compiler, "-O3", *FLAGS, "-static", "-I", NATIVE, *sources, "-lm", "-o", program], check=True)
    return [require("qemu-aarch64"), "-cpu", "max", program]


def replay(emulator, shard, frame, tables, ops, next_op, end, *_):
    """Stands in for the shard's `run_plan`."""
    screens = [shard.screening.screen] if shard.screening and shard.screening.screen else []
    regions = [frame.arena, *shard.state.regions.values(), *(screen.region for screen in screens)]
    results, weights = [region.bytes for region in regions], [region.bytes for region in shard.weights.regions]
    arguments = [*shard.plan.referenced, *(screen.arguments for screen in screens)]
    objects = [ops, frame.batch, *results, *weights, *arguments, *tables.rows, tables.lanes, tables.tables]
    parts = [np.frombuffer(thing, np.uint8) for thing in objects]
    offsets = np.cumsum([0, *(-(-part.size // 64) * 64 for part in parts)])
    image, pointers = np.zeros(offsets[-1], np.uint8), []
    for thing, part, offset in zip(objects, parts, offsets, strict=False):
        image[offset : offset + part.size] = part
        if isinstance(thing, ctypes.Structure | ctypes.Array):
            words, originals = image[offset : offset + part.size].view(np.int64), part.view(np.int64)
            for target, target_offset in zip(parts, offsets, strict=False):
                distances = originals - target.ctypes.data
                found = np.flatnonzero((distances >= 0) & (distances < target.size))
                words[found] = distances[found] + target_offset
                pointers += (offset + 8 * found).tolist()
    header = np.array([image.size, len(pointers), offsets[0], offsets[1], next_op, end, *pointers], np.int64)
    output = subprocess.run(emulator, input=header.tobytes() + image.tobytes(), stdout=subprocess.PIPE, check=True)
    for result, offset in zip(results, offsets[2:], strict=False):
        result[:] = np.frombuffer(output.stdout, np.uint8, result.size, offset)
    return end


def emulate_steps(monkeypatch, emulator):
    start = CpuStep.__init__

    def start_emulated(step, shard, frame, tables, first_op):
        start(step, shard, frame, tables, first_op)
        shard.run_plan = functools.partial(replay, emulator, shard, frame, tables)

    monkeypatch.setattr(CpuStep, "__init__", start_emulated)


@pytest.mark.parametrize("name", CASES)
def test_each_op_gives_the_bits_of_this_cpu(emulator, name, monkeypatch):
    def run(**options):
        return run_contexts(CpuShard(case_graph(name), range(1), 1), case_contexts(name), **options)

    native = run()
    emulate_steps(monkeypatch, emulator)
    assert_same_bits(run(), native)
    assert_same_bits(run(chunks=[2, 3, 1, 1, 260]), native)


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K"])
def test_a_screen_gives_the_estimates_of_this_cpu(emulator, kind, monkeypatch):
    head = random_head(kind)
    inputs = likely_inputs(head, 3)
    native = estimates(screened_shard(head, monkeypatch), inputs)
    emulate_steps(monkeypatch, emulator)
    assert estimates(screened_shard(head, monkeypatch), inputs) == native


@pytest.mark.parametrize("name", ["llama:Q4_K", "mistral3:Q8_0", "gpt-oss:MXFP4", "nemotron_h:Q5_1"])
def test_a_models_logits_have_the_recorded_digest(emulator, digest_model, name, monkeypatch):
    emulate_steps(monkeypatch, emulator)
    assert digests(digest_model(name)) == recorded(name)


def test_so_do_they_on_an_arm_cpu_with_no_dot_products(emulator, digest_model, monkeypatch):
    name = "qwen35moe:Q4_0"
    emulate_steps(monkeypatch, [emulator[0], "-cpu", "cortex-a72", emulator[-1], "portable"])
    assert digests(digest_model(name)) == recorded(name)


def test_the_sampler_and_the_elementary_functions_give_the_bits_of_this_cpu(tmp_path):
    def output(compiler, *runner):
        source, program = Path(__file__).with_name("draws.c"), tmp_path / compiler
        subprocess.run(
            [require(compiler), "-O3", *FLAGS, "-static", "-I", NATIVE, source, "-lm", "-o", program], check=True
        )
        return subprocess.check_output([*runner, program]).splitlines()

    native = output("gcc")
    assert len(set(native)) == 500 and output("aarch64-linux-gnu-gcc", require("qemu-aarch64")) == native
