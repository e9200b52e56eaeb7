"""Asks the model to rewrite some text, and fits the answer back into the place that the text came from."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from tokend.daemon.async_client import AsyncClient
from tokend.daemon.lsp.trimming import indentation
from tokend.daemon.protocol.commands import Generate
from tokend.kernels.errors import BadRequest, TooLarge, Unsupported

MOST_CHARS = 65_536

_PROMPT = """{fence}{language}
{text}
{fence}

Rewrite the text above as follows: {instruction}
Answer with the rewritten text alone."""


class Passage:
    """A selection without its indentation and the space around it, which models do not keep."""

    def __init__(self, selected: str, line_before: str = "") -> None:
        """`line_before` is what comes before the selection on its first line."""
        if len(selected) > MOST_CHARS:
            raise TooLarge(f"a rewrite takes at most {MOST_CHARS:,} characters, and this has {len(selected):,}")
        if not selected.strip():
            raise BadRequest("there is nothing to rewrite; select some text")
        self._selected = selected
        self._head, self._tail = selected[: len(selected) - len(selected.lstrip())], selected[len(selected.rstrip()) :]
        self._first_indent = indentation((line_before + self._head).rpartition("\n")[2])
        self._lines = (self._first_indent + selected.strip()).split("\n")
        self._margin = min((indentation(line) for line in self._lines if line.strip()), key=len)
        self.text = "\n".join(line.removeprefix(self._margin) for line in self._lines)
        # Lines further out than the first, such as those of a string at column 0, stay where they are.
        outer = (line for line in self._lines if len(indentation(line)) < len(self._first_indent))
        self._outer = {line.removeprefix(self._margin) for line in outer}

    def restore(self, answer: str) -> str:
        """The text that replaces the selection."""
        lines = re.sub(r"\A\s*\n", "", answer.replace("\r", "")).rstrip().split("\n")
        if "\n".join(lines) == self.text:
            return self._selected
        # Models move code as a whole, so the first line tells how far.
        moved = indentation(lines[0])
        step, their_step = _step(self._lines) or ("\t" if "\t" in self._margin else None), _step(lines)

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

        return self._head + "\n".join(map(place, lines)).lstrip(" \t") + self._tail


async def rewrite(
    client: AsyncClient, passage: Passage, language: str, instruction: str, show: Callable[[str], None] | None = None
) -> str:
    """The old text goes along as the prediction, so what stays the same comes several tokens a step."""
    if "chat" not in client.ready.features:
        raise Unsupported(f"{client.ready.model.name} has no chat template; name one that has with --rewrite-model")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", passage.text))])
    question = _PROMPT.format(fence=fence, language=language, text=passage.text, instruction=instruction)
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
    answer = ""
    async with client.submit(command) as reply:
        async for token in reply:
            answer += token.text
            if show is not None and token.text and answer.strip():
                show(passage.restore(answer))
        finish = (await reply).finish
    if finish not in ("eos", "stop"):
        raise TooLarge(f"the rewrite was cut short ({finish}), so nothing was changed")
    if not answer.strip():
        raise BadRequest("the model wrote nothing, so nothing was changed")
    return passage.restore(answer)


def _step(lines: list[str]) -> str | None:
    """One level of indentation: what is most often added from a line to the next."""
    depths = [indentation(line) for line in lines if line.strip()]
    steps = Counter(inner.removeprefix(outer) for outer, inner in pairwise(depths) if inner.startswith(outer))
    return next((step for step, _ in steps.most_common() if step), None)
