"""For a template that shows no convention. Its model follows whatever the prompt describes."""

from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import Grammar
from tokend.models.text.conventions.base.json_calls import read_json_calls
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary


class Plain(Convention):
    name = "plain"
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    bare_calls = True

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return True

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        yield from read_json_calls(out)
        yield from out.scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        return grammar.json_call()

    def to_call(self, out: ReplyWriter) -> str:
        return out.owed + '{"name":'
