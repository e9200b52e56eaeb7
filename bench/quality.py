"""How far quantized models stray from full precision, in tokend and in llama.cpp.

usage: bin/bench quality [MIX...] [--model owner/repo]

llama.cpp quantizes the model, and both engines score the same English text with that file. The error is the mean
absolute difference of the tokens' log-probabilities from llama.cpp's on the F16 file.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp_rival
import numpy as np

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Prefill, Score, Tokenize
from tokend.kernels.cpu.machine import default_threads
from tokend.models.fetch import resolve_model

MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL", "Q3_K_M", "Q2_K"]
TOKENS = 512


def ours(model: Path, tokens: list[int]) -> list[float]:
    with Client.spawn(model, ["--device", "cpu"]) as client:
        client.call(Prefill(tokens=tokens[:1]))
        [scored] = client.call(Score(continuations=[tokens[1:]])).scores or []
    return scored.logprobs


def theirs(model: Path, tokens: list[int]) -> list[float]:
    with closing(llama_cpp_rival.LlamaCpp(model, default_threads(), 1, TOKENS, flash_attention=False)) as rival:
        return rival.logprobs(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mixes", nargs="*", default=MIXES, metavar="MIX")
    parser.add_argument("--model", default="openai-community/gpt2")
    args = parser.parse_args()
    full = resolve_model(f"{args.model}:F16")
    with Client.spawn(full, ["--device", "cpu"]) as client:
        tokens = (client.call(Tokenize(text=" ".join(topics["types"].split()))).tokens or [])[:TOKENS]
    truth = np.array(theirs(full, tokens))
    print("| file | tokend | llama.cpp |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for mix in args.mixes:
            llama_cpp_rival.quantize(full, model := Path(scratch, "model.gguf"), mix)
            errors = [f"{np.abs(engine(model, tokens) - truth).mean():.3f}" for engine in (ours, theirs)]
            print(f"| {mix} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
