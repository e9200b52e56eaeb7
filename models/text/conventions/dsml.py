"""DeepSeek V3.2 and V4, which says `tool_calls`. Each tag's name begins with the token `_DSML`, left out here.

<function_calls>
<invoke name="tide">
<parameter name="port" string="true">Brest</parameter>
<parameter name="days" string="false">3</parameter>
</invoke>
</function_calls>
"""

from collections.abc import Iterator

from tokend.models.text.conventions.base.calls import read_name
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar, literal
from tokend.models.text.conventions.base.literals import quoted, read_value
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.schemas import Schema, branches, require_only, standing_alone
from tokend.models.text.conventions.base.strings import strings_of
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_DSML = "｜DSML｜"
_INVOKE, _INVOKE_END = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_PARAMETER, _PARAMETER_END = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
_NAME_END, _STRING, _JSON = '">', '" string="true">', '" string="false">'


class Dsml(Convention):
    name = "dsml"
    openers = (f"<{_DSML}function_calls>",)
    closers = (f"</{_DSML}function_calls>",)
    inner_markers = (_DSML,)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return _DSML in template and cls.openers[0].partition(_DSML)[2] in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.expect(_INVOKE)
        while True:
            name = yield from read_name(out)
            yield from scanner.expect(_NAME_END)
            out.begin_call(name)
            yield from _read_parameters(out)
            out.end_call()
            if (yield from scanner.accept(_INVOKE, *self.closers)) != _INVOKE:
                return

    def write_calls(self, grammar: Grammar) -> str:
        def tag(text: str) -> str:
            return f"{SPACE} {grammar.text(text)}"

        def values(schema: Schema, root: Schema) -> Iterator[str]:
            for option in branches(schema, root):
                if "type" not in option:
                    require_only(option)
                if option.get("type", "string") == "string":
                    yield f"{literal(_STRING)} {grammar.raw_text(strings_of(option), _PARAMETER_END)}"
                if option.get("type") != "string":
                    value = grammar.json(standing_alone(option, root))
                    yield f"{literal(_JSON)} {value} {grammar.text(_PARAMETER_END)}"

        def call(name: str, root: Schema) -> str:
            def member(_: str | None, key: str, schema: Schema) -> str:
                return f"{tag(_PARAMETER)} {key} {grammar.either(values(schema, root))}"

            return f"{literal(name + _NAME_END)} {grammar.arguments(root, member)} {tag(_INVOKE_END)}"

        one = grammar.rule(f"{tag(_INVOKE)} {grammar.any_tool(call)}")
        return f"{grammar.several(one, '')} ({tag(self.closers[0])})?"


class Dsml4(Dsml):
    name = "dsml4"
    openers = (f"<{_DSML}tool_calls>",)
    closers = (f"</{_DSML}tool_calls>",)


def _read_parameters(out: ReplyWriter) -> Reading[None]:
    scanner, add, comma = out.scanner, out.add_arguments, ""
    add("{")
    while (yield from scanner.expect(_PARAMETER, _INVOKE_END)) == _PARAMETER:
        key: list[str] = []
        yield from scanner.until([_STRING, _JSON], key.append)
        add(f"{comma}{quoted(''.join(key))}:")
        if (yield from scanner.expect(_STRING, _JSON)) == _STRING:
            add('"')
            yield from scanner.enclosed(_PARAMETER_END, lambda text: add(quoted(text)[1:-1]))
            add('"')
        else:
            yield from read_value(scanner, add)
            yield from scanner.expect(_PARAMETER_END)
        comma = ","
    add("}")
