"""The engine of a language model: the loop, with the model's state and the scheduler of its ticks."""

import time
from collections.abc import Mapping

from tokend.daemon.config import Config
from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.engine.disk import DiskWriter
from tokend.daemon.engine.executor import Executor
from tokend.daemon.engine.loop import EngineLoop
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import Pools
from tokend.daemon.engine.scheduling.scheduler import Scheduler
from tokend.daemon.engine.scheduling.tick import Tick
from tokend.daemon.storage.state import Origin
from tokend.kernels.backend import Backend, Interrupt
from tokend.kernels.errors import BadRequest, OutOfMemory
from tokend.kernels.gpu.budget import background_budget
from tokend.kernels.graph import Embed
from tokend.models.load import Model


class Engine(EngineLoop):
    def __init__(self, model: Model, backend: Backend, config: Config, decoders: Decoders, executor: Executor) -> None:
        """Raises a TokendError if the configuration cannot work."""
        self.backend, self.origin = backend, Origin(model, backend)
        pools = Pools(backend.state, _budget(backend, config))
        self.context = _context_limit(model, pools, config.ctx)  # the most tokens in one session
        super().__init__(config, executor, Cache(pools))
        if config.cache_dir is not None:
            from tokend.daemon.storage.disk_cache import DEFAULT_CAP, DiskCache

            files = DiskCache(self.origin, config.cache_dir, config.cache_dir_bytes or DEFAULT_CAP)
            self.disk = DiskWriter(files, self.cache, self._inbox, executor)
        vocab = model.graph.vocab
        self._scheduler = Scheduler(backend, self.cache, self._queues, decoders, self.meter, self.context, vocab)

    def _advance_sequences(self, until: float) -> bool:
        return self._queues.admit(until) | self._scheduler.draw_first_tokens()

    def _schedule_tick(self) -> Tick | None:
        self._scheduler.schedule_spans()
        return self._scheduler.schedule()

    def _run_tick(self, tick: Tick, interrupt: Interrupt) -> None:
        began = time.monotonic()
        try:
            self._scheduler.commit(tick, tick.run(self.backend, interrupt), began)
        except Exception as error:
            self._scheduler.isolate(tick, error)
        self._tick_seconds = tick.seconds

    def _device_counters(self) -> Mapping[str, int]:
        return self.backend.counters()


def _budget(backend: Backend, config: Config) -> int:
    if config.cache_bytes is not None:
        return config.cache_bytes
    if config.idle_exit is None or "cuda" not in backend.device:
        return backend.state.default_budget()
    return background_budget(backend.state.layout, backend.state.default_budget(), config.ctx)


def _context_limit(model: Model, pools: Pools, asked: int | None) -> int:
    fitting = pools.longest(model.context)
    if not fitting:
        least = pools.bytes(pools.footprint(1))
        raise OutOfMemory(
            f"a budget of {pools.budget} bytes holds no tokens of this model; raise --cache-bytes to {least} or more",
            needed=least,
            available=pools.budget,
        )
    for node in model.graph.embed:
        if isinstance(node, Embed) and node.by_position and (asked or 0) > node.table.rows:
            raise BadRequest(f"--ctx is {asked}, but this model knows only {node.table.rows} positions; lower it")
    return asked or fitting
