"""llama.cpp as a racer, through the C interface of PyPI's llama-cpp-python, which pip builds for this CPU."""

import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

_IGNORE_LOG = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_IGNORE_LOG, None)
llama_cpp.llama_backend_init()

VERSION = llama_cpp.__version__
if not any(f"{feature} = 1".encode() in llama_cpp.llama_print_system_info() for feature in ("AVX2", "NEON")):
    sys.exit("this llama.cpp has no vector kernels, so a race would prove nothing; let pip build it from source")


def first_token_command(model: Path, threads: int, prompt: str) -> list[str]:
    model_code = f"llama_cpp.Llama({str(model)!r}, n_threads={threads}, verbose=False)"
    return [sys.executable, "-c", f"import llama_cpp; {model_code}({prompt!r}, max_tokens=1)"]


class LlamaCpp:
    def __init__(self, model: Path, threads: int, streams: int, length: int, flash_attention: bool) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(model), llama_cpp.llama_model_default_params())
        if not self._model:
            sys.exit(f"llama.cpp cannot load {model}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = streams * (length + 256)
        settings.n_seq_max, settings.flash_attn_type = streams, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._held: list[list[int]] = [[] for _ in range(streams)]

    def prepare(self, contexts: Sequence[list[int]]) -> None:
        memory = llama_cpp.llama_get_memory(self._context)
        for stream, (context, held) in enumerate(zip(contexts, self._held, strict=True)):
            kept = len(context) if held[: len(context)] == context else 0
            if not llama_cpp.llama_memory_seq_rm(memory, stream, kept, -1):  # recurrent state cannot go back
                kept = 0
                llama_cpp.llama_memory_seq_rm(memory, stream, 0, -1)
            del held[kept:]
        if any(missing := [context[len(held) :] for context, held in zip(contexts, self._held, strict=True)]):
            self._step(missing)

    def extend(self, prompts: Sequence[list[int]], count: int) -> None:
        for _ in range(count):
            prompts = [[token] for token in self._step(prompts)]

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _step(self, additions: Sequence[list[int]]) -> list[int]:
        """The greedy token after each stream's addition."""
        batch, last_rows, row = self._batch, [], 0
        for stream, (tokens, held) in enumerate(zip(additions, self._held, strict=True)):
            for token in tokens:
                batch.token[row], batch.pos[row], batch.logits[row] = token, len(held), False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                held.append(token)
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        rows = [llama_cpp.llama_get_logits_ith(self._context, row) for row in last_rows]
        return [int(np.ctypeslib.as_array(logits, (self._vocab,)).argmax()) for logits in rows]
