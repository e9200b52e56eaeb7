"""Downloads a model's image encoder in the user's own process, where it shows its progress and can be interrupted."""

import os
import sys

from tokend.daemon.selection import Selection
from tokend.models.stored import locate, projector_link


def download_encoder(model: str | None) -> None:
    """Does nothing unless the model is here, and its encoder is known to be still in its repository."""
    selection = Selection(model)
    if not (path := locate(selection.full_name())) or not (link := projector_link(path := os.path.abspath(path))):
        return
    is_named = any(flag.startswith("--mmproj") for flag in selection.flags(path))
    if os.path.islink(link) and not os.path.exists(link) and not is_named:
        from tokend.daemon.log import log_to
        from tokend.models.gguf_file import open_gguf
        from tokend.models.vision.finding import find_projector

        log_to(sys.stderr)
        find_projector(open_gguf(path))
