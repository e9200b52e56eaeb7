"""DeepSeek V3.1, and V3 and R1, which name a type first and put the arguments in a code fence.

Between the markers of the list, each call is `_BEGIN`, its name, `_SEPARATOR`, its arguments in JSON and `_END`.
"""

from tokend.models.text.conventions.base.calls import read_name, read_named_call
from tokend.models.text.conventions.base.convention import FENCE, Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar, literal
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeek(Convention):
    name = "deepseek"
    # Models that were distilled from R1 have no tokens for these, and misspell the first.
    openers = ("<｜tool▁calls▁begin｜>", "<｜tool_calls_begin｜>", "<｜tool calls begin｜>")
    closers = ("<｜tool▁calls▁end｜>",)
    inner_markers = (_BEGIN, _SEPARATOR, _END)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return _SEPARATOR in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.accept(_BEGIN)
        while True:
            name = yield from read_name(out)
            yield from scanner.expect(_SEPARATOR)
            if name == "function" and not (yield from scanner.peek("{")):
                name = yield from read_name(out)
            fenced = yield from scanner.accept(FENCE + "json", FENCE)
            yield from read_named_call(out, name)
            if fenced:
                yield from scanner.accept(FENCE)
            yield from scanner.accept(_END)
            if (yield from scanner.accept(_BEGIN, *self.closers)) != _BEGIN:
                return

    def write_calls(self, grammar: Grammar) -> str:
        def call(name: str, schema: Schema) -> str:
            if FENCE + "json" not in self.template:
                return f"{literal(name)} {grammar.text(_SEPARATOR)} {grammar.json(schema)}"
            head = f'"function" {grammar.text(_SEPARATOR)} {literal(name)} "\\n{FENCE}json\\n"'
            return f'{head} {grammar.json(schema)} "\\n{FENCE}"'

        one = grammar.rule(f"{grammar.text(_BEGIN)} {grammar.any_tool(call)} {grammar.text(_END)}")
        return f"{SPACE} {grammar.several(one, SPACE)} ({SPACE} {grammar.text(self.closers[0])})?"
