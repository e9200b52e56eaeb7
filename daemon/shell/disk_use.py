"""`tokend models`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from tokend.daemon.selection import Selection, file_here, same_file
from tokend.daemon.settings import Settings
from tokend.daemon.shell.console import remark, write
from tokend.daemon.shell.tables import print_json, print_table
from tokend.models import stored
from tokend.models.cache import cache_path, weights_folder
from tokend.models.progress import size_text

Row = dict[str, Any]

_SHARED_NOTE = (
    "* In Hugging Face's cache, which other programs share. tokend has no record of downloading it, so `rm` leaves it."
)


def print_names() -> int:
    """Aliases, whole names, and last parts that mean one model."""
    models = stored.stored_models()
    sources = Counter(os.path.basename(source).casefold() for source in {model.source for model in models})
    short = [model.name for model in models if sources[os.path.basename(model.source).casefold()] == 1]
    names = [*Settings().aliases, *(model.name for model in models), *map(os.path.basename, short)]
    write("".join(f"{name}\n" for name in dict.fromkeys(names) if name.isprintable()))
    return 0


def print_use(as_json: bool) -> int:
    models, others = _rows()
    if as_json:
        print_json([*models, *(row for row in others if row["bytes"])])
        return 0
    rows = [*models, *(row for row in others if row["bytes"] or row["kind"] != "other")]
    lines = [(row["name"], size_text(row["bytes"]), "; ".join(_notes(row))) for row in rows]
    total = ("total", size_text(sum(row["bytes"] for row in rows)), "")
    print_table([("NAME", "SIZE", "NOTES"), *lines, total], numeric=[1])
    if any(row["foreign_bytes"] for row in models):
        write(f"{_SHARED_NOTE}\n")
    used = {key for row in models for key in Selection(row["path"]).tables(row["path"])}
    for key in (settings := Settings()).models:
        if key not in used and not file_here(key):
            remark(f'{settings.path}: [models."{key}"] names no model that is on this machine')
    if not models:
        remark("there are no models here yet; `tokend pull` fetches one")
    return 0


def prompt_cache_files() -> list[Path]:
    """With the models' remembered fingerprints, under which it is filed, and the vectors that searches keep."""
    folders = cache_path("prompts", "tokend-state"), cache_path("fingerprints"), cache_path("search")
    return [file for folder in folders for file in _files_in(folder)]


def _rows() -> tuple[list[Row], list[Row]]:
    # Imported late, so that completion does not wait for them.
    from tokend.daemon.shell.conversations import state_folder
    from tokend.models.inventory import holdings, packed_weights, parts, size_of

    aliases = {alias: path for alias in Settings().aliases if (path := file_here(alias))}
    default = file_here(None)
    models = [
        {
            "name": model.name,
            "kind": "model",
            "bytes": holding.size(model),
            "path": model.path,
            "file_bytes": size_of(parts(model)),
            "foreign_bytes": size_of(holding.foreign(model)),
            "packed_bytes": sum(entry.size for entry in packed_weights(model.path)),
            "converted": model.converted,
            "default": bool(default and same_file(default, model.path)),
            "flags": Selection(model.path).flags(model.path),
            "aliases": [alias for alias, path in aliases.items() if same_file(path, model.path)],
        }
        for holding in holdings()
        for model in holding.models
    ]

    def folder(name: str, kind: str, path: str, files: list[Path]) -> Row:
        return {"name": name, "kind": kind, "bytes": size_of(files), "path": path}

    state, benchmarks = str(state_folder()), cache_path("random-models")
    others = [
        folder("weight cache", "weights", weights_folder(), [Path(entry.path) for entry in packed_weights()]),
        folder("prompt cache", "prompts", cache_path("prompts"), prompt_cache_files()),
        folder("conversations", "conversations", state, _files_in(state)),
        folder("benchmarks' models", "other", benchmarks, _files_in(benchmarks)),
    ]
    if unused := {holding.source: size for holding in holdings() if (size := size_of(holding.leftovers()))}:
        others.insert(0, {"name": "leftovers", "kind": "leftovers", "bytes": sum(unused.values()), "of": [*unused]})
    return models, others


def _notes(row: Row) -> list[str]:
    if row["kind"] == "leftovers":
        return [f"of {', '.join(row['of'])}", "`tokend rm --leftovers`"]
    if row["kind"] == "weights":
        return ["`tokend rm --weight-cache` clears it"]
    if row["kind"] == "prompts":
        return ["`tokend rm --prompt-cache` clears it"]
    if row["kind"] != "model":
        return [f"in {row['path']}"]
    download, foreign = row["bytes"] - row["file_bytes"], row["foreign_bytes"]
    notes = {
        "default": row["default"],
        f"alias {', '.join(row['aliases'])}": row["aliases"],
        " ".join(row["flags"]): row["flags"],
        f"with its {size_text(download)} download": download,
        f"{size_text(row['packed_bytes'])} more in the weight cache": row["packed_bytes"],
        f"made from {size_text(foreign)} more*" if row["converted"] else "shared*": foreign,
    }
    return [note for note, applies in notes.items() if applies]


def _files_in(folder: str) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
