"""Compiles the launches that real plans make, with no GPU, and describes the machine code.

Triton cannot compile in a process that interprets, so the tests run this file: `gpu_compile.py CAPABILITY`.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tokend.kernels.gpu.backend import place, sections
from tokend.kernels.gpu.batch import Shape
from tokend.kernels.gpu.launch import Launch
from tokend.kernels.gpu.matrices import FORMS
from tokend.kernels.gpu.parameters import Parameters
from tokend.kernels.gpu.plan import bind
from tokend.kernels.gpu.sampler import DeviceLogits
from tokend.kernels.gpu.store import Pools
from tokend.kernels.graph import WHOLE_SPAN, Activation, Linear, Rope, Routing
from tokend.kernels.ops import Ops
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.state import Pool
from tokend.kernels.weights import Weight, WeightType

# What a block may use: the least of any GPU that runs code of that generation.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
DECODE, PREFILL = Shape(1, 1, 4096), Shape(1024, 2, 4096)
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
    inner = ops.gated(x, linear(q4, 14336, 4096), linear(q4, 14336, 4096), Activation.SILU)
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
    (1152, WeightType.F16, image_encoder, [Shape(4096, 1, 4096, embedding_width=1152)]),
    (1024, WeightType.F16, every_form, [DECODE]),
    (1024, WeightType.IQ2_XS, most_staged, [PREFILL]),
]


def plan_launches(graph, shape, shared_bytes):
    body, _ = sections(graph, range(len(graph.layers)))
    placement = place(body, shape, Parameters(META), Pools(graph.state, dict.fromkeys(Pool, 1), META), shared_bytes)
    tensors = placement.tensors(torch.empty(placement.nbytes, dtype=torch.uint8, device=META))
    return [bind(call, tensors) for layer in placement.program.layers for call in layer]


def model_launches(shared_bytes):
    for width, kind, layer, shapes in MODELS:
        table = linear(kind, 262_144, width).weight
        graph = Ops().record(
            lambda ops, table=table: ops.embed(table),
            lambda ops, x, _, layer=layer: layer(ops, x),
            lambda ops, x: ops.linear(x, linear(WeightType.F16, 262_144, x.width))[0],
            1,
        )
        for shape in shapes:
            yield from plan_launches(graph, shape, shared_bytes)


def sampler_launches():
    launches = []
    logits = DeviceLogits(torch.zeros(1, 128_256), SimpleNamespace(place="cpu", working=contextlib.nullcontext))
    with patch.object(Launch, "run", lambda call: launches.append(call)):
        logits.sample([Draw(0, 0, Sampling(bias={0: 1.0}))])
        logits.score([0], [0])
    return launches


def variant(call):
    arguments = call.arguments
    form = arguments["LAYOUT"].form if "LAYOUT" in arguments else None
    absent = [name for name, argument in arguments.items() if argument is None]
    return call.kernel.__name__, form, *absent, *map(arguments.get, ("TOKENS", "SIZE", "ACTIVATION"))


def pretend_to_have(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )


def describe(call):
    kernel = call.kernel.warmup(grid=call.grid, **call.arguments)
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": kernel.name,
        "form": str(call.arguments["LAYOUT"].form) if "LAYOUT" in call.arguments else None,
        "tokens": call.arguments.get("TOKENS"),
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        # Less the count of tokens, which does not touch the order of a sum.
        "matrix_instructions": sorted({re.sub(r"n\d+k", "k", name) for name in re.findall(r"\w*mma\w*\.sync\S+", ptx)}),
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "wide_async_copies": bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
        "rough_trigonometry": bool(re.search(r"(sin|cos)\.approx", ptx)),
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    pretend_to_have(capability)
    # The same kernel with other strides is not worth the time that it takes to compile.
    launches = (*model_launches(SHARED_BYTES[capability]), *sampler_launches())
    for call in {variant(call): call for call in launches}.values():
        print(json.dumps(describe(call)), flush=True)
