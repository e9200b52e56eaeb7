"""For a template that shows no convention. Its model writes what the prompt asks, so the common forms are read."""

from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.conventions.llama3 import Llama3
from tokend.models.text.vocabulary import Vocabulary


class Plain(Llama3):
    name = "plain"
    openers = ("<tool_call>", *Llama3.openers)
    closers = ("</tool_call>",)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return True

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        yield from super().read_calls(out, opener)
        yield from out.scanner.accept(*self.closers)
