"""gpt-oss's Harmony: a series of messages, each with a header that names its channel and any recipient.

<|channel|>analysis<|message|>I should look.<|end|>
<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Brest"}<|call|>
"""

from collections.abc import Sequence

from tokend.models.text.conventions.base.calls import NAME, read_name, read_named_call
from tokend.models.text.conventions.base.convention import CONTINUED, Convention
from tokend.models.text.conventions.base.grammar import SPACE, Grammar, literal
from tokend.models.text.conventions.base.literals import quoted
from tokend.models.text.conventions.base.scanner import Reading
from tokend.models.text.conventions.base.writer import JSON_ARGUMENTS, ReplyWriter
from tokend.models.text.vocabulary import Vocabulary

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
_ROLE, _FINAL = _START + "assistant", f"{_CHANNEL}final{_MESSAGE}"
_CHANNELS = ("analysis", "commentary", "final")
_WORDS = ("assistant", *_CHANNELS, "json", "code")
_TO, _TO_FUNCTIONS = "to=", "to=functions"


class GptOss(Convention):
    name = "gpt-oss"
    inner_markers = _MARKERS
    thinks = True

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        return all(marker in template or marker in vocabulary.ids for marker in (_CHANNEL, _MESSAGE))

    def lead_in(self, prompt: Sequence[int]) -> str:
        [role], [message], [end] = (self.markers.marked((marker,)) for marker in (_ROLE, _MESSAGE, _END))
        start = self.markers.controls.get(_START)
        length = next((count for count, token in enumerate(reversed(prompt), 1) if token == start), len(prompt))
        _, started, turn = self.last_turn(prompt[-length:]).rpartition(role)
        header, opened, body = turn.partition(message)
        return header + opened + CONTINUED * bool(body) if started and end not in turn else ""

    def to_thought(self, prompt: Sequence[int]) -> str:
        return f"{_CHANNEL}analysis{_MESSAGE}"

    def to_close(self, out: ReplyWriter) -> str:
        return _END + _ROLE

    def to_call(self, out: ReplyWriter) -> str:
        header = (out.owed or _END + _ROLE).removesuffix(_FINAL)
        return f"{header if header.endswith('assistant') else ''}{_CHANNEL}commentary {_TO_FUNCTIONS}"

    def read_reply(self, out: ReplyWriter) -> Reading[None]:
        scanner = out.scanner
        out.owed = _FINAL
        while (yield from scanner.next_character()):
            channel, recipient, stray = yield from self._read_header(out)
            if recipient and out.tool_choice != "none":
                yield from self._read_call(out, recipient, stray)
            elif channel == "analysis" and not recipient:
                out.place, out.owed = "thought", _END + _ROLE + _FINAL
                out.think("\n\n" + stray)
                yield from scanner.until(_MARKERS, out.think)
                continue
            elif stray or not (yield from self._is_empty(out)):
                out.say("\n\n" * bool(out.content.parts) + stray)
            yield from self.read_answer(out, _MARKERS)

    def write_calls(self, grammar: Grammar) -> str:
        text = grammar.text
        channel = f'" "? {text(_CHANNEL)} {grammar.either(map(literal, _CHANNELS))}'
        form = f'(" " | " "? {text(_CONSTRAIN)} " "?) ("json" | "code")'
        header = grammar.rule(f'({channel})? ({form})? " "? {text(_MESSAGE)} {SPACE}')
        return grammar.any_tool(lambda name, schema: f"{literal('.' + name)} {header} {grammar.json(schema)}")

    def _read_header(self, out: ReplyWriter) -> Reading[tuple[str, str, str]]:
        """The last channel and recipient named, and any text that was taken of a message with no proper header."""
        scanner, channel, recipient, stray = out.scanner, "", "", ""
        out.place = "start"
        words: tuple[str, ...] = (_TO, _TO_FUNCTIONS)  # before any marker, other words are an answer with no header
        while True:
            space = yield from scanner.space()
            found = yield from scanner.take(*_MARKERS, *(() if stray else words))
            if found == _MESSAGE:
                return channel, recipient, ""
            if found in (_TO, _TO_FUNCTIONS):
                if found == _TO_FUNCTIONS:
                    out.hold()
                yield from scanner.take(".")
                recipient = (yield from read_name(out)).removeprefix("assistant" * (found == _TO))
            elif found in _CHANNELS:
                channel = found
            elif found in (_START, _END) and stray and channel:
                out.say(stray) if channel != "analysis" else out.think(stray)
            elif not found:
                # A header may have one word that is unknown. Any more, and the model has left out `<|message|>`.
                if _WORDS[0] in words and not stray and (word := (yield from scanner.span(NAME))):
                    stray = word
                    continue
                cut_short = not scanner.rest and any(word.startswith(stray) for word in (*_WORDS, _TO_FUNCTIONS))
                return channel, recipient, "" if cut_short else stray + space * (bool(stray) or _WORDS[0] not in words)
            stray, words = "", (*_WORDS, _TO, _TO_FUNCTIONS)
            out.owed = {_END: _ROLE + _FINAL, _START: "assistant" + _FINAL, _CHANNEL: "final" + _MESSAGE}.get(
                found, _FINAL
            )

    def _is_empty(self, out: ReplyWriter) -> Reading[bool]:
        out.place, out.owed = "answer", ""
        return not (yield from out.scanner.next_character()) or bool((yield from out.scanner.peek(*_MARKERS)))

    def _read_call(self, out: ReplyWriter, name: str, stray: str) -> Reading[None]:
        out.say(stray)
        if name in out.tools:
            out.hold(JSON_ARGUMENTS + quoted(name))
        with out.attempt(out.say):
            yield from read_named_call(out, name)
