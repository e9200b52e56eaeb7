"""Kimi K2. A call is named by its id, whose number is dropped.

<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{"port": "Brest"}
<|tool_call_end|><|tool_calls_section_end|>
"""

import re

from tokend.models.text.conventions.base.calls import read_named_call
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar, literal
from tokend.models.text.conventions.base.scanner import NotACall, Reading
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID = re.compile(r"\s*(?:functions\.)?(.+?)(?::[0-9]+)?\s*")


class Kimi(Convention):
    name = "kimi"
    openers = ("<|tool_calls_section_begin|>", _BEGIN)
    closers = ("<|tool_calls_section_end|>",)
    inner_markers = (_ARGUMENTS, _END)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return _ARGUMENTS in template

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.accept(_BEGIN)
        while True:
            parts: list[str] = []
            yield from scanner.enclosed(_ARGUMENTS, parts.append)
            if not (id := _ID.fullmatch("".join(parts))):
                raise NotACall
            yield from read_named_call(out, id[1])
            yield from scanner.accept(_END)
            if (yield from scanner.accept(_BEGIN, *self.closers)) != _BEGIN:
                return

    def write_calls(self, grammar: Grammar) -> str:
        def call(name: str, schema: Schema) -> str:
            return f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {grammar.text(_ARGUMENTS)} {grammar.json(schema)}"

        begin = grammar.text(_BEGIN)
        calls = grammar.several(f"{grammar.any_tool(call)} {grammar.text(_END)}", f"{SPACE} {begin}")
        return f"{SPACE} ({begin})? {calls} ({SPACE} {grammar.text(self.closers[0])})?"
