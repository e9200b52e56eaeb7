"""Digests of a few tiny models' logits and draws, which every CPU with a fused multiply-add must give.

A change that moves them must also raise ARITHMETIC_VERSION. To record new ones:

    bin/dev python tests/support/digests.py > tests/kernels/cpu/digests.json
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
from blueprints import is_quantized
from forward import forward
from msgspec.structs import replace
from random_weights import random_weight
from tiny_models import VARIANTS, write_tiny_model

from tokend.kernels.cpu.backend import ARITHMETIC_VERSION
from tokend.kernels.cpu.sampler import HostLogits
from tokend.kernels.sampling import Draw, Sampling
from tokend.kernels.weights import WeightType

RECORDED = Path(__file__).parents[1] / "kernels/cpu/digests.json"
MODELS = [
    "llama:Q4_K",
    "mistral3:Q8_0",
    "gpt-oss:MXFP4",
    "gemma4:F16",
    "qwen35moe:Q4_0",
    "nemotron_h:Q5_1",
    "deepseek2:BF16",
    "gpt2:F32",
]
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1, seed=1),
    Sampling(temperature=0.7, top_p=0.9, seed=2, repeat_penalty=1.2),
    Sampling(temperature=1.5, top_k=40, min_p=0.05, seed=2**63),
]


def write_model(folder, name):
    variant, kind = name.split(":")
    path = Path(folder, f"{variant}-{kind}.gguf")
    if kind != "Q4_K":
        return write_tiny_model(path, variant, kind=kind)
    # The gguf package cannot write K-quants. As in a Q4_K_M file, some matrices are Q6_K.
    rng, sizes = np.random.RandomState(0), {"width": 256, "inner": 256, "heads": 8, "layers": 1}
    tensors = {
        tensor: random_weight(rng, WeightType.Q6_K if "down" in tensor else WeightType.Q4_K, *shape)
        for tensor, shape in replace(VARIANTS[variant], **sizes).shapes().items()
        if is_quantized(tensor, shape)
    }
    return write_tiny_model(path, variant, tensors=tensors, **sizes)


def digests(path):
    """Of a prefill that crosses a segment of attention, and one more token."""
    tokens = [(position * position + 7) % 251 for position in range(263)]
    logits = forward(path, tokens, "cpu", chunk=262)
    draws = [Draw(row, row, SAMPLINGS[row % 4], tokens[:row], alternatives=3) for row in range(len(tokens))]
    picks = [(pick.token, pick.logprob, pick.top) for pick in HostLogits(logits).sample(draws)]
    assert np.isfinite(logits).all()
    parts = {"logits": logits.tobytes(), "draws": repr(picks).encode()}
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in parts.items()}


def recorded(name):
    file = json.loads(RECORDED.read_text())
    assert file["version"] == ARITHMETIC_VERSION, __doc__
    return file[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: digests(write_model(scratch, name)) for name in MODELS}
    print(json.dumps({"version": ARITHMETIC_VERSION} | found, indent=2))
