"""Answers on stdout, and remarks on stderr."""

import sys

# What a terminal would obey is shown as `cat -v` shows it. Tabs and line feeds are only layout.
_VISIBLE = {code: f"^{chr(code ^ 0x40)}" for code in (*range(0x20), 0x7F) if chr(code) not in "\t\n"}
_VISIBLE |= {code: f"M-^{chr(code - 0x40)}" for code in range(0x80, 0xA0)}


def harmless(text: str) -> str:
    """Text from a model or a file, in a form that cannot drive a terminal."""
    return text.translate(_VISIBLE)


def remark(message: str) -> None:
    print(f"tokend: {harmless(message)}", file=sys.stderr, flush=True)


def write(text: str) -> None:
    """At once, and as UTF-8 whatever the locale. A pipe or a file gets exactly this text."""
    sys.stdout.buffer.write((harmless(text) if sys.stdout.isatty() else text).encode(errors="replace"))
    sys.stdout.buffer.flush()
