"""Lists of things, in columns for people or as JSON for programs."""

import json
from collections.abc import Collection, Sequence

from tokend.daemon.shell.console import write


def print_json(value: object) -> None:
    write(json.dumps(value, indent=2) + "\n")


def print_table(rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> None:
    """The columns whose numbers are in `numeric` are aligned on the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row))
        write("  ".join(cells).rstrip() + "\n")


def printable(text: str) -> str:
    """A file's name may hold anything, and must not move the cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
