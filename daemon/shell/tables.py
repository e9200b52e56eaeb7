"""Lists of things, in columns for people or as JSON for programs."""

import json
from collections.abc import Collection, Sequence

from tokend.daemon.log import printable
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
