"""Conventions that put a JSON list of calls after a marker."""

from tokend.models.text.conventions.base.calls import read_json_calls
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary


class JsonList(Convention):
    lead = ("[",)
    more = ""  # the expression for what a call may have after its arguments

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return cls.openers[0] in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        out.hold()
        yield from read_json_calls(out)
        if self.closers:
            yield from out.scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        calls = grammar.several(grammar.json_call(more=self.more), f'"," {SPACE}')
        return f'{SPACE} "[" {SPACE} {calls} {SPACE} "]" {grammar.text("".join(self.closers))}'
