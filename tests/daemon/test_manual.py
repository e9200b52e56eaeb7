"""Runs the examples in protocol.md."""

import json
import re
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
from wire import pipe

from tokend.daemon.protocol.commands import Command
from tokend.daemon.protocol.schema import protocol_schema
from tokend.kernels.errors import TokendError

MANUAL = (Path(__file__).parents[2] / "protocol.md").read_text(encoding="utf-8")
EXAMPLES = {
    section.partition("\n")[0].strip("`"): blocks
    for section in re.split(r"^#+ ", MANUAL, flags=re.MULTILINE)
    if (blocks := re.findall(r"```jsonl\n(.*?)```", section, re.DOTALL))
}
SCHEMA = protocol_schema()


def abridges(shown, actual):
    if isinstance(shown, dict):
        return isinstance(actual, dict) and all(key in actual and abridges(shown[key], actual[key]) for key in shown)
    if isinstance(shown, list):
        return isinstance(actual, list) and len(shown) == len(actual) and all(map(abridges, shown, actual))
    return shown in ("…", actual)


@pytest.mark.parametrize("heading", EXAMPLES)
def test_an_example_gets_the_events_shown(smol, heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, answers = EXAMPLES[heading]
    run, finals = pipe(smol, script.encode())
    events, shown = ([json.loads(line) for line in text.splitlines()] for text in (run.stdout, answers))
    for event in shown:
        assert any(abridges(event, actual) for actual in events), (event, finals)
    assert len(finals) == len(script.splitlines())
    assert [final["event"] for final in finals].count("error") == [event["event"] for event in shown].count("error")

    validator = jsonschema.Draft202012Validator(SCHEMA)
    for event in events:
        validator.validate(event)
        assert event.keys() <= SCHEMA["$defs"][event["event"].title()]["properties"].keys()


def test_every_command_has_an_example_and_every_field_and_code_is_named():
    for command in get_args(Command):
        op = command.__struct_config__.tag
        assert f'"op":"{op}"' in EXAMPLES[op][0]
        assert [name for name in command.__struct_fields__ if f"`{name}`" not in MANUAL] == []
    assert [error.code for error in TokendError.__subclasses__() if f"| `{error.code}` |" not in MANUAL] == []
