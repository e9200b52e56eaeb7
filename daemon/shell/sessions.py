"""`tokend sessions`: the conversations that `ask` and `chat` have kept."""

import time
from pathlib import Path
from typing import Any

from tokend.daemon.shell import console
from tokend.daemon.shell.conversations import conversation_files, read_conversation
from tokend.daemon.shell.questions import text_in
from tokend.daemon.shell.tables import print_json
from tokend.kernels.errors import TokendError

_OPENING_CHARS = 48


def list_sessions(as_json: bool) -> int:
    if as_json:
        print_json(_sessions())
    elif text := sessions_table():
        console.write(text)
    else:
        console.remark("there are no sessions; begin one with `tokend chat --session NAME`")
    return 0


def sessions_table() -> str:
    """Empty if there are none."""
    rows = [
        (
            each["name"],
            str(each.get("turns", "?")),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["modified"])),
            each.get("error") or each["opening"],
        )
        for each in _sessions()
    ]
    width = max([len("NAME"), *(len(row[0]) for row in rows)])
    lines = [("NAME", "TURNS", "LAST USED", "BEGINS"), *rows] if rows else []
    return console.harmless("".join(f"{name:{width}}  {n:>5}  {at:16}  {text}\n" for name, n, at, text in lines))


def _sessions() -> list[dict[str, Any]]:
    return [
        {"name": path.stem, "modified": int(modified), "path": str(path), **_summary(path)}
        for path, modified in conversation_files()
    ]


def _summary(path: Path) -> dict[str, Any]:
    try:
        questions = [text_in(each) for each in read_conversation(path.stem) if each.get("role") == "user"]
    except TokendError as error:
        return {"error": error.message}
    opening = " ".join(questions[0][: 20 * _OPENING_CHARS].split()) if questions else ""
    return {"turns": len(questions), "opening": opening[:_OPENING_CHARS] + "…" * (len(opening) > _OPENING_CHARS)}
