"""Loads a model and builds the service around it, in the order that reaches the first token soonest.

Imports are late on purpose: whatever is not needed to start repacking weights is imported while that runs.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn, TypeVar

from tokend.daemon.serving.daemon_io import Log
from tokend.daemon.serving.options import ServeOptions
from tokend.kernels.backend import Backend
from tokend.kernels.devices import host_rank, open_backend
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import Model, load_model

if TYPE_CHECKING:
    from tokend.daemon.serving.service import Service

T = TypeVar("T")
Abort = Callable[[BaseException], NoReturn]

# How long the engine may wait for the GIL, each time it returns from native code, while a flood is being parsed.
_SWITCH_SECONDS = 0.0005


@contextlib.contextmanager
def start_service(options: ServeOptions, log: Log, notify: Callable[[], None], abort: Abort) -> Iterator[Service]:
    """Nothing is closed after an exception, since the process is about to end."""
    gc.disable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    model = _open_model(options)
    wait_for_backend = _in_background(lambda: _open_backend(model, options, abort), abort)

    from tokend.daemon.dispatch.translator import Translator
    from tokend.daemon.engine.engine import Engine
    from tokend.daemon.engine.settings import Settings
    from tokend.daemon.serving.greeting import greeting
    from tokend.daemon.serving.service import Service
    from tokend.models.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(model.file)
    backend = wait_for_backend()
    draft_model = None
    if options.draft_model is not None:
        from tokend.daemon.decoding.speculation.draft_model import open_draft_model

        draft_model = open_draft_model(resolve_model(options.draft_model), tokenizer, options.device, options.threads)
    settings = Settings(
        ctx=options.ctx,
        cache_bytes=options.cache_bytes,
        cache_dir=options.cache_dir,
        disk_bytes=options.cache_dir_bytes,
        trace=options.trace,
        fail_fast=options.fail_fast,
    )
    engine = Engine(model, tokenizer, backend, settings, draft_model)
    translator = Translator(model.file, tokenizer, engine.context)
    ready = greeting(model, translator.can_infill, backend.device, engine.context, options)
    service = Service(engine, translator, ready, log, notify)
    gc.freeze()
    gc.enable()
    yield service
    if host_rank() is not None:
        backend.close()  # lets the other ranks end; on one host the process's exit frees everything sooner


def follow_leader(options: ServeOptions) -> None:
    """Holds a shard for rank 0, until that rank ends."""
    from tokend.kernels.split import hosts
    from tokend.models.fingerprint import Fingerprint

    model = _open_model(options)
    hosts.follow(model.graph, Fingerprint(model.file).value(), options.device, threads=options.threads)


def _open_model(options: ServeOptions) -> Model:
    return load_model(open_gguf(resolve_model(options.model)))


def _open_backend(model: Model, options: ServeOptions, abort: Abort) -> Backend:
    graph, device, threads, split = model.graph, options.device, options.threads, options.split
    if host_rank() is None:
        return open_backend(graph, device, threads=threads, split=split, peer_copy=options.peer_copy)
    from tokend.kernels.split import hosts
    from tokend.models.fingerprint import Fingerprint

    return hosts.lead(graph, Fingerprint(model.file).value(), device, threads=threads, split=split, on_lost=abort)


def _in_background(work: Callable[[], T], abort: Abort) -> Callable[[], T]:
    """Starts the work, and returns a function that waits for its result. (Importing a Future costs 10 ms.)"""
    results: list[T] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            abort(failure)

    def wait() -> T:
        thread.join()
        return results[0]

    thread = threading.Thread(target=run, name="loader", daemon=True)
    thread.start()
    return wait
