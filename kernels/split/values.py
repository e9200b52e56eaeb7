"""The values that cross between shards, which are numpy arrays or torch tensors."""

from typing import Any

import numpy as np

from tokend.kernels.weights import Floats


def on_host(value: Any) -> Floats:
    """A copy."""
    return np.array(value if isinstance(value, np.ndarray) else value.cpu().numpy(), np.float32, order="C")


def carry(value: Any, peer_copy: bool) -> object:
    """Always a copy: the shard that gave it may reuse the memory while this step is set aside."""
    return value.clone() if peer_copy and not isinstance(value, np.ndarray) else on_host(value)
