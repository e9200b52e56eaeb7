"""Hermes' convention, which Qwen 2.5 and 3, Granite 4 and SmolLM3 follow.

<tool_call>
{"name": "tide", "arguments": {"port": "Brest"}}
</tool_call>
"""

from tokend.models.text.conventions.base.calls import read_json_calls
from tokend.models.text.conventions.base.convention import FENCE, Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary


class QwenJson(Convention):
    name = "qwen-json"
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    lead = ("{",)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return cls.openers[0] in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        out.hold()
        fenced = yield from out.scanner.accept(FENCE + "json", FENCE)
        yield from read_json_calls(out)
        if fenced:
            yield from out.scanner.accept(FENCE)
        yield from out.scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        call = grammar.json_call()
        fenced = f'"{FENCE}json\\n" {call} {SPACE} "{FENCE}"'
        return f"{SPACE} ({call} | {fenced}) ({SPACE} {grammar.text('</tool_call>')})?"
