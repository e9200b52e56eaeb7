"""`tokend pull`."""

import os
import sys
from collections.abc import Sequence

from tokend.daemon.log import log_to
from tokend.daemon.selection import Selection, stored_name
from tokend.daemon.shell.console import remark
from tokend.kernels.errors import BadModel, ModelMismatch, Unsupported
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf
from tokend.models.vision.finding import find_projector, has_projector


def pull(names: Sequence[str]) -> int:
    log_to(sys.stderr)
    for selection in [Selection(name) for name in names] or [Selection(None)]:
        name = selection.full_name()
        with selection.blaming():
            path = os.path.abspath(resolve_model(name))
        file = open_gguf(path)  # a file of the user's own may be anything
        if has_projector(file):
            try:
                find_projector(file)
            except (BadModel, ModelMismatch, Unsupported) as error:
                remark(f"it will take text alone: {error.message}")
        remark(f"{stored_name(path) or name} is ready")
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        sys.stdout.buffer.flush()
    return 0
