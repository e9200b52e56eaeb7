"""Chooses the text around the cursor that the model sees, so that as much of it as possible is already cached.

The prompt is a prefix, a suffix, and then what was typed between them. A prefix and a suffix make an anchor, which is
used again for as long as the document has both, wherever they have moved to. Only `typed` is then new to the model.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from tokend.daemon.protocol.commands import Infill, InfillFile

# What editors put after the cursor unasked: closing brackets and quotes, and with Enter a line for them. An anchor
# leaves these out, and the model writes them itself.
_CLOSERS = re.compile(r"""[\s)\]}>"'`;,:]*""")
_MOST_CLOSERS = 128

_ANCHORS = 16
_CHARS_A_TOKEN = 3  # of code. If a text has fewer, the daemon refuses it and the window shrinks
_CHARS_A_LINE = 80  # on average, so that a minified file costs no more than another
_FEWEST_CHARS = 16
_WORN = 7 / 8  # of the limit on the text before the cursor, past which typing would soon lose the anchor


class Limits(Struct, frozen=True, kw_only=True):
    lines_before: int = 128
    lines_after: int = 32
    context: int = 8192  # the model's, in tokens
    max_tokens: int = 64  # of the answer

    @property
    def reach(self) -> int:
        """A window reads no more characters than this on either side of the cursor."""
        return _most_chars(max(self.lines_before, self.lines_after)) + _MOST_CLOSERS


class _Anchor(NamedTuple):
    prefix: str
    suffix: str


class Window:
    """One document's anchors. Texts have LF line endings."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._anchors: list[_Anchor] = []  # the latest first
        self._divide((limits.context - min(limits.max_tokens, limits.context // 2)) * _CHARS_A_TOKEN)

    def prompt(self, before: str, after: str, name: str | None = None, files: Sequence[InfillFile] = ()) -> Infill:
        """For a cursor between `before` and `after`."""
        return self._infill(before, after, name, files, renew=False)

    def next_prompt(self, before: str, after: str, name: str | None = None, files: Sequence[InfillFile] = ()) -> Infill:
        """The prompt to compute while there is time. It takes the place of a worn anchor once it is given to `keep`."""
        return self._infill(before, after, name, files, renew=True)

    def keep(self, infill: Infill) -> None:
        anchor = _Anchor(infill.prefix, infill.suffix)
        self._anchors = [anchor, *(other for other in self._anchors if other != anchor)][:_ANCHORS]

    def shrink(self) -> bool:
        """Halves the window, after a prompt that did not fit. False if it is as small as it can be."""
        if self._chars_before <= _FEWEST_CHARS:
            return False
        self._anchors.clear()
        self._divide(self._room // 2)
        return True

    def _divide(self, room: int) -> None:
        self._room = room
        self._chars_before = min(room * 11 // 20, _most_chars(self.limits.lines_before))
        self._chars_after = min(room // 5, _most_chars(self.limits.lines_after))

    def _infill(self, before: str, after: str, name: str | None, files: Sequence[InfillFile], renew: bool) -> Infill:
        above = self._above(before)
        below = after[: self.limits.reach]
        if len(after) < self.limits.reach and not below.endswith("\n"):
            below += "\n"
        # The top of a file has its imports, so it is shown whenever that leaves room to type.
        from_top = len(above) == len(before) and self._fullness(above) <= _WORN
        suffix = self._suffix(below)
        held = self._held(above, below, suffix)
        if held is not None and not (renew and (self._fullness(above[held[0] :]) > _WORN or (from_top and held[0]))):
            start, (prefix, suffix) = held
        else:
            start = 0 if renew and from_top else self._start(above, from_top)
            prefix = above[start : _typing_start(above, start)]
        typed = above[start + len(prefix) :]
        infill = Infill(prefix=prefix, suffix=suffix, typed=typed, name=name, files=self._fit(files))
        if held is None or not renew:
            self.keep(infill)
        return infill

    def _above(self, before: str) -> str:
        """As much as the limits allow."""
        above = before[max(0, len(before) - self._chars_before) :]
        return "\n".join(above.rsplit("\n", self.limits.lines_before + 1)[-self.limits.lines_before - 1 :])

    def _suffix(self, below: str) -> str:
        rest, newline, _ = below.partition("\n")
        if newline and len(rest) <= _MOST_CLOSERS and _CLOSERS.fullmatch(rest):
            below = below[len(rest) :]
        *lines, unfinished = below[: self._chars_after].split("\n", self.limits.lines_after + 1)
        return "".join(f"{line}\n" for line in lines) or unfinished

    def _held(self, above: str, below: str, new_suffix: str) -> tuple[int, _Anchor] | None:
        """The latest anchor that is around the cursor, and where in `above` it starts."""
        closers = _CLOSERS.match(below, 0, _MOST_CLOSERS)
        assert closers is not None
        for anchor in self._anchors:
            start = above.find(anchor.prefix)
            if start < 0 or below.find(anchor.suffix, 0, closers.end() + len(anchor.suffix)) < 0:
                continue
            # One that was made when the document was much shorter would hide most of what is there now.
            if len(above) - start >= len(above) // 8 and len(anchor.suffix.strip()) >= len(new_suffix.strip()) // 2:
                return start, anchor
        return None

    def _start(self, above: str, from_top: bool) -> int:
        """Where a new prefix begins: where an earlier one did if possible, since all that they share is cached."""
        for anchor in self._anchors:
            start = above.find(anchor.prefix[: 4 * _CHARS_A_LINE]) if anchor.prefix else -1
            if start >= 0 and len(above) - start >= len(above) // 4 and self._fullness(above[start:]) <= _WORN:
                return start
        if from_top:
            return 0
        # The text itself chooses among the lines at a fair distance, so nearby cursors agree whatever their rows.
        starts = [0, *(newline.end() for newline in re.finditer("\n", above))]
        fair = [start for start in starts if 1 / 2 <= self._fullness(above[start:]) <= 3 / 4]
        if fair:
            return min(fair, key=lambda start: _rank(above, start))
        return max(0, len(above) - self._chars_before * 3 // 4)  # the lines are very long, or very few are allowed

    def _fullness(self, text: str) -> float:
        """The share of the limits that this text before the cursor takes."""
        return max(text.count("\n") / max(1, self.limits.lines_before), len(text) / max(1, self._chars_before))

    def _fit(self, files: Sequence[InfillFile]) -> list[InfillFile]:
        """Whole lines from the start of each file, in equal shares of the room that is left."""
        room, fitted = self._room - self._chars_before - self._chars_after, {}
        for done, (index, file) in enumerate(sorted(enumerate(files), key=lambda item: len(item[1].text))):
            share = max(0, room // (len(files) - done) - len(file.name))
            text = file.text if len(file.text) <= share else file.text[: file.text.rfind("\n", 0, share) + 1]
            if text:
                fitted[index] = InfillFile(file.name, text)
                room -= len(file.name) + len(text)
        return [fitted[index] for index in sorted(fitted)]


def _most_chars(lines: int) -> int:
    return (lines + 8) * _CHARS_A_LINE  # a few lines are more likely than many to be all long


def _typing_start(above: str, start: int) -> int:
    """The start of the cursor's line, so that backspacing keeps the anchor; in a long line, a word some way back."""
    line = max(start, above.rfind("\n") + 1)
    far = len(above) - 2 * _CHARS_A_LINE
    return line if line >= far else max(far, above.find(" ", far, far + _CHARS_A_LINE))


def _rank(text: str, start: int) -> tuple[bool, int, bool, int]:
    """Lowest for a line that opens a definition: not blank, little indented, and after a blank one."""
    line = text[start : start + 2 * _CHARS_A_LINE].partition("\n")[0]
    words = line.lstrip()
    return not words, len(line) - len(words), not text.endswith("\n\n", 0, start), crc32(line.encode(errors="replace"))
