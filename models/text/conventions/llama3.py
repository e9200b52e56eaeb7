"""Llama 3. It calls in bare JSON, sometimes after `<|python_tag|>`. A prompt can teach it the other two forms.

{"name": "tide", "parameters": {"port": "Brest"}}
<function=tide>{"port": "Brest"}</function>
<|python_tag|>brave_search.call(query="tides at Brest")
"""

from typing import ClassVar

from tokend.models.text.conventions.base.calls import NAME, read_json_calls, read_keywords, read_named_call
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import Grammar
from tokend.models.text.conventions.base.literals import quoted
from tokend.models.text.conventions.base.scanner import NotACall, Reading
from tokend.models.text.conventions.base.writer import JSON_ARGUMENTS, ReplyWriter
from tokend.models.text.conventions.qwen_xml import FUNCTION, read_function_name, read_parameters
from tokend.models.text.vocabulary import Vocabulary

PYTHON_TAG = "<|python_tag|>"


class Llama3(Convention):
    name = "llama3"
    openers: ClassVar[tuple[str, ...]] = (PYTHON_TAG, FUNCTION)
    bare_calls = True

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return "<|start_header_id|>" in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        if opener == PYTHON_TAG:
            scanner.taken.clear()  # code may follow, which is content without the tag
        if opener == FUNCTION or (yield from scanner.accept(FUNCTION)):
            yield from self._read_function(out, offered=opener == FUNCTION)
        elif (yield from scanner.peek("{", "[")):
            yield from self._read_json(out)
        elif opener == PYTHON_TAG and (name := (yield from scanner.span(NAME))).endswith(".call"):
            yield from read_keywords(out, name.removesuffix(".call"))
        else:
            raise NotACall

    def write_calls(self, grammar: Grammar) -> str:
        return grammar.json_call(("parameters", "arguments"))

    def to_call(self, out: ReplyWriter) -> str:
        return out.owed + '{"name":'

    def _read_function(self, out: ReplyWriter, offered: bool) -> Reading[None]:
        name = yield from read_function_name(out, offered)
        yield from out.scanner.space()
        if not (yield from out.scanner.peek("{")):
            return (yield from read_parameters(out, name))
        if name in out.tools:
            out.hold(JSON_ARGUMENTS + quoted(name))
        yield from read_named_call(out, name)
        out.release()
        yield from out.scanner.accept("</function>")

    def _read_json(self, out: ReplyWriter) -> Reading[None]:
        while (yield from out.scanner.peek("{", "[")):
            if (yield from out.scanner.peek("{")):
                out.hold()
            yield from read_json_calls(out)
            out.release()
            yield from out.scanner.accept(";")
            yield from out.scanner.space()
