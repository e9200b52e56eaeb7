"""GLM 4.5 and later. Before 4.7, each tag but the first has a line of its own.

<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call>
"""

from functools import partial

from tokend.models.text.conventions.base.calls import read_name
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import Grammar, literal
from tokend.models.text.conventions.base.parameters import Parameters, write_value
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(Convention):
    name = "glm"
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    inner_markers = (_KEY, _KEY_END, _VALUE, _VALUE_END)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return _KEY in template

    def is_mention(self, out: ReplyWriter) -> Reading[bool]:
        following = yield from out.scanner.next_character()
        return not any(name.startswith(following) for name in out.tools)

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.space()
        parameters = Parameters(out, (yield from read_name(out)))
        while (yield from scanner.expect(_KEY, *self.closers)) == _KEY:
            key: list[str] = []
            yield from scanner.enclosed(_KEY_END, key.append)
            yield from scanner.expect(_VALUE)
            yield from parameters.read("".join(key), partial(scanner.enclosed, _VALUE_END))
        parameters.end()

    def write_calls(self, grammar: Grammar) -> str:
        text, string = grammar.text, partial(grammar.raw_text, closing=_VALUE_END)

        def call(name: str, root: Schema) -> str:
            def member(_: str | None, key: str, schema: Schema) -> str:
                value = write_value(grammar, schema, root, string, text(_VALUE_END))
                return f'{text(_KEY)} {key} {text(_KEY_END)} "\\n"? {text(_VALUE)} {value} "\\n"?'

            return f'{literal(name)} "\\n"? {grammar.arguments(root, member)}'

        return f"{grammar.any_tool(call)} {text(self.closers[0])}"
