"""What `tokend inspect` says about a model or a snapshot."""

import os
from collections import Counter
from contextlib import closing
from math import prod
from pathlib import Path

from tokend.daemon.storage.private_files import open_regular
from tokend.daemon.storage.snapshots import SnapshotFile, snapshot_path
from tokend.kernels.errors import BadRequest, IOFailure, NotFound, TokendError
from tokend.kernels.state import PAGE_TOKENS, Pool
from tokend.models.fingerprint import Fingerprint
from tokend.models.gguf_file import GGUFFile, open_gguf
from tokend.models.load import Model, load_model_or_encoder


def describe(path: str | Path) -> dict[str, object]:
    """Ready for JSON. A snapshot is read whole, to check it; a model's weights are not read."""
    target = snapshot_path(path)
    try:
        descriptor = open_regular(target)
        if descriptor is None:
            raise BadRequest(f"{path} is not a regular file; give a GGUF model or a snapshot")
        with open(descriptor, "rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}; give a GGUF model or a snapshot") from None
    except OSError as error:
        raise IOFailure(f"cannot read {path}: {error.strerror}") from None
    if magic == b"GGUF" or Path(path).suffix == ".gguf":
        # Not `target`: the parts of a split model are found beside the link, by its name.
        return _describe_model(open_gguf(os.path.expanduser(path)))
    return _describe_snapshot(path)


def _describe_snapshot(path: str | Path) -> dict[str, object]:
    with closing(SnapshotFile(path)) as snapshot:
        metadata = snapshot.file.metadata
        return {
            "kind": "snapshot",
            "format": snapshot.format,
            **{field: metadata[field] for field in ("model", "family", "fingerprint", "arithmetic")},
            "tokens": len(snapshot.tokens),
            "conversation": snapshot.conversation is not None,
            **({"images": len(snapshot.images.files)} if snapshot.images else {}),
            "bytes": snapshot.file.size,
        }


def _describe_model(file: GGUFFile) -> dict[str, object]:
    tensors = file.tensors.values()
    facts: dict[str, object] = {
        "kind": "model",
        "name": str(file.metadata.get("general.name", file.path.stem)),
        "family": str(file.metadata.get("general.architecture", "")),
        "parts": len(file.parts),
        "bytes": sum(os.fstat(part).st_size for part in file.descriptors),
        "parameters": sum(prod(tensor.shape) for tensor in tensors),
        "tensors": dict(Counter(tensor.type_name for tensor in tensors).most_common()),
        "chat_template": "tokenizer.chat_template" in file.metadata,
    }
    if fingerprint := Fingerprint(file).remembered():
        facts["fingerprint"] = fingerprint
    try:
        model = load_model_or_encoder(file)
    except TokendError as error:
        return facts | {"runnable": False, "problem": error.message}
    facts |= {"runnable": True, "layers": len(model.graph.layers), "vocab": model.graph.vocab, "context": model.context}
    if not isinstance(model, Model):
        return facts | ({"op": "rerank"} if model.readout.reranks else {"op": "embed", "width": model.readout.width})
    layout = model.graph.state
    return facts | {
        "window": layout.window,
        "state_bytes": {
            "per_token": layout.unit_bytes(Pool.FULL) // PAGE_TOKENS,
            "per_window_token": layout.unit_bytes(Pool.WINDOW) // PAGE_TOKENS,
            "recurrent": layout.unit_bytes(Pool.RECURRENT),
        },
    }
