"""`tokend ps`, which speaks to no daemon."""

import mmap
import time
from contextlib import suppress
from typing import Any

from tokend.daemon.background import Daemon, Status, daemons
from tokend.daemon.shell.console import remark
from tokend.daemon.shell.tables import print_json, print_table
from tokend.models.progress import size_text

_HEADINGS = ("MODEL", "PID", "STATE", "DEVICE", "CONTEXT", "MEMORY", "UP")


def ps(as_json: bool) -> int:
    rows = [_row(daemon, status) for daemon in daemons() if (status := daemon.status())]
    rows.sort(key=lambda row: row["model"])
    if as_json:
        print_json(rows)
    elif rows:
        print_table([_HEADINGS, *map(_cells, rows)], numeric=[1, 4, 5, 6])
    else:
        remark("no daemon is running")
    return 0


def _row(daemon: Daemon, status: Status) -> dict[str, Any]:
    launch, ready = status.launch, status.ready
    return {
        "model": launch.model if launch else ready.model.name if ready else "unknown",
        "pid": status.pid,
        "socket": daemon.socket_path,
        "state": status.state,
        "device": ready and ready.device,
        "context": ready and ready.model.context,
        "memory_bytes": _resident_bytes(status.pid),
        "started": launch and int(launch.time),
        "path": launch and launch.path,
        "options": launch and launch.options,
        "log": daemon.log_path,
    }


def _resident_bytes(pid: int | None) -> int | None:
    with suppress(OSError), open(f"/proc/{pid}/statm") as pages:
        return int(pages.read().split()[1]) * mmap.PAGESIZE
    return None


def _cells(row: dict[str, Any]) -> list[str]:
    memory = row["memory_bytes"] and size_text(row["memory_bytes"])
    up = row["started"] and _duration(max(0, time.time() - row["started"]))
    return [str(cell or "-") for cell in (*map(row.get, ("model", "pid", "state", "device", "context")), memory, up)]


def _duration(seconds: float) -> str:
    unit, length = next(each for each in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * each[1])
    return f"{seconds // (length or 1):.0f} {unit}"
