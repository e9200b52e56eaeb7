"""SmolVLM-256M's first token after a picture, beside llama.cpp's mtmd; and after a second question about it.

usage: bin/bench pictures [--quant TYPE] [--size WIDTH HEIGHT] [--turns N] [--threads N]

Both get the same two files and a PNG that neither has seen, and must cut it into the same tiles. tokend is timed from
outside, through its protocol. llama.cpp is timed in this process, with flash attention on and off, and its faster
setting counts. A time is the median of the turns, and loading the encoder is left out of it.
"""

import argparse
import base64
import ctypes
import io
import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import llama_cpp
import llama_cpp_rival
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image, ImageDraw
from race import seconds

from tokend.daemon.client import Client
from tokend.daemon.protocol.commands import Generate
from tokend.kernels.cpu.machine import default_threads
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.vision.finding import find_projector

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What is written in the image?", "What color is the text?"
CONTEXT = 2048


def draw(size: tuple[int, int], turn: int) -> bytes:
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), f"ROOM {turn}", "navy", anchor="mm", font_size=min(size) / 3)
    image.save(file, "PNG")
    return file.getvalue()


class Tokend:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.prompt_tokens = 0

    def ask(self, picture: bytes, question: str) -> None:
        """Each question has a session of its own."""
        url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        done = self._client.call(
            Generate(session=question, messages=[{"role": "user", "content": parts}], max_tokens=1)
        )
        self.prompt_tokens = (done.position or 0) - len(done.tokens or ())


class Mtmd(llama_cpp_rival.LlamaCpp):
    def __init__(self, model: Path, mmproj: Path, threads: int, flash_attention: bool) -> None:
        super().__init__(model, threads, 1, CONTEXT, flash_attention)
        mtmd.mtmd_helper_log_set(llama_cpp_rival.IGNORE_LOG, None)
        settings = mtmd.mtmd_context_params_default()
        settings.n_threads, settings.flash_attn_type, settings.use_gpu = threads, int(flash_attention), False
        self._encoder = mtmd.mtmd_init_from_file(bytes(mmproj), self._model, settings)
        if not self._encoder:
            sys.exit(f"llama.cpp cannot load {mmproj}")
        self.prompt_tokens = 0

    def ask(self, picture: bytes, question: str) -> None:
        prompt = b"<|im_start|>User:%b%b<end_of_utterance>\nAssistant:" % (
            mtmd.mtmd_default_marker(),
            question.encode(),
        )
        text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), parse_special=True)
        data = (ctypes.c_uint8 * len(picture)).from_buffer_copy(picture)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self._encoder, data, len(data), False)
        chunks, end = mtmd.mtmd_input_chunks_init(), llama_cpp.llama_pos()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        status = mtmd.mtmd_tokenize(self._encoder, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)
        if status or mtmd.mtmd_helper_eval_chunks(self._encoder, self._context, chunks, 0, 0, CONTEXT, True, end):
            sys.exit("llama.cpp cannot read the picture")
        llama_cpp.llama_get_logits_ith(self._context, -1)  # which waits for them
        self.prompt_tokens = end.value
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)

    def close(self) -> None:
        mtmd.mtmd_free(self._encoder)
        super().close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quant", default="Q8_0")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 256])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    model = resolve_model(f"{MODEL}:{args.quant}")
    mmproj, (first, second) = find_projector(open_gguf(model)), QUESTIONS

    with ExitStack() as stack:
        ours = Tokend(stack.enter_context(Client.spawn(model, ["--device", "cpu", "--threads", str(args.threads)])))
        rivals = [stack.enter_context(closing(Mtmd(model, mmproj, args.threads, flash))) for flash in (True, False)]
        ours.ask(draw((1024, 16), 0), first)  # which loads the encoder
        times = []
        for turn in range(1, args.turns + 1):
            picture = draw(tuple(args.size), turn)
            asks = [partial(ours.ask, picture, first), *(partial(rival.ask, picture, first) for rival in rivals)]
            times.append([seconds(ask) for ask in asks])
            if abs(ours.prompt_tokens - rivals[0].prompt_tokens) > 4:  # they may tokenize newlines differently
                sys.exit(f"the tiles differ: {ours.prompt_tokens} tokens here, {rivals[0].prompt_tokens} in llama.cpp")
            times[-1].append(seconds(partial(ours.ask, picture, second)))
    own, *theirs, again = map(statistics.median, zip(*times, strict=True))
    print(f"{args.threads} threads, {rivals[0].prompt_tokens} tokens. llama-cpp-python is {llama_cpp_rival.VERSION}.\n")
    print(f"| seconds, {args.quant} | tokend | llama.cpp | ratio |\n|---|--:|--:|--:|")
    print(f"| first token after a new picture | {own:.2f} | {min(theirs):.2f} | {min(theirs) / own:.2f} |")
    print(f"| a second question, in another session | {again:.3f} | | 1/{own / again:.0f} of the first |")


if __name__ == "__main__":
    main()
