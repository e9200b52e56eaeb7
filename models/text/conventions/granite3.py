"""Granite 3. Granite 4 writes as Qwen does.

<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest"}}]
"""

from tokend.models.text.conventions.base.json_list import JsonList


class Granite3(JsonList):
    name = "granite3"
    openers = ("<|tool_call|>",)
