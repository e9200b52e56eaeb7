"""The protocol as a JSON Schema."""

from typing import Any

import msgspec

from tokend.daemon.protocol import rules
from tokend.daemon.protocol.commands import Command
from tokend.daemon.protocol.events import PROTOCOL, Event

_NULL = {"type": "null"}


def protocol_schema() -> dict[str, Any]:
    """Accepts any one line of the protocol. `$defs/Command` and `$defs/Event` accept one direction each."""
    (command, event), definitions = msgspec.json.schema_components([Command, Event])
    for definition in definitions.values():
        if definition.get("additionalProperties") is False:  # commands and their parts, but no event
            _allow_null(definition)
            _add_combinations(definition)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"tokend protocol {PROTOCOL}",
        "anyOf": [{"$ref": "#/$defs/Command"}, {"$ref": "#/$defs/Event"}],
        "$defs": {"Command": command, "Event": event, **definitions},
    }


def _allow_null(definition: dict[str, Any]) -> None:
    properties = definition["properties"]
    for name, field in properties.items():
        if name not in definition["required"] and _NULL not in field.get("anyOf", ()):
            default = {"default": field.pop("default")} if "default" in field else {}
            properties[name] = {"anyOf": [field, _NULL], **default}


def _add_combinations(definition: dict[str, Any]) -> None:
    for group, optional in ((rules.INPUTS, False), (rules.PLACES, False), (rules.CONSTRAINTS, True)):
        if all(name in definition["properties"] for name in group):
            given = [{"required": [name], "properties": {name: {"not": _NULL}}} for name in group]
            neither = [{"not": {"anyOf": given}}] if optional else []
            definition.setdefault("allOf", []).append({"oneOf": [*given, *neither]})
