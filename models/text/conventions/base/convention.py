"""How a family of models writes its thoughts and its calls."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from tokend.models.text.conventions.base.calls import read_json_calls
from tokend.models.text.conventions.base.grammar import Grammar
from tokend.models.text.conventions.base.parser import ReplyParser
from tokend.models.text.conventions.base.scanner import Markers, NotACall, Reading
from tokend.models.text.conventions.base.schemas import Schema, parameters_by_name
from tokend.models.text.conventions.base.writer import ReplyWriter
from tokend.models.text.messages import JsonObject
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.text.vocabulary import Vocabulary

FENCE = "```"
CONTINUED = "…"  # stands for the text that a prompt has written of a reply
_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_THOUGHT_MARKERS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>")
_LANGUAGE = re.compile(r"\w*")


class Convention:
    """A subclass says which templates it `fits`, and how its calls are read and written. Thread-safe."""

    name: ClassVar[str]
    openers: ClassVar[tuple[str, ...]] = ()  # what begins calls. The first is written to force one
    closers: ClassVar[tuple[str, ...]] = ()  # what ends them, and is left over when a model omits the opener
    inner_markers: ClassVar[tuple[str, ...]] = ()  # the rest of what a file may have as control tokens
    lead: ClassVar[tuple[str, ...]] = ()  # what follows an opener, if a thought is calling and not just mentioning it
    bare_calls: ClassVar[bool] = False  # whether JSON with no opener is the model's own way to call

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.tokenizer, self.template = tokenizer, template
        self.markers = Markers(tokenizer, [*_THOUGHT_MARKERS, *self.openers, *self.closers, *self.inner_markers])
        self._thought = next((tag for tag, closing in _THOUGHTS.items() if tag in template or closing in template), "")
        self._newline = "\n" if self._thought and re.search(re.escape(self._thought) + r"(\\n|\n)", template) else ""
        self._gap = self._newline * 2 * (self._thought == "<think>")  # between a thought and the answer

    @classmethod
    def fits(cls, template: str, vocabulary: Vocabulary) -> bool:
        raise NotImplementedError

    def read_calls(self, out: ReplyWriter, opener: str) -> Reading[None]:
        """Reads what follows an opener, up to where its grammar ends. Raises NotACall if that is something else."""
        raise NotImplementedError

    def write_calls(self, grammar: Grammar) -> str:
        """The expression for what follows the first of the openers."""
        raise NotImplementedError

    def parser(
        self, prompt: Sequence[int], tools: Sequence[JsonObject] | None = None, tool_choice: str = "auto"
    ) -> ReplyParser:
        """`tool_choice` is "auto", "required", or "none", under which what looks like a call is text."""
        return ReplyParser(self, prompt, tools, tool_choice)

    def grammar(
        self,
        tools: Sequence[JsonObject],
        schema_of: Callable[[Any], Schema | None],
        name: str | None = None,
        parallel: bool = True,
    ) -> tuple[str, set[str]]:
        """Lark for what follows any `Opening`, and the tools whose schemas it does not enforce.

        `schema_of` makes a tool's `parameters` enforceable, or gives None.
        """
        schemas = {
            each: schema_of({"type": "object", "properties": {}} if parameters is None else parameters)
            for each, parameters in parameters_by_name(tools).items()
            if name in (None, each)
        }
        grammar = Grammar(self.markers, schemas, parallel)
        return grammar.lark(self.write_calls(grammar)), grammar.unenforced

    @property
    def thinks(self) -> bool:
        return bool(self._thought)

    @cached_property
    def call_tokens(self) -> list[int]:
        """The tokens whose one job is to open a call."""
        ids = self.tokenizer.vocabulary.ids
        return [ids[opener] for opener in self.openers if opener in ids]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_parts(self.markers.split(text), continuation=True)

    def to_thought(self, prompt: Sequence[int]) -> str:
        """Nothing if the prompt has written more of the turn than its role: a thought that is closed, or an answer."""
        return self._thought + self._newline if re.fullmatch(r"(\w+\n)?\s*", self.last_turn(prompt)) else ""

    def to_close(self, out: ReplyWriter) -> str:
        return out.owed

    def to_call(self, out: ReplyWriter) -> str:
        return out.owed + self.openers[0]

    def lead_in(self, prompt: Sequence[int]) -> str:
        """What the prompt has written of the reply's frame, as it is scanned."""
        turn = self.last_turn(prompt)
        for scanned, tag in self.markers.marked(tuple(_THOUGHTS)).items():
            [closing] = self.markers.marked((_THOUGHTS[tag],))
            role, opened, thought = turn.partition(scanned)
            if turn.rstrip().endswith(scanned):
                return scanned
            if opened and len(role.split()) < 2 and closing not in thought:
                return scanned + CONTINUED
        return ""

    def role_space(self, prompt: Sequence[int]) -> str:
        """A prompt that ends in `Assistant:` leaves it to the model to write the space before its answer."""
        return " " if self.last_turn(prompt).lstrip().lower() == "assistant:" else ""

    def last_turn(self, prompt: Sequence[int]) -> str:
        """The text after the prompt's last control token that is not one of the markers."""
        pieces = []
        for token in reversed(prompt):
            piece = self.markers.marks.get(token) or self.tokenizer.piece(token).decode(errors="replace")
            if not piece:
                break
            pieces.append(piece)
        return "".join(reversed(pieces))

    def read_reply(self, out: ReplyWriter) -> Reading[None]:
        space = yield from out.scanner.space()
        if tag := (yield from out.scanner.take(*_THOUGHTS, *_THOUGHTS.values())):
            yield from self.read_thought(out, _THOUGHTS[tag]) if tag in _THOUGHTS else self._read_gap(out)
        else:
            out.say(space.removeprefix(out.role_space))
        yield from self.read_answer(out)

    def read_thought(self, out: ReplyWriter, closing: str) -> Reading[None]:
        """A call in a thought is part of it, unless the reply ends there."""
        scanner = out.scanner
        out.place, out.owed = "thought", self._newline + closing + self._gap
        while found := (yield from scanner.until([closing, *(self.openers if out.tools else ())], out.think)):
            if found == closing:
                yield from scanner.take(closing)
                break
            closed = False
            with out.attempt(out.think, doubting=True):
                while opener := (yield from scanner.accept(*self.openers)):
                    if opener == self.openers[0] and (yield from self.is_mention(out)):
                        raise NotACall
                    yield from self.read_calls(out, opener)
                    out.release()
                thought = scanner.taken.copy()
                if closed := bool((yield from scanner.take(closing))):
                    yield from self._read_gap(out)
                    scanner.taken = thought
                if (yield from scanner.next_character()):
                    raise NotACall
            if closed:
                return
        yield from self._read_gap(out)

    def is_mention(self, out: ReplyWriter) -> Reading[bool]:
        """Whether a thought only speaks of the opener that it has just written. If so, no grammar forces a call."""
        if not self.lead:
            return False
        yield from out.scanner.space()
        return not (yield from out.scanner.peek(*self.lead))

    def read_answer(self, out: ReplyWriter, ends: Sequence[str] = ()) -> Reading[None]:
        """Up to the end of the reply, or one of `ends`."""
        scanner = out.scanner
        out.place, out.owed = "answer", ""
        openers = [*(self.openers if out.tool_choice != "none" else ()), *((FENCE, "{", "[") if out.tools else ())]
        while (found := (yield from scanner.until([*openers, *ends], out.say))) and found not in ends:
            if found in self.openers:
                with out.attempt(out.say):
                    yield from scanner.take(found)
                    yield from self.read_calls(out, found)
            elif out.at_line_start or out.tool_choice == "required":
                yield from self._read_untagged(out, found)
            else:
                out.say(scanner.advance(len(found)))

    def _read_gap(self, out: ReplyWriter) -> Reading[None]:
        out.place, out.owed = "start", self._gap
        while (yield from out.scanner.take("\n")):
            out.owed = out.owed[1:]

    def _read_untagged(self, out: ReplyWriter, found: str) -> Reading[None]:
        """Calls in a code fence or as bare JSON. They are only an example if the answer goes on after them."""
        scanner = out.scanner
        forced = self.bare_calls and found == "{" and out.tool_choice == "required" and not out.calls
        sure = forced or (self.bare_calls and found == "{" and not out.content.parts)
        with out.attempt(out.say, doubting=not sure):
            if forced:
                out.hold()
            if found == FENCE:
                scanner.advance(len(FENCE))
                yield from scanner.span(_LANGUAGE)
                while opener := (yield from scanner.accept(*self.openers)):
                    out.doubting = False
                    yield from self.read_calls(out, opener)
                    out.release()
                if not out.doubting:
                    yield from scanner.take(FENCE)
                    return
            while True:
                yield from read_json_calls(out, tagged=False)
                out.release()
                while (yield from scanner.accept(";", FENCE + "json", FENCE, *self.closers)):
                    pass
                if not (yield from scanner.peek("{")):
                    break
            if out.doubting and (yield from scanner.next_character()):
                raise NotACall
