"""Mistral's two forms: a list up to Nemo and Small 3.1, and one call after another since.

    [TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest"}}]
    [TOOL_CALLS]tide[ARGS]{"port": "Brest"}

Some models add an id of their own, which is dropped.
"""

from tokend.models.text.conventions.base.calls import NAME, read_name, read_named_call
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar, literal
from tokend.models.text.conventions.base.json_list import JsonList
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_TEXT = "/[a-zA-Z0-9]{9}/"


class MistralList(JsonList):
    name = "mistral-list"
    openers = (_CALLS,)
    more = f'("," {SPACE} "\\"id\\":" " "? "\\"" {_ID_TEXT} "\\"")?'

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return _CALLS in template or ("[INST]" in template and _CALLS in vocabulary.ids)


class Mistral(Convention):
    name = "mistral"
    openers = (_CALLS,)
    inner_markers = (_ID, _ARGS)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        shown = template if _CALLS in template else vocabulary.ids
        return MistralList.fits(template, vocabulary) and _ARGS in shown

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.space()
        name = yield from read_name(out)
        if (yield from scanner.accept(_ID)):
            yield from scanner.span(NAME)
        yield from scanner.expect(_ARGS)
        yield from read_named_call(out, name)

    def write_calls(self, grammar: Grammar) -> str:
        between = grammar.text(_ARGS)
        if _ID in self.template:
            between = grammar.rule(f"({grammar.text(_ID)} {_ID_TEXT})? {between}")
        return grammar.any_tool(lambda name, schema: f'{literal(name)} {between} " "? {grammar.json(schema)}')
