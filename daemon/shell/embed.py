"""`tokend embed`: a vector for each line."""

import argparse
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tokend.daemon.flags import daemon_options
from tokend.daemon.protocol.commands import Embed
from tokend.daemon.protocol.events import encode_line
from tokend.daemon.selection import default_embedder
from tokend.daemon.shell.console import remark, write
from tokend.daemon.shell.inputs import STDIN, read_lines, stdin_is_piped
from tokend.daemon.shell.reconnecting import ReconnectingClient
from tokend.kernels.errors import BadRequest, Unsupported
from tokend.models.default import DEFAULT_EMBEDDER

_BATCH_LINES = 256
_BATCH_CHARS = 1 << 20


@contextmanager
def embedder(arguments: argparse.Namespace) -> Iterator[ReconnectingClient]:
    model = default_embedder() if arguments.model is None else arguments.model
    with ReconnectingClient(model, daemon_options(arguments)) as client:
        if "embed" not in client.ready.features:
            raise Unsupported(f"{model} gives no vectors; name an embedding model, such as {DEFAULT_EMBEDDER}")
        yield client


def embed(arguments: argparse.Namespace) -> int:
    """A line that is too long gets `null`, so that the output stays in step."""
    if arguments.file is None and not stdin_is_piped():
        raise BadRequest("there is nothing to embed; name a file of lines, or pipe them to stdin")
    status = count = 0
    with embedder(arguments) as client:
        model = client.ready.model
        prompt = model.prompts.get(arguments.kind, "")
        for lines in _batches(read_lines(STDIN if arguments.file is None else arguments.file)):
            done = client.call(Embed(inputs=[prompt + line for line in lines], truncate=True))
            vectors: list[list[float] | None] = [*(done.embeddings or ())]
            for index in done.truncated or ():
                outcome = "so its end was cut off" if arguments.truncate else "and has no vector; --truncate cuts it"
                remark(f"line {count + index + 1} is longer than the model's {model.context} tokens, {outcome}")
                if not arguments.truncate:
                    vectors[index], status = None, 1
            write(b"".join(map(encode_line, vectors)).decode())
            count += len(lines)
    return status


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    """The lines that have arrived. A thread reads ahead, so that none waits for later ones to fill its batch."""
    arrived: queue.Queue[str | Exception] = queue.Queue(_BATCH_LINES)

    def read_all() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(EOFError())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read_all, daemon=True).start()
    batch, chars = [], 0
    while isinstance(item := arrived.get(), str):
        batch.append(item)
        chars += len(item)
        if arrived.empty() or len(batch) == _BATCH_LINES or chars > _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
    if not isinstance(item, EOFError):
        raise item
