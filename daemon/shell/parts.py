"""`tokend ask --in-parts`: a text beyond the context is answered part by part, and the answers are combined."""

import json
import os
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from tokend.daemon.protocol.commands import Generate, JsonObject, Tokenize
from tokend.daemon.protocol.events import Progress
from tokend.daemon.shell.answers import answer_in, shortfall
from tokend.daemon.shell.console import remark
from tokend.daemon.shell.inputs import Document
from tokend.daemon.shell.questions import Question, in_free_words, prompt
from tokend.daemon.shell.reconnecting import BAR_DELAY_SECONDS, ReconnectingClient
from tokend.kernels.errors import BadRequest, ContextOverflow
from tokend.models.progress import progress

_OF_A_PART = "The text above is one part of a longer one. Answer from it alone. If it does not tell, say so."
_OF_ANSWERS = "Above are answers from the parts of one long text, in order. Combine them into one answer."

_USUAL_NOTE_TOKENS = 256  # a part's answer may take this many even if --max-tokens allows the last answer fewer
_LEAST_NOTE_TOKENS = 8
_MOST_CHARS_PER_TOKEN = 32  # so that no text far beyond the context is tokenized whole
_BREAKS = ("\n\n", "\n", ". ", "。", " ")  # where to cut, best first

Measure = Callable[[Sequence[Document]], int]


def condense(
    client: ReconnectingClient, question: Question, documents: list[Document], earlier: Sequence[JsonObject]
) -> str:
    """A prompt that fits the context: the usual one if it does, or else one that asks to combine parts' answers."""
    return _Reader(client, question, earlier).condense([each for each in documents if each.text or each.name])


def split(documents: Sequence[Document], measure: Measure, room: int) -> Iterator[list[Document]]:
    """Parts that each `measure` at most `room`, and hold all the text in order. Each piece keeps its file's name."""
    index = offset = 0
    empty = measure([])
    chars = 4 * (room - empty)  # a guess, which each measurement corrects
    while index < len(documents):
        while True:
            part, next_index, next_offset = _take(documents, index, offset, max(1, chars))
            size, length = measure(part), sum(len(piece.text) + 1 for piece in part)
            fitting = int(0.97 * length * (room - empty) / max(1, size - empty))
            if size <= room:
                break
            if chars <= 1:
                raise ContextOverflow("the model's context has no room for any of the text beside the question")
            chars = min(fitting, chars - 1)
        yield part
        index, offset, chars = next_index, next_offset, min(fitting, _MOST_CHARS_PER_TOKEN * room)


def _take(documents: Sequence[Document], index: int, offset: int, chars: int) -> tuple[list[Document], int, int]:
    """About `chars` characters from a place on, and the place after them. Only a part's first document is cut."""
    part: list[Document] = []
    left = chars
    while index < len(documents):
        text = documents[index].text
        if len(text) - offset > left:
            if part:
                break
            end = _cut(text, offset, offset + left)
            return [replace(documents[index], text=text[offset:end])], index, end
        part.append(replace(documents[index], text=text[offset:]))
        left -= len(text) - offset + 1
        index, offset = index + 1, 0
    return part, index, offset


def _cut(text: str, start: int, end: int) -> int:
    """At the best kind of break within the last quarter."""
    for mark in _BREAKS:
        if (found := text.rfind(mark, end - (end - start) // 4, end)) >= 0:
            return found + len(mark)
    return end


class _Reader:
    def __init__(self, client: ReconnectingClient, question: Question, earlier: Sequence[JsonObject]) -> None:
        self._client, self._question, self._earlier = client, question, earlier
        self._context = client.ready.model.context
        self._num_cut_short = 0

    def condense(self, documents: list[Document]) -> str:
        words, max_tokens = self._question.words, self._question.settings.max_tokens
        answer_tokens = min(max_tokens, self._context // 4)
        if not documents or self._fits(prompt(documents, words), answer_tokens):
            return prompt(documents, words)
        if not (words.strip() or self._question.system or self._question.is_constrained):
            raise BadRequest("--in-parts asks each part of the text a question; give one, apart from the text")
        asked = "\n\n".join(filter(None, [words, self._wanted()]))
        spare = self._context - self._count(f"{_OF_A_PART} {_OF_ANSWERS}\n\n{asked}")
        # A quarter leaves room to combine three answers at a time.
        note_tokens, instruction = min(max(max_tokens, _USUAL_NOTE_TOKENS), spare // 4), _OF_A_PART
        while note_tokens >= _LEAST_NOTE_TOKENS:
            notes = self._answer_each(documents, f"{instruction}\n\n{asked}".strip(), note_tokens)
            if self._fits(content := prompt(notes, f"{_OF_ANSWERS}\n\n{words}".strip()), answer_tokens):
                if self._num_cut_short:
                    remark(f"parts whose answers were cut short: {self._num_cut_short}; ask for briefer answers")
                return content
            if instruction == _OF_ANSWERS and len(notes) >= len(documents):  # it would never end
                note_tokens //= 2
            documents, instruction = notes, _OF_ANSWERS
        raise ContextOverflow(
            f"the question, with any --system and --session, leaves too little of the model's context of "
            f"{self._context} tokens to read the text in parts; shorten it"
        )

    def _wanted(self) -> str:
        """Parts are answered in free words, which keep more than a label would. This tells what they are for."""
        settings = self._question.settings
        if settings.choices:
            return f"The final answer will be one of: {', '.join(settings.choices)}. Give the evidence."
        if settings.json_schema:
            return (
                f"Give the facts that this JSON Schema asks for: {json.dumps(settings.json_schema, ensure_ascii=False)}"
            )
        return ""

    def _answer_each(self, documents: Sequence[Document], words: str, note_tokens: int) -> list[Document]:
        notes: list[Document] = []
        label, total = "combining" if words.startswith(_OF_ANSWERS) else "reading", _length(documents)
        with progress(label, total, unit="character", delay=BAR_DELAY_SECONDS) as bar:
            # One token more, as an answer that fills the context is cut short without reaching its limit.
            room = self._context - note_tokens - 1
            for part in split(documents, lambda part: self._count(prompt(part, words)), room):
                start, length = bar.done, _length(part)

                def show(event: Progress, start: int = start, length: int = length) -> None:
                    bar.reach(start + length * event.done // event.total)

                command = in_free_words(self._command(prompt(part, words)))
                done = self._client.call(self._within(command, note_tokens, bar.on_terminal), show)
                if done.omitted:
                    raise BadRequest(shortfall(done) or "")
                self._num_cut_short += done.finish != "eos"
                names = ", ".join(dict.fromkeys(piece.name for piece in part if piece.name))
                heading = f"From part {len(notes) + 1}{f' ({names})' if names else ''}:"
                notes.append(Document(f"{heading}\n{answer_in(done).strip()}"))
                bar.reach(start + length)
        return notes

    def _within(self, command: Generate, note_tokens: int, reports: bool) -> Generate:
        """A thought must leave room for the answer."""
        budget = None if command.reasoning_budget is None else min(command.reasoning_budget, note_tokens // 2)
        return replace(command, max_tokens=note_tokens, reasoning_budget=budget, progress=reports)

    def _command(self, content: str) -> Generate:
        return self._question.command(content, self._client.ready, self._earlier)

    def _fits(self, content: str, answer_tokens: int) -> bool:
        room = self._context - answer_tokens
        return len(content) <= _MOST_CHARS_PER_TOKEN * room and self._count(content) <= room

    def _count(self, content: str) -> int:
        command = self._command(content)
        # In a session of its own, since it would wait for the commands of whoever uses the default one.
        counting = Tokenize(
            session=f"ask-{os.getpid()}", messages=command.messages, template_args=command.template_args
        )
        return len(self._client.call(counting).tokens or ())


def _length(documents: Sequence[Document]) -> int:
    return sum(len(document.text) for document in documents)
