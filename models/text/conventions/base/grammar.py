"""Builds a grammar for calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokend.models.text.conventions.base.literals import quoted
from tokend.models.text.conventions.base.scanner import Markers
from tokend.models.text.conventions.base.schemas import Schema, Unenforceable, branches, require_only
from tokend.models.text.conventions.base.strings import ANY, Strings, any_characters, escape
from tokend.models.text.conventions.base.writer import JSON_ARGUMENTS, JSON_CALL, NATIVE

Member = Callable[[str | None, str, Schema], str]  # from its key (None if any), the key's expression and its schema

ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}
# A model that may write any whitespace can go on doing so for good.
SPACE = r"/[ \n]{1,4}/?"
GAP = r"[ \t\r\n]{0,16}"  # between a closing marker and the next, or else the first is part of a string
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_KEY_WORD = r"[^\s\x00-\x1f\x22\x27\\<>{}\[\](),:=]+"  # which no convention would have to quote or escape
_ANY_KEY = f"/{_KEY_WORD}(?: {_KEY_WORD})*/"
_SHORT = 32  # characters between a string's least and greatest length
_MAX_KEYS = 64  # the bits in a rule's parameter


class Grammar:
    """Its methods return expressions, which a space joins in sequence."""

    def __init__(self, markers: Markers, tools: Mapping[str, Schema | None], parallel: bool) -> None:
        self.markers = markers
        self._tools = {name: _of_an_object(schema) for name, schema in tools.items()}
        # Those that are held to the syntax alone.
        self.unenforced = {name for name, schema in self._tools.items() if schema is ANY_OBJECT}
        self._parallel = parallel
        self._names: dict[object, str] = {}  # by definition, so that tools share what they have in common
        self._lines: list[str] = []

    def lark(self, native: str) -> str:
        """Besides a convention's own calls it takes the rest of one in JSON, once the parser has seen its name."""
        named = self.any_tool(lambda name, schema: f"{literal(quoted(name))} {SPACE} {self.json(schema)}")
        forms = {
            NATIVE: native,
            # The parser lets go where the call ends, which may be in the middle of a token.
            JSON_CALL: f'{named} {SPACE} ("}}" | ",") /{ANY}/',
            JSON_ARGUMENTS: f"{named} /{ANY}/",
        }
        start = " | ".join(f"{literal(form)} {self.rule(rest)}" for form, rest in forms.items())
        return "\n".join([f"start: {start}", *self._lines, ""])

    def named(self, key: object, define: Callable[[str], str], prefix: str = "r", head: str = "") -> str:
        """A rule that is made once for its key. `define` is given its name, and may come back here."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}{len(self._names)}"
            definition = define(name)
            self._lines.append(f"{name}{head}: {definition}")
        return self._names[key]

    def rule(self, definition: str) -> str:
        return self.named(definition, lambda _: definition)

    def terminal(self, definition: str) -> str:
        return self.named(("terminal", definition), lambda _: definition, "T")

    def either(self, options: Iterable[str]) -> str:
        if not (definition := " | ".join(dict.fromkeys(options))):
            raise Unenforceable
        return self.rule(definition)

    def text(self, text: str) -> str:
        """Text in which markers may be spelled."""
        parts = (f"<[{part}]>" if isinstance(part, int) else literal(part) for part in self.markers.split(text))
        return " ".join(parts) or '""'

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT | schema.get("x-guidance", {})}))

    def any_tool(self, call: Callable[[str, Schema], str]) -> str:
        """`call` gives the expression for a tool's name and schema."""
        return self.either(self._one_tool(call, name, schema) for name, schema in self._tools.items())

    def several(self, call: str, between: str) -> str:
        return f"{call} ({between} {call})*" if self._parallel else call

    def json_call(self, arguments_keys: Sequence[str] = ("arguments",), more: str = "") -> str:
        """`{"name": ..., "arguments": {...}}`, with `more` before its closing brace."""
        key = f'"," {SPACE} {self.either(literal(quoted(key) + ":") for key in arguments_keys)} " "?'
        named = self.any_tool(lambda name, schema: f"{literal(quoted(name))} {key} {self.json(schema)}")
        return self.rule(f'"{{" {SPACE} "\\"name\\":" " "? {named} {more} {SPACE} "}}"')

    def arguments(self, schema: Schema, member: Member, between: str = "") -> str:
        """The members of a tool's arguments."""
        objects = (branch for branch in branches(schema, schema) if branch.get("type", "object") == "object")
        return self.either(self.members(branch, member, between) for branch in objects)

    def members(self, schema: Schema, member: Member, between: str) -> str:
        """An object's members, each once and in any order, because templates sort them and models may not."""
        require_only(schema, "properties", "required", "additionalProperties")
        others = schema.get("additionalProperties", "properties" not in schema)
        listed, required = schema.get("properties", {}), list(dict.fromkeys(schema.get("required", ())))
        schemas = dict.fromkeys(required, others) | listed
        if len(schemas) > _MAX_KEYS:
            raise Unenforceable
        # The rule's parameter has a bit for each key that has been written.
        steps = [
            (member(key, literal(key), value), f"set_bit({bit}) %if bit_clear({bit})", hex(1 << bit))
            for bit, (key, value) in enumerate(schemas.items())
            if value is not False or key in required
        ]
        if others is not False:
            unlisted = f"{_ANY_KEY} & ~/{'|'.join(map(escape, schemas))}/" if schemas else _ANY_KEY
            steps.append((member(None, self.terminal(unlisted), {} if others is True else others), "_", "0x0"))
        if not steps:
            return '""'
        steps = [(self.rule(expression), later, first) for expression, later, first in steps]
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        rest = self.named(
            (between, end, *steps),
            lambda rest: " | ".join([end, *(f"{between} {step} {rest}::{later}" for step, later, _ in steps)]),
            head="::_",
        )
        return self.either([*(f"{step} {rest}::{first}" for step, _, first in steps), *([] if required else ['""'])])

    def raw_text(self, strings: Strings, closing: str, then: str = "", own_line: bool = False) -> str:
        """A string with no escapes, and then a marker, which it cannot hold unless what follows is other than `then`.

        Where the marker is text, they are one lexeme, because as two the first would swallow the second.
        `own_line` is for a marker after a line break that is not part of the string.
        """
        head, *rest = self.markers.split(closing)
        if isinstance(head, int):
            return f"{self.terminal(strings.terminal())} {self.text(closing)}"
        if rest:  # it has a control token, at which the lexeme ends
            return f"{self.terminal(f'({strings.terminal()}) {literal(head)}')} {self.text(closing[len(head) :])}"
        end = escape(closing) + (GAP + escape(then) if then else "")
        if strings.regexes or (strings.max_length is not None and strings.max_length < strings.min_length + _SHORT):
            tidy_end = escape("\n" * own_line + closing + "\n" * bool(then) + then)
            # ~"" is any bytes at all. With `.+` llguidance would try every length to find that none fits.
            return self.terminal(f'(({strings.terminal()}) /{tidy_end}/) & ~(/{ANY}{end}/ ~"")')
        # That is slow to compile with a long count. So a lazy lexeme ends at the first marker, and only a marker that
        # comes too soon has to be barred. The count may include the line break, which is no part of the string.
        least = strings.min_length and strings.min_length + own_line
        lexeme = "/" + any_characters(least, strings.max_length) + r"\n?" * own_line + end + "/"
        if least:
            lexeme = self.terminal(f'{lexeme} & ~(/{any_characters(0, least - 1)}{end}/ ~"")')
        return self.named(("lazy", lexeme), lambda _: lexeme, head="[lazy]")

    def _one_tool(self, call: Callable[[str, Schema], str], name: str, schema: Schema) -> str:
        names, num_lines = dict(self._names), len(self._lines)
        try:
            return call(name, schema)
        except (Unenforceable, RecursionError):
            self._names, self._lines = names, self._lines[:num_lines]
            self.unenforced.add(name)
            return call(name, ANY_OBJECT)


def literal(text: str) -> str:
    return quoted(text).replace("\x7f", "\\u007f")


def _of_an_object(schema: Schema | None) -> Schema:
    """Arguments are an object, whatever else the schema allows."""
    kinds = (schema or {}).get("type", "object")
    return {**schema, "type": "object"} if schema is not None and "object" in kinds else ANY_OBJECT
