"""Gemma 4. Its strings have a token for a quote and no escapes, and its keys have no quotes.

<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|>
"""

import re
from collections.abc import Sequence

from tokend.models.text.conventions.base.calls import read_name
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import Grammar, literal
from tokend.models.text.conventions.base.literals import PYTHON_QUOTES, Quotes, read_raw, read_value
from tokend.models.text.conventions.base.notation import COMMA, Notation
from tokend.models.text.conventions.base.scanner import NotACall, Reading
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.strings import strings_of
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_QUOTE = '<|"|>'
_QUOTES: Quotes = {_QUOTE: read_raw, **PYTHON_QUOTES}
_THOUGHT, _CHANNEL, _CHANNEL_END = "<|channel>thought", "<|channel>", "<channel|>"
_BARE_KEY = re.compile(r"[\w$@.-]+")


class Gemma4(Convention):
    name = "gemma4"
    openers = ("<|tool_call>",)
    closers = ("<tool_call|>",)
    inner_markers = (_QUOTE,)
    lead = ("call",)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return cls.openers[0] in template

    def read_answer(self, out: ReplyWriter, ends: Sequence[str] = ()) -> Reading[None]:
        """It may open a thought at any point, and leaves stray markers about."""
        ends = (_THOUGHT, _CHANNEL, _CHANNEL_END)
        while True:
            yield from super().read_answer(out, ends)
            if not (marker := (yield from out.scanner.take(*ends))):
                return
            if marker == _THOUGHT:
                out.think("\n\n")
                yield from self.read_thought(out, _CHANNEL_END)

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.expect("call:")
        name = yield from read_name(out)
        if not (yield from scanner.peek("{")):
            raise NotACall
        out.begin_call(name)
        yield from read_value(scanner, out.add_arguments, _QUOTES, bare_keys=True)
        out.end_call()
        yield from scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        def call(name: str, root: Schema) -> str:
            return f'{literal(name + "{")} {grammar.arguments(root, _Notation(grammar, root).member, COMMA)} "}}"'

        return f'"call:" {grammar.any_tool(call)} {grammar.text(self.closers[0])}'


class _Notation(Notation):
    def string(self, schema: Schema) -> str:
        return f"{self.grammar.text(_QUOTE)} {self.grammar.raw_text(strings_of(schema), _QUOTE)}"

    def key(self, key: str | None, bare: str) -> str:
        quote = self.grammar.text(_QUOTE)
        return (
            f"({bare} | {quote} {bare} {quote})"
            if key is None or _BARE_KEY.fullmatch(key)
            else f"{quote} {bare} {quote}"
        )
