"""What a prediction head keeps of one context, and the lanes that draft from it.

The head's row at position p has token p and the model's hidden row p - 1. Hidden rows are at hand only for tokens that
have just run, so after a restore or a hit in the prefix cache the head begins where they do: a draft is only a guess.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from tokend.kernels.backend import Lane, StateStore
from tokend.kernels.errors import OutOfMemory
from tokend.kernels.graph import AXES
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.kernels.weights import Floats
from tokend.models.text.tokens import common_prefix

MAX_GUESSES = 8  # in one draft
LOOK_BACK = 256  # the most hidden rows that wait for the head to run them
SLOTS = 32
_IDLE_SLOTS = 4  # that keep their rows, for a later decode that goes on from the same tokens


class HeadState(ABC):
    def __init__(self, context: "array[int]") -> None:
        self.context = context  # a decode's own, which grows with it
        self.waiting: list[Floats] = []  # the model's hidden rows that the head has yet to run
        self.known = 0  # the position after the last of those

    def backlog(self) -> Sequence[int]:
        """The tokens that go with the waiting rows; none unless they reach the context's newest."""
        return self.context[self.known + 1 - len(self.waiting) :] if self.known == len(self.context) - 1 else ()

    @abstractmethod
    def take(self, position: int, hidden: Floats) -> None:
        """The model's hidden rows for the context's tokens from `position` on."""

    @abstractmethod
    def lane(self, position: int, tokens: Sequence[int], given: Floats, logits: bool) -> Lane:
        """For rows from `position` on, of which the last gives its hidden row."""


class Reader(HeadState):
    """For a head that attends to the model's own keys and values, and so needs only the last hidden row."""

    def __init__(self, context: "array[int]", pages: Callable[[], PageTables]) -> None:
        super().__init__(context)
        self._pages = pages

    def take(self, position: int, hidden: Floats) -> None:
        self.waiting, self.known = [hidden[-1].copy()], position + len(hidden)

    def lane(self, position: int, tokens: Sequence[int], given: Floats, logits: bool) -> Lane:
        """Every row takes the place of the last token that the model ran, with the newest token's rope position."""
        positions = np.full((1, AXES), self.known, np.int32)
        return Lane(tokens, self.known - 1, self._pages(), [0], logits, embeddings=[(0, given)], positions=positions)


class Slot(HeadState):
    """For a head with keys and values of its own, in a ring of pages. Rope is relative, so its rows count from 0."""

    def __init__(self, pages: range, window: int, vocab: int) -> None:
        super().__init__(array("i"))
        self.pages, self._window, self._vocab = pages, window, vocab
        self.restart(0)

    def restart(self, position: int) -> None:
        """With nothing, at the hidden row of this position."""
        self.waiting, self.known = [], position
        self._origin = position + 1  # of the first row
        self._written = 0  # rows, with those of drafts

    def adopt(self, context: "array[int]", shared: int) -> None:
        """Keeps what it has of the first `shared` tokens, which are the same in `context`."""
        self.context, ran = context, self.known + 1 - len(self.waiting)
        if shared >= ran:
            del self.waiting[shared + 1 - ran :]
            self.known = min(self.known, shared)
            return
        self.waiting, self.known = [], shared - 1
        first_seen = max(0, shared - self._origin + 1 - self._window)
        if shared < self._origin or first_seen < self._written - len(self.pages) * PAGE_TOKENS:
            self.restart(shared)

    def take(self, position: int, hidden: Floats) -> None:
        if not self._origin - 1 <= position <= self.known:
            self.restart(position)
        new = hidden[self.known - position :].copy()  # a replay gives again the rows that it has
        self.waiting += list(new)
        self.known += len(new)
        self._keep_last(LOOK_BACK)

    def backlog(self) -> Sequence[int]:
        """An id outside the vocabulary stands for a row of an image, so the head begins after the last of those."""
        tokens = super().backlog()
        text = next((count for count, token in enumerate(reversed(tokens)) if not 0 <= token < self._vocab), None)
        if text is None:
            return tokens
        self._keep_last(text)
        return super().backlog()

    def lane(self, position: int, tokens: Sequence[int], given: Floats, logits: bool) -> Lane:
        start = position - self._origin
        self._written = max(self._written, start + len(tokens))
        first, last = max(0, start + 1 - self._window) // PAGE_TOKENS, (start + len(tokens) - 1) // PAGE_TOKENS
        pages = PageTables((), [self.pages[page % len(self.pages)] for page in range(first, last + 1)], first)
        return Lane(tokens, start, pages, [len(tokens) - 1], logits, embeddings=[(0, given)])

    def _keep_last(self, count: int) -> None:
        waiting, known = self.waiting, self.known
        if count < len(waiting):
            self.restart(known - count)
            self.waiting, self.known = waiting[len(waiting) - count :], known


class Slots:
    """A fixed amount of state, outside the engine's budget. Memory is touched only by slots that are used."""

    def __init__(self, store: StateStore, vocab: int) -> None:
        window = store.layout.window
        assert window is not None
        size = (window + LOOK_BACK + MAX_GUESSES) // PAGE_TOKENS + 2
        count = store.reserve(SLOTS * size * store.layout.unit_bytes(Pool.WINDOW))[Pool.WINDOW] // size
        if not count:
            raise OutOfMemory("there is no room for the prediction head's state")
        self._store = store
        self._empty = [Slot(range(index * size, (index + 1) * size), window, vocab) for index in range(count)]
        self._idle: list[Slot] = []  # oldest first

    def take(self, context: "array[int]", first: int, stop: int) -> Slot | None:
        """For a decode that has the hidden rows from `first` to `stop`: one that holds the rows before, if any does."""
        shared = {slot: min(common_prefix(slot.context, context), stop) for slot in self._idle}
        best = max(shared, key=lambda slot: min(shared[slot], slot.known), default=None)
        if best is not None and min(shared[best], best.known) >= max(first, 1):
            self._idle.remove(best)
            best.adopt(context, shared[best])
            return best
        if not (self._empty or self._idle):
            return None
        slot = self._empty.pop() if self._empty and len(self._idle) < _IDLE_SLOTS else self._idle.pop(0)
        slot.adopt(context, 0)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._idle.append(slot)
        if len(self._idle) > _IDLE_SLOTS:
            self._empty.append(oldest := self._idle.pop(0))
            oldest.adopt(array("i"), 0)
            self._store.discard(Pool.WINDOW, oldest.pages)
