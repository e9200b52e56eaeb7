"""A loaded model that takes commands. `submit` is the one way in, for every client."""

import os

from tokend.daemon.config import Config
from tokend.daemon.decoding.decoder import Decoders
from tokend.daemon.draft_sources import open_sources
from tokend.daemon.engine.engine import Engine
from tokend.daemon.engine.executor import Executor
from tokend.daemon.engine.loop import EngineLoop
from tokend.daemon.engine.request import Request, Sink, Turn
from tokend.daemon.faults import error_event
from tokend.daemon.ops import OPS, OpTable
from tokend.daemon.ops.conversations import Conversations
from tokend.daemon.ops.runtime import BaseRuntime, Runtime
from tokend.daemon.ops.vision import Vision
from tokend.daemon.protocol.commands import BaseCommand
from tokend.daemon.protocol.events import PROTOCOL, ModelInfo, Ready
from tokend.daemon.version import __version__
from tokend.kernels.backend import Backend
from tokend.kernels.errors import Unsupported
from tokend.models.load import Model
from tokend.models.sampling_advice import sampling_advice
from tokend.models.text.template_features import reads_tools, shows_thoughts
from tokend.models.text.tokenizer import Tokenizer

_FEATURES = ["batching", "prefix_cache", "snapshots", "speculation", "constraints", "logprobs"]
_FEATURES += ["heal", "line_stops", "announce", "infill_typed"]


def ready_event(features: list[str], device: str, model: ModelInfo) -> Ready:
    return Ready(protocol=PROTOCOL, version=__version__, features=features, device=device, model=model, pid=os.getpid())


class BaseService:
    """`startup.open_service` makes one from a configuration. Its commands run once a thread calls `engine.run`."""

    engine: EngineLoop
    ready: Ready
    _ops: OpTable
    _runtime: BaseRuntime
    _purpose: str  # for refusing the other ops

    def submit(self, command: BaseCommand, sink: Sink, received: float) -> Request | None:
        """From any thread. `sink` gets exactly one `done` or `error`. Returns None if that was an error, at once.

        `received` is the time.monotonic() from which the command's deadline counts.
        """
        request = Request(command, sink, received)
        try:
            if type(command) not in self._ops:
                raise Unsupported(
                    f"`{command.__struct_config__.tag}` is not for {self.ready.model.name}, {self._purpose}"
                )
            request.op = self._ops[type(command)](command, request, self._runtime)
            turn = next(request.op)
            assert isinstance(turn, Turn), "an op yields its turn first"
            request.turn = turn
            self.engine.submit(request)
        except Exception as failure:
            request.sink.send(error_event(failure))
            return None
        return request

    def close(self) -> None:
        """Once the engine has drained: finishes what is being saved."""


class Service(BaseService):
    """A language model's."""

    engine: Engine
    _runtime: Runtime
    _ops = OPS
    _purpose = "a language model, which continues text; use an embedding model or a reranker"

    def __init__(
        self,
        config: Config,
        model: Model,
        tokenizer: Tokenizer,
        backend: Backend,
        executor: Executor,
    ) -> None:
        decoders = Decoders(tokenizer, open_sources(config, model, tokenizer, backend))
        self.engine = Engine(model, backend, config, decoders, executor)
        conversations = Conversations(model.file, tokenizer)
        vision = Vision(config, model, tokenizer, self.engine)
        self._runtime = Runtime(self.engine, tokenizer, decoders, conversations, vision)
        chats = "tokenizer.chat_template" in model.file.metadata
        optional = {
            "chat": chats,
            "reply_pieces": chats,
            "tools": chats and reads_tools(conversations.template),
            "reasoning": chats and shows_thoughts(conversations.template),
            "images": chats and vision.available,
            "infill": self._runtime.can_infill,
            "disk_cache": config.cache_dir is not None,
            "draft_model": any(source.is_draft_model for source in decoders.sources),
            "prediction_head": any(source.name == "head" for source in decoders.sources),
        }
        context = self.engine.context
        info = ModelInfo(model.name, model.family, model.graph.vocab, context, sampling_advice(model.file, context))
        features = _FEATURES + [name for name, present in optional.items() if present]
        self.ready = ready_event(features, backend.device, info)

    def close(self) -> None:
        for source in self._runtime.decoders.sources:
            source.close()
