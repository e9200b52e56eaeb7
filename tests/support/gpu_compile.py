"""Compiles the launches that real plans make, with no GPU, and describes the machine code.

Triton cannot compile in a process that interprets, so the tests run this file. It prints a line for each kernel.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tokend.kernels.gpu.backend import place, sections
from tokend.kernels.gpu.batch import Shape
from tokend.kernels.gpu.device import compile_all
from tokend.kernels.gpu.launch import Card
from tokend.kernels.gpu.matrices import FORMS
from tokend.kernels.gpu.parameters import Parameters
from tokend.kernels.gpu.plan import bind
from tokend.kernels.gpu.sampler import Sampler
from tokend.kernels.gpu.store import Pools
from tokend.kernels.graph import WHOLE_SPAN, Activation, Linear, Rope, Routing
from tokend.kernels.ops import Ops
from tokend.kernels.state import Pool
from tokend.kernels.weights import Weight, WeightType

# By compute capability: the shared memory that a block may use, and the multiprocessors of a common card.
CARDS = {
    80: Card(163 << 10, 108),
    86: Card(99 << 10, 82),
    89: Card(99 << 10, 128),
    90: Card(227 << 10, 132),
    100: Card(227 << 10, 148),
    120: Card(99 << 10, 170),
}
EXHAUSTIVE = bool(os.environ.get("TOKEND_TEST_ALL_GPUS"))
DECODE, PREFILL = Shape(1), Shape(1024)
SUMMING = {"_start_norm", "_norm", "_rope_and_store", "_choose", "_selective_scan"}
_MMA = r"\w*mma\w*\.sync\S+|tcgen05\.mma\S+"
META = torch.device("meta")


def linear(kind, rows, columns, experts=None, bias=False):
    """Real sizes, in no memory."""
    shape = (experts, rows) if experts else (rows,)
    data = np.broadcast_to(np.uint8(0), (*shape, columns // kind.block_weights * kind.block_bytes))
    return Linear(Weight(kind.name, kind, data), floats(*shape) if bias else None)


def floats(*shape):
    return np.zeros(shape, np.float32)


def llama_8b(ops, x):
    """Q4_K_M."""
    q4, q6 = WeightType.Q4_K, WeightType.Q6_K
    normed = ops.rms_norm(x, floats(4096), 1e-5)
    qkv = ops.linear(normed, linear(q4, 4096, 4096), linear(q4, 1024, 4096), linear(q4, 1024, 4096))
    mixed = ops.attention(*qkv, ops.kv_cache(8, 128), rope=Rope(floats(64), interleaved=True))
    x = ops.linear_add(mixed, linear(q4, 4096, 4096), residual=x)
    inner = ops.gated(
        ops.rms_norm(x, floats(4096), 1e-5), linear(q4, 14336, 4096), linear(q4, 14336, 4096), Activation.SILU
    )
    return ops.linear_add(inner, linear(q6, 4096, 14336), residual=x)


def gpt_oss(ops, x):
    q, k = ops.columns(x, 0, 2048), ops.columns(x, 0, 256)
    ops.attention(q, k, k, ops.kv_cache(4, 64, window=128), rope=Rope(floats(32), False), sinks=floats(32))
    stacks = [linear(WeightType.MXFP4, 2880, 2880, experts=128, bias=True) for _ in range(3)]
    return ops.experts(x, ops.columns(x, 0, 128), 4, *stacks, Activation.CLAMPED_SWIGLU, scales=floats(128))


def widest_heads(ops, x):
    q = ops.rms_norm(x, floats(512), 1e-6, size=512)
    k = ops.layer_norm(ops.columns(x, 0, 256, groups=2), floats(512), floats(512), 1e-5)
    return ops.attention(q, k, k, ops.kv_cache(1, 512), rope=Rope(floats(64), False))


def delta_net(ops, x):
    gates = ops.columns(x, 0, 32)
    constants = {"convolution": floats(8192, 4), "decay": floats(32), "alpha_bias": floats(32), "eps": 1e-6}
    return ops.delta_net(x, gates, gates, ops.recurrent(16, 32, 128, 128, 4), **constants)


def deepseek_v3(ops, x):
    """Its latent attention and its routing."""
    rotary, q = ops.columns(x, 0, 64, groups=128), ops.columns(x, 64, 128, groups=128)
    q = ops.concat(rotary, ops.linear_heads(q, linear(WeightType.F16, 512, 128, experts=128)), groups=128)
    cache = ops.kv_cache(1, 576, value_size=512, latent=True)
    q, k = ops.scale_by_position(q, 0.1, 8192), ops.columns(x, 0, 576)
    ops.attention(q, k, None, cache, rope=Rope(floats(32), interleaved=True))
    stack, routing = linear(WeightType.F16, 512, 512, experts=256), Routing(True, floats(256), 8, 4)
    return ops.experts(
        ops.columns(x, 0, 512), ops.columns(x, 0, 256), 8, None, stack, stack, Activation.RELU_SQUARED, routing=routing
    )


def mamba(ops, x):
    xbc = ops.convolve(x, floats(6144, 4), bias=floats(6144), activation=Activation.SILU)
    constants = {"decay": floats(64), "step_bias": floats(64), "skip": floats(64)}
    return ops.selective_scan(xbc, ops.columns(x, 0, 64), groups=8, state_size=128, **constants)


def image_encoder(ops, x):
    x = ops.activate(ops.clamp(ops.given(1152, otherwise=x), -9.0, 9.0), Activation.GELU_ERF)
    rope = Rope(floats(36), False, axes=np.arange(36) // 18)
    return ops.attention(x, x, x, ops.scratch_cache(16, 72), rope=rope, lookahead=WHOLE_SPAN)


def summing_readers(ops, x):
    """The kernels that sum along rows which a product may have left in parts."""
    kind = WeightType.Q4_K
    q, k, scores, xbc, steps, y = ops.linear(x, *(linear(kind, n, 4096) for n in (4096, 1024, 128, 1280, 16, 2048)))
    ops.attention(ops.rms_norm(q, floats(128), 1e-6, size=128), k, k, ops.kv_cache(8, 128))
    ops.selective_scan(xbc, steps, groups=1, state_size=128, decay=floats(16), step_bias=floats(16), skip=floats(16))
    ops.layer_norm(y, floats(2048), None, 1e-5)
    stack = linear(kind, 4096, 4096, experts=128)
    return ops.experts(x, scores, 2, None, stack, stack, Activation.SILU, routing=Routing(normalized=False))


def every_form(ops, x):
    kinds = {form: kind for kind, form in FORMS.items()}.values()
    return ops.linear(x, *(linear(kind, 1024, 1024) for kind in kinds))[0]


def most_staged(ops, x):
    """The forms whose products need the most shared memory."""
    return ops.linear(x, linear(WeightType.TQ1_0, 1024, 1024), linear(WeightType.IQ3_S, 1024, 1024))[0]


# The width and type of the embedding, the layer, and the shapes of batch.
MODELS = [
    (4096, WeightType.Q4_K, llama_8b, [DECODE, PREFILL]),
    (2880, WeightType.F16, gpt_oss, [DECODE]),
    (4096, WeightType.Q4_K, widest_heads, [DECODE]),
    (8192, WeightType.F16, delta_net, [DECODE]),
    (128 * 192, WeightType.F16, deepseek_v3, [DECODE]),
    (6144, WeightType.F16, mamba, [DECODE]),
    (1152, WeightType.F16, image_encoder, [Shape(4096)]),
    (4096, WeightType.Q4_K, summing_readers, [DECODE, PREFILL]),
    (1024, WeightType.F16, every_form, [DECODE, PREFILL] if EXHAUSTIVE else [DECODE]),
    (1024, WeightType.IQ2_XS, most_staged, [PREFILL]),
]


def one_layer(width, kind, layer):
    table = linear(kind, 262_144, width).weight
    return Ops().record(
        lambda ops: ops.embed(table),
        lambda ops, x, _: layer(ops, x),
        lambda ops, x: ops.linear(x, linear(WeightType.F16, 262_144, x.width))[0],
        1,
    )


def plan_launches(graph, shape, card):
    body, _ = sections(graph, range(len(graph.layers)))
    layout = place(body, shape, Parameters(META), Pools(graph.state, dict.fromkeys(Pool, 1), META), card)
    tensors = layout.tensors(torch.empty(layout.nbytes, dtype=torch.uint8, device=META))
    return [bind(call, tensors) for layer in layout.program.layers for call in layer]


def launches_of(names, card):
    for width, kind, layer, shapes in MODELS:
        if layer.__name__ in names:
            for shape in shapes:
                yield from plan_launches(one_layer(width, kind, layer), shape, card)
    if "sampler" in names:
        yield from Sampler(128_256, SimpleNamespace(place=META)).launches()


def variant(call):
    arguments = call.arguments
    if call.kernel.__name__ == "_multiply":
        return (
            arguments["LAYOUT"].form,
            arguments["TOKENS"],
            arguments["OUT_PARTS"] < arguments["PARTS"],
            arguments["members"] is None,
        )
    return *kind_of(call), call.kernel.__name__ in SUMMING and has_parts(call)


def has_parts(call):
    return any(name.endswith("_PARTS") and count > 1 for name, count in call.arguments.items())


def kind_of(call):
    arguments = call.arguments
    absent = [name for name, argument in arguments.items() if argument is None]
    form = arguments["LAYOUT"].form if "LAYOUT" in arguments else None
    return call.kernel.__name__, form, *absent, *map(arguments.get, ("SIZE", "ACTIVATION", "EXPERTS", "VALUE_HEADS"))


def pretend_to_have(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )


def chained_dots(kernel):
    """How many dots take another's result as their accumulator."""
    dots = dict(re.findall(r"(%[\w.]+) = tt\.dot %\S+, %\S+, (%[\w.]+)", kernel.asm["ttir"]))
    return sum(accumulator in dots for accumulator in dots.values())


def dots_left_in_flight(kernel):
    """How many of sm_90's dots with an operand in registers reach the end of their block with no wait for them all."""
    events = re.findall(
        r"warp_group_dot %.*: tensor<|warp_group_dot_wait.*pendings = 0|scf\.yield", kernel.asm["ttgir"]
    )
    return sum(first.endswith("tensor<") and second == "scf.yield" for first, second in pairwise(events))


def sum_layouts(kernel):
    """How each float sum's terms are dealt out to threads, which decides their order."""
    text = kernel.asm["ttgir"]
    aliases = dict(re.findall(r"^(#\w+) = (#ttg.*)$", text, re.MULTILINE))
    sums = re.findall(r"arith\.addf .*\n.*tt\.reduce\.return.*\n.*?\((tensor<.*?>)\) ->", text)
    return [re.sub(r"#\w+", lambda name: aliases.get(name[0], name[0]), operand) for operand in sums]


def describe(call, kernel):
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": kernel.name,
        "form": str(call.arguments["LAYOUT"].form) if "LAYOUT" in call.arguments else None,
        "kind": str(kind_of(call)),
        "has_parts": has_parts(call),
        "sum_layouts": sum_layouts(kernel),
        "tokens": call.arguments.get("TOKENS"),
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        # Less the count of tokens, which does not touch the order of a sum.
        "matrix_instructions": sorted({re.sub(r"n\d+k", "k", name) for name in re.findall(_MMA, ptx)}),
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "chained_dots": chained_dots(kernel),
        "dots_left_in_flight": dots_left_in_flight(kernel),
        "wide_async_copies": bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
        "rough_trigonometry": bool(re.search(r"(sin|cos)\.approx", ptx)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CARDS)
    parser.add_argument("models", nargs="*", default=[*(layer.__name__ for _, _, layer, _ in MODELS), "sampler"])
    parser.add_argument("--kernels", nargs="+", help="only those of these names")
    options = parser.parse_args()
    pretend_to_have(options.capability)
    # The same kernel with other strides is not worth the time that it takes to compile.
    calls = {variant(call): call for call in launches_of(options.models, CARDS[options.capability])}.values()
    calls = [call for call in calls if not options.kernels or call.kernel.__name__ in options.kernels]
    for call, kernel in zip(calls, compile_all(calls), strict=True):
        print(json.dumps(describe(call, kernel)))
