"""Qwen3-Coder, Qwen 3.5 and Nemotron 3. They often leave out the first line.

<tool_call>
<function=tide>
<parameter=port>
Brest
</parameter>
</function>
</tool_call>
"""

import re
from functools import partial

from tokend.models.text.conventions.base.calls import read_name
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import GAP, SPACE, Grammar, literal
from tokend.models.text.conventions.base.parameters import Parameters, write_value
from tokend.models.text.conventions.base.scanner import NotACall, Reading, Scanner, Sink
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.writer import NATIVE, ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

FUNCTION, _PARAMETER, _FUNCTION_END, _PARAMETER_END = "<function=", "<parameter=", "</function>", "</parameter>"
_KEY = re.compile(r"[^>\n\ud800-\udfff]*")


class QwenXml(Convention):
    name = "qwen-xml"
    openers = ("<tool_call>", FUNCTION)
    closers = ("</tool_call>",)
    lead = ("<",)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return "<tool_call>" in template and _PARAMETER in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        if opener == FUNCTION:
            name = yield from read_function_name(out, offered=True)
            out.hold(f"{NATIVE}{FUNCTION}{name}>")
        else:
            out.hold()
            yield from out.scanner.expect(FUNCTION)
            name = yield from read_function_name(out, offered=False)
        yield from read_parameters(out, name)
        if opener == FUNCTION:
            out.release()
        yield from out.scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        # A value runs on into the next tag's "<", so that it may hold its own closing tag.
        end = f'"\\n"? "{_PARAMETER_END}" {SPACE} "<"'
        string = partial(grammar.raw_text, closing=_PARAMETER_END, then="<", own_line=True)

        def call(name: str, root: Schema) -> str:
            def member(_: str | None, key: str, schema: Schema) -> str:
                return f'"{_PARAMETER[1:]}" {key} ">\\n" {write_value(grammar, schema, root, string, end)}'

            return f'{literal(name + ">")} {SPACE} "<" {grammar.arguments(root, member)} "{_FUNCTION_END[1:]}"'

        return f'{SPACE} "{FUNCTION}" {grammar.any_tool(call)} ({SPACE} {grammar.text(self.closers[0])})?'


def read_function_name(out: ReplyWriter, offered: bool) -> Reading[str]:
    """After `<function=`. With no marker before that, only a tool that was `offered` makes it a call."""
    name = yield from read_name(out)
    if offered and name not in out.tools:
        raise NotACall
    yield from out.scanner.expect(">")
    return name


def read_parameters(out: ReplyWriter, name: str) -> Reading[None]:
    scanner, parameters = out.scanner, Parameters(out, name)
    while (yield from scanner.expect(_PARAMETER, _FUNCTION_END)) == _PARAMETER:
        key = yield from scanner.span(_KEY)
        yield from scanner.expect(">")
        yield from scanner.take("\n")
        yield from parameters.read(key, partial(_read_value, scanner))
    parameters.end()


def _read_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    while closing := (yield from scanner.until(["\n" + _PARAMETER_END, _PARAMETER_END], sink)):
        yield from scanner.take(closing)
        space = yield from scanner.space()
        if re.fullmatch(GAP, space) and (yield from scanner.peek(_PARAMETER, _FUNCTION_END)):
            return
        # The last line break may begin the next closing tag, which `until` then finds without it.
        sink(closing + (space.removesuffix("\n") if (yield from scanner.peek(_PARAMETER_END)) else space))
    raise NotACall
