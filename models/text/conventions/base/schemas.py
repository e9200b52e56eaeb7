"""What the conventions need to know of a tool's JSON schema."""

from collections.abc import Iterable
from typing import Any

from tokend.models.text.messages import JsonObject


def parameters_by_name(tools: Iterable[JsonObject]) -> dict[str, Any]:
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") for function in functions}
