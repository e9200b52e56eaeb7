"""`tokend rm`."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokend.daemon import background
from tokend.daemon.log import printable
from tokend.daemon.selection import Selection, same_file
from tokend.daemon.shell.console import remark, write
from tokend.daemon.shell.disk_use import prompt_cache_files
from tokend.kernels.cpu.weight_cache import Entry
from tokend.kernels.errors import BadRequest, IOFailure, NotFound
from tokend.models import stored
from tokend.models.folders import folder_home
from tokend.models.inventory import Holding, holdings, packed_weights, size_of
from tokend.models.progress import size_text
from tokend.models.stored import Stored


def remove(names: Sequence[str], *, prompt_cache: bool, weight_cache: bool, leftovers: bool) -> int:
    if not (names or prompt_cache or weight_cache or leftovers):
        raise BadRequest("name a model, or give --prompt-cache, --weight-cache or --leftovers; see `tokend models`")
    # Every name is checked before anything is deleted.
    for found in dict.fromkeys([_find(name) for name in names]):
        if isinstance(found, str):
            _say(f"removed its packed weights, which freed {size_text(_delete_packed(packed_weights(found)))}")
            _say(f"left {found}, which is your own")
        else:
            _remove(Holding(*found[:2]), found[2])
    if leftovers:
        for holding in (unused := [holding for holding in holdings() if holding.leftovers()]):
            _remove(holding, None)
        if not unused:
            remark("there are no leftovers")
    if prompt_cache:
        _clear_prompt_cache()
    if weight_cache:
        _say(f"cleared the weight cache, which freed {size_text(_delete_packed(packed_weights()))}")
        if any(daemon.status() for daemon in background.daemons()):
            remark("a running daemon's part is freed only when it ends; `tokend stop` ends them")
    return 0


def _find(name: str) -> tuple[str, str, Stored | None] | str:
    """A home, its source, and the model there. With no model, only leftovers are meant.

    For a user's own file that has packed weights, its path.
    """
    source, quant = stored.split_quant(Selection(name).unaliased)
    homes, models = stored.homes(), stored.stored_models()
    if os.path.isdir(source) and folder_home(source) in homes:
        found: str | None = homes[folder_home(source)]
    elif os.path.exists(source):
        if model := next((model for model in models if same_file(model.path, source)), None):
            return model.home, model.source, model
        if packed_weights(source):
            return source
        raise BadRequest(f"{source} was not fetched or made by tokend, so `rm` leaves it alone")
    else:
        known = list(homes.values())
        found = stored.match_source(source, known) or stored.match_source(os.path.abspath(source), known)
    if home := next((home for home in homes if homes[home] == found), None):
        model = stored.pick(homes[home], quant, models)
        if model or not any(each.home == home for each in models):
            return home, homes[home], model
    raise NotFound(f"tokend keeps no model called {name}; `tokend models` lists those that it does")


def _remove(holding: Holding, model: Stored | None) -> None:
    daemons = background.daemons(model.path) if model else []
    packed = packed_weights(model.path) if model else []  # while its links can still be followed
    freed, kept = holding.remove(model)
    # Those of its image encoder, for one, have now lost their file.
    freed += _delete_packed([*packed, *(entry for entry in packed_weights() if entry.source and entry.orphaned)])
    # Only now, so that nobody can start another. It holds the file open, and with that its space.
    for daemon in daemons:
        if daemon.status():
            remark("stopping its daemon, once that has finished what it accepted")
            daemon.stop()
    name = model.name if model else f"the leftovers of {holding.source}"
    _say(f"removed {name}, which freed {size_text(freed)}")
    if kept:
        _say(f"left {size_text(size_of(kept))} in {os.path.commonpath(kept)}: tokend has no record of downloading it")
        _say(f"if no other program needs it: hf cache rm model/{holding.source}")
    if os.path.isdir(holding.source) and os.path.isabs(holding.source):
        _say(f"left {holding.source}, which is your own")
    if others := [each.name for each in Holding(str(holding.home), holding.source).models if model]:
        _say(f"left {', '.join(others)}")


def _delete_packed(entries: Sequence[Entry]) -> int:
    return _delete([Path(entry.path) for entry in entries])


def _delete(files: Sequence[Path]) -> int:
    """Returns their bytes."""
    freed = size_of(files)
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise IOFailure(f"cannot delete {path}: {error.strerror}") from None
    return freed


def _clear_prompt_cache() -> None:
    """The folders stay. A daemon takes a missing file for one that another has evicted."""
    _say(f"cleared the prompt cache, which freed {size_text(_delete(prompt_cache_files()))}")
    if any(daemon.status() for daemon in background.daemons()):
        remark("running daemons still hold prompts in memory, and may save them again; `tokend stop` ends them")


def _say(line: str) -> None:
    write(f"{printable(line)}\n")
