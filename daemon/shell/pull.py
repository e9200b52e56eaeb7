"""`tokend pull`."""

import os
import sys
from collections.abc import Sequence

from tokend.daemon.log import log_to
from tokend.daemon.selection import Selection, stored_name
from tokend.daemon.shell.console import remark
from tokend.models.fetch import resolve_model
from tokend.models.gguf_file import open_gguf


def pull(names: Sequence[str]) -> int:
    log_to(sys.stderr)
    for selection in [Selection(name) for name in names] or [Selection(None)]:
        name = selection.full_name()
        with selection.blaming():
            path = os.path.abspath(resolve_model(name))
        open_gguf(path)  # a file of the user's own may be anything
        remark(f"{stored_name(path) or name} is ready")
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        sys.stdout.buffer.flush()
    return 0
