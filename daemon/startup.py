"""Loads a model and builds the service around it, in the order that reaches the first token soonest.

Imports are late on purpose: whatever is not needed to start repacking weights is imported while that runs.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from msgspec.structs import replace

from tokend.daemon.config import Config
from tokend.kernels.backend import Backend
from tokend.kernels.cpu import packing
from tokend.kernels.cpu.weight_cache import DEFAULT_CAP, WeightCache
from tokend.kernels.devices import host_rank, open_backend
from tokend.kernels.gpu import faults as gpu_faults
from tokend.kernels.gpu.budget import wanted_context
from tokend.kernels.placement import Placement, open_placed
from tokend.models.cache import weights_folder
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.load import Model, load_model, load_model_or_encoder
from tokend.models.lora import open_loras

if TYPE_CHECKING:
    from tokend.daemon.service import BaseService
    from tokend.models.encoders.load import TextEncoder

T = TypeVar("T")
Abort = Callable[[BaseException], NoReturn]

# How long the engine may wait for the GIL, each time it returns from native code, while another thread runs Python.
_SWITCH_SECONDS = 0.0005


def open_service(config: Config, abort: Abort) -> BaseService:
    """`abort` ends the process, for a failure on another thread."""
    gc.disable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    model = _open_model(config)

    def serve(placement: Placement) -> BaseService:
        if isinstance(model, Model):
            return _serve_language_model(model, config, placement, abort)
        return _serve_encoder(model, replace(config, device=placement.device))

    asked = Placement(config.device, config.split)
    if host_rank() is None:
        context = wanted_context(config.ctx, model.context) if isinstance(model, Model) else None
        service = open_placed(model.graph, asked, serve, config.threads, context)
    else:
        service = serve(asked)  # each rank places its own shard
    gpu_faults.on_lost = abort
    gc.freeze()
    gc.enable()
    return service


def _serve_language_model(model: Model, config: Config, placement: Placement, abort: Abort) -> BaseService:
    wait_for_backend = _in_background(lambda: _open_backend(model, config, placement, abort))

    from tokend.daemon.engine.executor import Executor
    from tokend.daemon.service import Service
    from tokend.models.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(model.file)
    backend = wait_for_backend()
    return Service(config, model, tokenizer, backend, Executor())


def _serve_encoder(model: TextEncoder, config: Config) -> BaseService:
    from tokend.kernels.encoder import open_encoder

    graphs = model.graph, model.readout.head
    wait_for_encoder = _in_background(lambda: open_encoder(*graphs, config.device, config.threads))

    from tokend.daemon.encoder_service import EncoderService
    from tokend.daemon.engine.executor import Executor
    from tokend.models.text.tokenizer import Tokenizer

    return EncoderService(config, model, Tokenizer(model.file), wait_for_encoder(), Executor())


def close_service(service: BaseService) -> None:
    from tokend.daemon.service import Service

    service.close()
    if host_rank() is not None and isinstance(service, Service):
        service.engine.backend.close()  # lets the other ranks end; on one host the process's exit frees all sooner


def follow_leader(config: Config, abort: Abort) -> None:
    """Holds a shard for rank 0, until that rank ends."""
    from tokend.kernels.split import hosts

    model = _open_model(config)
    assert isinstance(model, Model)
    gc.enable()
    hosts.follow(model.graph, _identity(model), config.device, threads=config.threads, on_fault=abort)


def _identity(model: Model) -> str:
    """What all ranks must agree on."""
    from tokend.models.fingerprint import Fingerprint

    return Fingerprint(model.file, model.loras).value() + model.variant


def _open_model(config: Config) -> Model | TextEncoder:
    cap = (config.weight_cache_bytes or DEFAULT_CAP) if config.weight_cache else 0
    packing.weight_cache = WeightCache(weights_folder(), cap)
    loras = open_loras(config.lora or ())  # first, so that a mistyped name costs no download
    load = load_model_or_encoder if host_rank() is None else load_model  # an encoder is never split among hosts
    return load(open_gguf(resolve_model(config.model)), config.ctx, loras)


def _open_backend(model: Model, config: Config, placement: Placement, abort: Abort) -> Backend:
    graph, threads, (device, split) = model.graph, config.threads, placement
    if host_rank() is None:
        return open_backend(graph, device, threads=threads, split=split, peer_copy=config.peer_copy)
    from tokend.kernels.split import hosts

    return hosts.lead(graph, _identity(model), device, threads=threads, split=split, on_lost=abort)


def _in_background(work: Callable[[], T]) -> Callable[[], T]:
    """Starts the work, and returns a function that waits for its result. (Importing a Future costs 10 ms.)"""
    results: list[T] = []
    failures: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            failures.append(failure)

    def wait() -> T:
        thread.join()
        if failures:
            raise failures.pop()
        return results[0]

    thread = threading.Thread(target=run, name="loader", daemon=True)
    thread.start()
    return wait
