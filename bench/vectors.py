"""MiniLM's vectors for 1,000 short passages, beside llama.cpp on the same file.

usage: bin/bench vectors [--model MODEL] [--passages N] [--turns N] [--threads N]

The passages are sentences of Python's reference manual. Both start from text, and must end with the same vectors.
tokend is timed from outside, through its protocol, so its time includes the JSON. llama.cpp is timed in this process,
with whichever size of batch and kind of attention is fastest on a sample. A time is the median of the turns.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import llama_cpp_rival
import numpy as np
from race import seconds

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Embed
from tokend.kernels.cpu.machine import default_threads
from tokend.kernels.weights import Floats
from tokend.models.default import DEFAULT_EMBEDDER
from tokend.models.fetch import resolve_model

BATCH_TOKENS = 128, 256, 512  # its attention spans the whole batch, so larger ones are slower
SAMPLE = 60  # passages


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][^.*=|+]{40,280}\.(?= )", text)))


class LlamaCppEmbedder:
    def __init__(self, model: Path, threads: int, batch_tokens: int, flash_attention: bool) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(model), llama_cpp.llama_model_default_params())
        if not self._model:
            sys.exit(f"llama.cpp cannot load {model}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = self._room = batch_tokens
        settings.n_seq_max, settings.kv_unified, settings.embeddings = batch_tokens // 4, True, True
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(batch_tokens, 0, 1)

    def embed(self, texts: Sequence[str]) -> Floats:
        vocabulary, buffer = llama_cpp.llama_model_get_vocab(self._model), (llama_cpp.llama_token * self._room)()
        vectors: list[Floats] = []
        held: list[list[int]] = []
        for text in map(str.encode, texts):
            count = llama_cpp.llama_tokenize(vocabulary, text, len(text), buffer, self._room, True, False)
            if sum(map(len, held)) + count > self._room:
                vectors, held = vectors + self._run(held), []
            held.append(buffer[:count])
        rows = np.array(vectors + self._run(held))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)  # type: ignore[no-any-return]

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _run(self, inputs: Sequence[list[int]]) -> list[Floats]:
        batch, width = self._batch, llama_cpp.llama_model_n_embd_out(self._model)
        rows = [(stream, *row) for stream, tokens in enumerate(inputs) for row in enumerate(tokens)]
        tokens, positions, outputs, counts, streams = batch.token, batch.pos, batch.logits, batch.n_seq_id, batch.seq_id
        for row, (stream, position, token) in enumerate(rows):
            tokens[row], positions[row], outputs[row], counts[row], streams[row][0] = token, position, True, 1, stream
        batch.n_tokens = len(rows)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        found = (llama_cpp.llama_get_embeddings_seq(self._context, stream) for stream in range(len(inputs)))
        return [np.ctypeslib.as_array(vector, (width,)).copy() for vector in found]


def fastest_setting(model: Path, threads: int, sample: Sequence[str]) -> tuple[int, bool]:
    def trial(setting: tuple[int, bool]) -> float:
        with closing(LlamaCppEmbedder(model, threads, *setting)) as rival:
            return min(seconds(partial(rival.embed, sample)) for _ in range(2))

    return min(product(BATCH_TOKENS, (False, True)), key=trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=f"{DEFAULT_EMBEDDER}:Q8_0")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    model, texts = resolve_model(args.model), sentences()[: args.passages]
    batch_tokens, flash = fastest_setting(model, args.threads, sample := texts[:SAMPLE])

    with (
        Client.spawn(model, ["--device", "cpu", "--threads", str(args.threads)]) as client,
        closing(LlamaCppEmbedder(model, args.threads, batch_tokens, flash)) as rival,
    ):
        cosine = (rival.embed(sample) * np.array(client.call(Embed(inputs=[*sample])).embeddings)).sum(axis=1).min()
        if not cosine > 0.99:
            sys.exit(f"the vectors differ: one pair has a cosine of {cosine:.3f}")
        racers = partial(client.call, Embed(inputs=[*texts])), partial(rival.embed, texts)
        times = [[seconds(racer) for racer in racers] for _ in range(args.turns)]
        tokens = sum(racers[0]().token_counts or ())
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{args.threads} threads, {tokens:,} tokens, and a cosine of {cosine:.4f} at least between the two.")
    print(f"llama-cpp-python is {llama_cpp_rival.VERSION}: batches of {batch_tokens}, flash attention {flash}.\n")
    print(f"| seconds, {args.model} | tokend | llama.cpp | ratio |\n|---|--:|--:|--:|")
    print(f"| {len(texts):,} passages | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
