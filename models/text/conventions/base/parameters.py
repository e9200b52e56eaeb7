"""Arguments that are written one by one between tags: a string as it is, and any other value as JSON.

Only the tool's schema can tell the string "42" from the number. Where it allows any string, the text is a string,
unless it is null, an array or an object and the schema allows that too. The reader and the grammar both keep to this.
"""

from collections.abc import Callable, Sequence

from tokend.models.text.conventions.base.grammar import Grammar, literal
from tokend.models.text.conventions.base.literals import CONSTANTS, PYTHON_QUOTES, quoted, read_value
from tokend.models.text.conventions.base.scanner import NotACall, Reading, Sink
from tokend.models.text.conventions.base.schemas import Schema, Unenforceable, branches, require_only, standing_alone
from tokend.models.text.conventions.base.strings import ANY, Strings, escape, strings_of
from tokend.models.text.conventions.base.writer import ReplyWriter, compact_json, parse_json

_BRACKETS = {"array": "[", "object": "{"}


class Parameters:
    """One call, from its name on."""

    def __init__(self, out: ReplyWriter, name: str) -> None:
        self._out, self._root = out, out.tools.get(name)
        self._comma = ""
        out.begin_call(name)
        out.add_arguments("{")

    def read(self, key: str, read_text: Callable[[Sink], Reading[None]]) -> Reading[None]:
        add, options = self._out.add_arguments, self._options(key)
        add(f"{self._comma}{quoted(key)}:")
        self._comma = ","
        if options and all(option.get("type") == "string" for option in options):
            add('"')
            yield from read_text(lambda text: add(quoted(text)[1:-1]))
            add('"')
        elif (yield from self._out.scanner.peek(*_brackets(options))):
            # A string in it may hold the closing tag.
            yield from read_value(self._out.scanner, add, PYTHON_QUOTES)
            yield from read_text(lambda text: add(text.strip()))
        else:
            parts: list[str] = []
            yield from read_text(parts.append)
            add(compact_json(_typed("".join(parts), options)))

    def end(self) -> None:
        self._out.add_arguments("}")
        self._out.end_call()

    def _options(self, key: str) -> list[Schema]:
        options: list[Schema] = []
        try:
            for branch in branches(self._root, self._root):
                match branch:
                    case {"properties": dict(properties)} if key in properties:
                        options += branches(properties[key], self._root)
                    case {"additionalProperties": dict(others)}:
                        options += branches(others, self._root)
        except Unenforceable:
            pass
        return options


def write_value(grammar: Grammar, schema: Schema, root: Schema, text: Callable[[Strings], str], end: str) -> str:
    """A value and its closing tag. `text` gives that for some strings, and `end` follows JSON."""
    options = list(branches(schema, root))
    for option in options:
        if "type" not in option:
            require_only(option)
            return text(Strings())
    strings = [option for option in options if option["type"] == "string"]
    others = [option for option in options if option["type"] != "string"]
    limits, words = [], []
    if _takes_any_text(strings):
        words = [Strings(("null|None",))] if any(option["type"] == "null" for option in others) else []
        others = [option for option in others if option["type"] in _BRACKETS]
        if brackets := escape("".join(_brackets(others))):
            limits = [f"(?:[^{brackets}]{ANY})?"]
    texts = [strings_of(option, *limits) for option in strings]
    choices = [text(each) for each in ([Strings()] if Strings() in texts else [*texts, *words])]
    for option in others:
        choices.append(f"{grammar.json(standing_alone(option, root))} {end}")
        values = option.get("enum", {"boolean": [True, False], "null": [None]}.get(option["type"], []))
        choices += [f"{literal(str(value))} {end}" for value in values if str(value) in CONSTANTS]
    return grammar.either(choices)


def _brackets(options: Sequence[Schema]) -> list[str]:
    """Those that begin a value which is surely JSON."""
    kinds = [option.get("type") for option in options]
    return [bracket for kind, bracket in _BRACKETS.items() if kind in kinds and None not in kinds]


def _takes_any_text(options: Sequence[Schema]) -> bool:
    return any(option.get("type") == "string" and "enum" not in option for option in options)


def _typed(text: str, options: Sequence[Schema]) -> object:
    if any(text in option["enum"] for option in options if isinstance(option.get("enum"), list)):
        return text
    try:
        value = parse_json(CONSTANTS.get(text.strip(), text))
    except NotACall:
        return text
    is_null = value is None and any(option.get("type") == "null" for option in options)
    return text if _takes_any_text(options) and not is_null else value
