"""llama.cpp as a racer, through the C interface of PyPI's llama-cpp-python, which pip builds for this CPU."""

import sys
from array import array
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from tokend.kernels.weights import Floats
from tokend.models.text.tokens import common_prefix

IGNORE_LOG = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(IGNORE_LOG, None)
llama_cpp.llama_backend_init()

VERSION = llama_cpp.__version__
if not any(f"{feature} = 1".encode() in llama_cpp.llama_print_system_info() for feature in ("AVX2", "NEON")):
    sys.exit("this llama.cpp has no vector kernels, so a race would prove nothing; let pip build it from source")


def first_token_command(model: Path, threads: int, prompt: str) -> list[str]:
    model_code = f"llama_cpp.Llama({str(model)!r}, n_threads={threads}, verbose=False)"
    return [sys.executable, "-c", f"import llama_cpp; {model_code}({prompt!r}, max_tokens=1)"]


def quantize(source: Path, target: Path, mix: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), settings):
        sys.exit(f"llama.cpp cannot quantize {source} to {mix}")


class LlamaCpp:
    def __init__(
        self,
        model: Path,
        threads: int,
        streams: int,
        length: int,
        flash_attention: bool,
        weights_of: "LlamaCpp | None" = None,
    ) -> None:
        """`weights_of` spares the memory of a second copy. Close it last."""
        self._owns_model, defaults = weights_of is None, llama_cpp.llama_model_default_params()
        self._model: int | None = (
            weights_of._model if weights_of else llama_cpp.llama_model_load_from_file(bytes(model), defaults)
        )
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
            kept = common_prefix(array("i", held), array("i", context))
            if not llama_cpp.llama_memory_seq_rm(memory, stream, kept, -1):  # recurrent state cannot go back
                kept = 0
                llama_cpp.llama_memory_seq_rm(memory, stream, 0, -1)
            del held[kept:]
        if any(missing := [context[len(held) :] for context, held in zip(contexts, self._held, strict=True)]):
            self._run(missing)

    def extend(self, prompts: Sequence[list[int]], count: int) -> None:
        for _ in range(count):
            prompts = [[int(logits.argmax())] for logits in self._run(prompts)]

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first."""
        self.prepare([[]])
        rows = (row.astype(np.float64) for row in self._run([tokens[:-1]], every_row=True))
        return [row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens[1:], strict=True)]

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        if self._owns_model:
            llama_cpp.llama_model_free(self._model)

    def _run(self, additions: Sequence[list[int]], every_row: bool = False) -> list[Floats]:
        """The logits after each stream's addition, or after every token."""
        batch, row = self._batch, 0
        for stream, (tokens, held) in enumerate(zip(additions, self._held, strict=True)):
            for token in tokens:
                batch.token[row], batch.pos[row], batch.logits[row] = token, len(held), every_row
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                held.append(token)
                row += 1
            batch.logits[row - 1] = True
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        rows = [llama_cpp.llama_get_logits_ith(self._context, index) for index in range(row) if batch.logits[index]]
        return [np.ctypeslib.as_array(logits, (self._vocab,)) for logits in rows]


class DraftingLlamaCpp(LlamaCpp):
    """One stream, whose steps also check the tokens that followed its ending when that last occurred."""

    def extend(self, prompts: Sequence[list[int]], count: int) -> None:
        [held], [fed] = self._held, prompts
        while count > 0:
            draft = _ngram_draft(held + fed)[: count - 1]
            picks = [int(logits.argmax()) for logits in self._run([fed + draft], every_row=True)[len(fed) - 1 :]]
            accepted = common_prefix(array("i", draft), array("i", picks))
            self.prepare([held[: len(held) - len(draft) + accepted]])
            fed, count = [picks[accepted]], count - accepted - 1


def _ngram_draft(tokens: list[int]) -> list[int]:
    """A longer match earns a longer draft. With the token before it, a draft fills llama.cpp's tiles of four rows."""
    text = "".join(map(chr, tokens))
    for matched, drafted in (4, 7), (2, 3):
        if (start := text.rfind(text[-matched:], 0, -1)) >= 0:
            return tokens[start + matched : start + matched + drafted]
    return []
