"""Nemotron Nano 2. Nemotron 3 writes Qwen's XML.

<TOOLCALL>[{"name": "tide", "arguments": {"port": "Brest"}}]</TOOLCALL>
"""

from tokend.models.text.conventions.base.json_list import JsonList


class Nemotron(JsonList):
    name = "nemotron"
    openers = ("<TOOLCALL>",)
    closers = ("</TOOLCALL>",)
