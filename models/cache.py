"""Where tokend keeps what it can make again: converted models, remembered fingerprints and `ask`'s prompts."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`TOKEND_CACHE`, or the user's cache. It may not exist yet: whoever writes there creates it."""
    if chosen := os.environ.get("TOKEND_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("tokend")
