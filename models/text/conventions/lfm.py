"""Liquid's LFM2 and LFM2.5, which write a list of calls in Python.

<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>
"""

from tokend.models.text.conventions.base.calls import NAME, read_keywords, read_name
from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.grammar import Grammar, literal
from tokend.models.text.conventions.base.literals import quoted
from tokend.models.text.conventions.base.notation import COMMA, Notation
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.schemas import Schema
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.vocabulary import Vocabulary


class Lfm(Convention):
    name = "lfm"
    openers = ("<|tool_call_start|>",)
    closers = ("<|tool_call_end|>",)
    lead = ("[",)

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        # Some of the templates leave it to the client to write past calls.
        return cls.openers[0] in template or cls.openers[0] in vocabulary.ids

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        scanner = out.scanner
        out.hold()
        yield from scanner.expect("[")
        while True:
            yield from scanner.space()
            yield from read_keywords(out, (yield from read_name(out)))
            if (yield from scanner.accept(",", "]")) != ",":
                break
        yield from scanner.accept(*self.closers)

    def write_calls(self, grammar: Grammar) -> str:
        def call(name: str, root: Schema) -> str:
            python = _Python(grammar, root)

            def keyword(key: str | None, bare: str, schema: Schema) -> str:
                return (
                    f'{bare if key is None or NAME.fullmatch(key) else literal(quoted(key))} "=" {python.value(schema)}'
                )

            return f'{literal(name + "(")} {grammar.arguments(root, keyword, COMMA)} ")"'

        return f'"[" {grammar.several(grammar.any_tool(call), COMMA)} "]" {grammar.text(self.closers[0])}'


class _Python(Notation):
    def string(self, schema: Schema) -> str:
        grammar = self.grammar
        if "enum" in schema:
            return grammar.either(literal(write(value)) for value in schema["enum"] for write in (quoted, repr))
        if schema.keys() & {"minLength", "maxLength", "pattern", "format"}:
            return grammar.json(schema)
        return grammar.either(rf"/{q}(?:[^{q}\\]|\\[^xuU]|\\u[0-9a-fA-F]{{4}})*{q}/" for q in "\"'")

    def key(self, key: str | None, bare: str) -> str:
        if key is not None:
            return self.string({"type": "string", "enum": [key]})
        return self.grammar.either(f"{literal(quote)} {bare} {literal(quote)}" for quote in "\"'")
