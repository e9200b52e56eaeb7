"""The service of a model that embeds or reranks. It keeps no state, so its engine has no cache and no ticks."""

import logging

from tokend.daemon.config import Config
from tokend.daemon.engine.executor import Executor
from tokend.daemon.engine.loop import EngineLoop
from tokend.daemon.engine.memory.cache import Cache
from tokend.daemon.engine.memory.pools import no_pools
from tokend.daemon.ops.vectors import EncoderRuntime, encoder_ops
from tokend.daemon.protocol.events import ModelInfo
from tokend.daemon.service import BaseService, ready_event
from tokend.kernels.encoder import Encoder
from tokend.models.encoders.load import TextEncoder
from tokend.models.text.tokenizer import Tokenizer

# A configuration file may set these for every model, so they are not refused.
_FOR_LANGUAGE_MODELS = ("draft_model", "drafts", "mmproj", "split")


class EncoderService(BaseService):
    def __init__(
        self, config: Config, model: TextEncoder, tokenizer: Tokenizer, encoder: Encoder, executor: Executor
    ) -> None:
        for name in _FOR_LANGUAGE_MODELS:
            if getattr(config, name, None) is not None:
                logging.getLogger(__name__).warning("--%s has no effect on an encoder", name.replace("_", "-"))
        self._runtime, self._ops = EncoderRuntime(model, tokenizer, encoder), encoder_ops(model)
        self._purpose = model.purpose
        self.engine = EngineLoop(config, executor, Cache(no_pools()))
        width = None if model.readout.reranks else model.readout.width
        info = ModelInfo(model.name, model.family, model.graph.vocab, model.context, width=width, prompts=model.prompts)
        self.ready = ready_event(["batching", "rerank" if model.readout.reranks else "embed"], encoder.device, info)
