"""The `ready` event."""

import os

from tokend.daemon.protocol.events import PROTOCOL, ModelInfo, Ready
from tokend.daemon.serving.options import ServeOptions
from tokend.daemon.version import __version__
from tokend.models.load import Model

_ALWAYS = ["batching", "prefix_cache", "snapshots", "speculation", "constraints", "logprobs", "heal", "line_stops"]


def greeting(model: Model, can_infill: bool, device: str, context: int, options: ServeOptions) -> Ready:
    optional = {
        "chat": "tokenizer.chat_template" in model.file.metadata,
        "infill": can_infill,
        "disk_cache": options.cache_dir is not None,
        "draft_model": options.draft_model is not None,
    }
    return Ready(
        protocol=PROTOCOL,
        version=__version__,
        features=_ALWAYS + [name for name, present in optional.items() if present],
        device=device,
        model=ModelInfo(model.name, model.family, model.graph.vocab, context),
        pid=os.getpid(),
    )
