"""Asks the model to rewrite some text, and fits the answer back into the place that the text came from."""

import re
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import pairwise

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.lsp.trimming import indentation
from tokend.daemon.protocol.commands import Generate
from tokend.kernels.errors import BadRequest, TooLarge, Unsupported

MOST_CHARS = 65_536
CONTEXT_CHARS = 600  # on either side: enough to show the names in use, and that a function is a method

_COMMENT = re.compile(r"^[ \t]*(?P<mark>#|//|--|;+|%|/\*|<!--) .*\n?(?:[ \t]*(?P=mark) .*\n?)*", re.MULTILINE)

_WITH_CONTEXT = """Here is part of a file:
{opening}
{context}
{fence}

Rewrite only this part of it:
{opening}
{text}
{fence}

{instruction}
Answer with the rewritten part alone."""

_ALONE = """{opening}
{text}
{fence}

Rewrite the text above as follows: {instruction}
Answer with the rewritten text alone."""


class Passage:
    """A selection without its indentation and the space around it, which models do not keep."""

    def __init__(self, selected: str, before: str = "", after: str = "") -> None:
        """`before` and `after` are its surroundings, of which whole lines within CONTEXT_CHARS are shown."""
        if len(selected) > MOST_CHARS:
            raise TooLarge(f"a rewrite takes at most {MOST_CHARS:,} characters, and this has {len(selected):,}")
        if not selected.strip():
            raise BadRequest("there is nothing to rewrite; select some text")
        self._selected = selected
        self._head, self._tail = selected[: len(selected) - len(selected.lstrip())], selected[len(selected.rstrip()) :]
        self._first_indent = indentation((before + self._head).rpartition("\n")[2])
        self._lines = (self._first_indent + selected.strip()).split("\n")
        self._margin = min((indentation(line) for line in self._lines if line.strip()), key=len)
        self.text = "\n".join(line.removeprefix(self._margin) for line in self._lines)
        # Lines further out than the first, such as those of a string at column 0, stay where they are.
        outer = (line for line in self._lines if len(indentation(line)) < len(self._first_indent))
        self._outer = {line.removeprefix(self._margin) for line in outer}
        self._before = before[-CONTEXT_CHARS:].partition("\n")[2] if len(before) > CONTEXT_CHARS else before
        self._after = after[:CONTEXT_CHARS].rpartition("\n")[0] if len(after) > CONTEXT_CHARS else after

    @property
    def context(self) -> str | None:
        """The selection in its surroundings. A long one speaks for itself, and is not worth computing twice."""
        if len(self.text) > 2 * CONTEXT_CHARS or not (self._before + self._after).strip():
            return None
        return (self._before + self._selected + self._after).strip("\n")

    def restore(self, answer: str) -> str:
        """The text that replaces the selection. It is empty if the answer has nothing of its own."""
        lines = re.sub(r"\A\s*\n", "", answer.replace("\r", "")).rstrip().split("\n")
        if "\n".join(lines) == self.text:
            return self._selected
        if self.context is None:
            lines = self._place(lines)
        else:  # a small model may copy out some of the surroundings too
            above, below = (self._before + self._head).split("\n")[::-1], (self._tail + self._after).split("\n")
            lines = _without_copy(lines[::-1], above, self._lines[::-1], str.strip)[::-1]
            lines = lines and _without_copy(self._place(lines), below, self._lines, str.rstrip)
        if not "".join(lines):
            return ""
        return self._head + self._within_its_lines("\n".join(lines).lstrip(" \t")) + self._tail

    def is_elsewhere(self, text: str) -> bool:
        """Whether the text is only other lines from the surroundings, which a small model may take for the task."""
        written, around, own = (
            {line.strip() for line in each.split("\n")} - {""}
            for each in (text, f"{self._before}\n{self._after}", self._selected)
        )
        return len(written) > 1 and written <= around - own

    def _place(self, lines: list[str]) -> list[str]:
        """At the selection's depth, with its kind of indentation. The first line tells how far the model moved them."""
        moved = indentation(lines[0])
        step = _step(self._lines) or _step((self.context or "").split("\n")) or "\t" * ("\t" in self._margin)
        their_step = _step(lines)

        def place(line: str) -> str:
            depth, words = indentation(line), line.lstrip(" \t")
            if not words:
                return ""
            if line in self._outer:
                return self._margin + line
            if not depth.startswith(moved):
                return self._first_indent[: max(0, len(self._first_indent) - len(moved) + len(depth))] + words
            deeper = depth.removeprefix(moved)
            if step and their_step and ("\t" in step) != ("\t" in their_step):
                deeper = deeper.replace(their_step, step)
            return self._first_indent + deeper + words

        return list(map(place, lines))

    def _within_its_lines(self, text: str) -> str:
        """For a part of a line, a model may give the whole line."""
        left = (self._before + self._head).rpartition("\n")[2].lstrip()
        right = (self._tail + self._after).partition("\n")[0].rstrip()
        if left and text.startswith(left) and not self.text.lstrip().startswith(left):
            return text.removeprefix(left).removesuffix(right)
        return text


async def rewrite(
    client: AsyncClient, passage: Passage, language: str, instruction: str, show: Callable[[str], None] | None = None
) -> str:
    """The old text goes along as the prediction, so what stays the same comes several tokens a step."""
    if "chat" not in client.ready.features:
        raise Unsupported(f"{client.ready.model.name} has no chat template; name one that has with --rewrite-model")
    # Surroundings must not be why a selection does not fit. Text has well over a character to a token.
    context = passage.context if len(passage.context or "") < client.ready.model.context else None
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", context or passage.text))])
    parts = {"opening": fence + language, "fence": fence, "text": passage.text, "instruction": instruction}
    question = _WITH_CONTEXT.format(context=context, **parts) if context else _ALONE.format(**parts)
    command = Generate(
        priority="interactive",
        # The answer is begun for the model, which could otherwise talk first, or only talk.
        messages=[{"role": "user", "content": question}, {"role": "assistant", "content": fence + language}],
        template_args={"continue_final_message": True, "enable_thinking": False},
        disk_cache=False,
        stop=f"\n{fence}",
        prediction=f"\n{passage.text}\n{fence}",
        max_tokens=len(passage.text) + 256,  # a token for each character leaves room to grow severalfold
    )
    written = answer = ""
    async with client.submit(command) as reply:
        async for token in reply:
            written += token.text
            answer = written.partition("\n")[2]  # the model may first go on with the language's name
            if show is not None and token.text and answer.strip():
                show(passage.restore(answer))
        finish = (await reply).finish
    if finish not in ("eos", "stop"):
        raise TooLarge(f"the rewrite was cut short ({finish}), so nothing was changed")
    if passage.is_elsewhere(text := passage.restore(answer)):
        raise BadRequest("the model only copied other lines, so nothing was changed")
    return text


def split_comment(text: str) -> tuple[str, str] | None:
    """The words of the first comment that has lines to itself, and the text without it."""
    if (found := _COMMENT.search(text)) is None:
        return None
    words = " ".join(line.strip().removeprefix(found["mark"]).strip() for line in found[0].splitlines())
    return re.sub(r"^(TODO|FIXME)\W*|\s*(\*/|-->)$", "", words), text[: found.start()] + text[found.end() :]


def _without_copy(lines: list[str], beyond: list[str], selected: list[str], key: Callable[[str], str]) -> list[str]:
    """The lines before the model goes on into those `beyond`, unless the selection had the same ones."""
    rows = [row for row, line in enumerate(lines) if line.strip()]
    written, following, own = ([key(line) for line in each if line.strip()] for each in (lines, beyond, selected))
    for start in range(len(written)):
        pairs = list(zip(written[start : start + len(following)], following, strict=False))
        # It may have touched up the copy, but one line that is merely alike proves nothing.
        copied = any(one == other for one, other in pairs) and all(_alike(one, other) for one, other in pairs)
        if copied and (len(pairs) > 1 or start + 1 == len(written)):
            copy = following[: len(pairs)]
            if not any(own[at : at + len(copy)] == copy for at in range(len(own))):
                return lines[: rows[start - 1] + 1] if start else []
    return lines


def _alike(line: str, other: str) -> bool:
    return indentation(line) == indentation(other) and SequenceMatcher(a=line.strip(), b=other.strip()).ratio() >= 0.8


def _step(lines: list[str]) -> str | None:
    """One level of indentation: what is most often added from a line to the next."""
    depths = [indentation(line) for line in lines if line.strip()]
    steps = Counter(inner.removeprefix(outer) for outer, inner in pairwise(depths) if inner.startswith(outer))
    return next((step for step, _ in steps.most_common() if step), None)
