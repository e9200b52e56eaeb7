"""A smaller model on a backend of its own, with a fixed amount of state for a few decodes at a time."""

import time
from collections.abc import Mapping, Sequence

from tokend.daemon.decoding.speculation.estimates import follow
from tokend.kernels.backend import Backend, Lane
from tokend.kernels.devices import open_backend
from tokend.kernels.errors import ModelMismatch, OutOfMemory
from tokend.kernels.placement import open_beside
from tokend.kernels.sampling import Logits
from tokend.kernels.state import PAGE_TOKENS, PageTables, Pool
from tokend.models.gguf_file import GGUFFile
from tokend.models.load import load_model
from tokend.models.text.tokenizer import Tokenizer
from tokend.models.text.vocabulary import Vocabulary

SLOTS = 4
SLOT_TOKENS = 2048
MAX_GUESSES = 6  # in one draft
CHUNK_TOKENS = 64  # the most that one tick spends on catching up

_STATES = MAX_GUESSES + 2  # a slot's recurrent states: one that stands, one for each guess, and one to write


def open_draft_model(
    file: GGUFFile, tokenizer: Tokenizer, device: str, threads: int | None, *, auto: bool = False, spare: int = 0
) -> "DraftModel":
    """`open_beside` places it, given the main model's `device` and the `spare` bytes that its cache will need."""
    model = load_model(file)
    theirs, ours = Vocabulary(file).spellings, tokenizer.vocabulary.spellings
    if theirs != ours:
        token = next((token for token, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), None)
        difference = f"{len(theirs)} tokens, not {len(ours)}" if token is None else f"another token {token}"
        raise ModelMismatch(
            f"--draft-model: the vocabulary of {file.path} differs from the model's: it has {difference}. "
            "Choose a smaller model of the same series."
        )

    def load(name: str) -> DraftModel:
        return DraftModel(open_backend(model.graph, name, threads=threads), model.context)

    tokens = SLOTS * min(model.context, SLOT_TOKENS)
    return open_beside("the draft model", model.graph, load, device, threads, auto=auto, tokens=tokens, spare=spare)


class DraftModel:
    def __init__(self, backend: Backend, context: int) -> None:
        self.backend = backend
        self.step_seconds: float | None = None
        capacity, layout = min(context, SLOT_TOKENS), backend.state.layout
        pages = -(-capacity // PAGE_TOKENS)
        needs = {Pool.FULL: pages, Pool.WINDOW: pages, Pool.RECURRENT: _STATES}
        needs = {pool: units for pool, units in needs.items() if layout.unit_bytes(pool)}
        available = backend.state.reserve(SLOTS * sum(layout.unit_bytes(pool) * needs[pool] for pool in needs))
        slots = min(SLOTS, *(available[pool] // needs[pool] for pool in needs))
        if not slots:
            raise OutOfMemory("--draft-model: there is no room for its state; choose a smaller one, or none")
        self._free = [
            Slot(self, capacity, {pool: range(slot * units, (slot + 1) * units) for pool, units in needs.items()})
            for slot in range(slots)
        ]

    def take_slot(self, context: Sequence[int]) -> "Slot | None":
        """The free slot that holds most of this context already."""
        if not self._free:
            return None
        slot = max(self._free, key=lambda slot: slot.shared_with(context))
        self._free.remove(slot)
        slot.adopt(context)
        return slot

    def give_back(self, slot: "Slot") -> None:
        self._free.append(slot)

    def close(self) -> None:
        self.backend.close()


class Slot:
    """The draft model's state for a stretch of one context. It need not begin at the start: a draft is only a guess."""

    def __init__(self, model: DraftModel, capacity: int, units: Mapping[Pool, range]) -> None:
        self._model, self._capacity = model, capacity
        self._pages = PageTables(list(units.get(Pool.FULL, ())), list(units.get(Pool.WINDOW, ())))
        self._states = units.get(Pool.RECURRENT, range(0))
        self._saved: list[tuple[int, int]] = []  # rising (tokens run, state)
        self._origin = 0  # the position in the context of the first token held
        self._tokens: list[int] = []
        self._certain = 0  # leading tokens known to be the context's, and not a draft's

    def shared_with(self, context: Sequence[int]) -> int:
        return _common_length(self._tokens, context[self._origin : self._origin + len(self._tokens)])

    def adopt(self, context: Sequence[int]) -> None:
        self._certain = 0
        if not self.shared_with(context):
            self._restart(0)

    def backlog(self, context: Sequence[int], draft: Sequence[int], look_back: int) -> list[int]:
        """Forget what does not lead up to the end of `context` and `draft`; return the tokens that remain to run.

        A slot that is full, or far behind, starts again from the last `look_back` tokens.
        """

        def wanted(start: int, stop: int) -> list[int]:
            start, stop = self._origin + start, self._origin + stop
            return [*context[start:stop], *draft[max(start - len(context), 0) : max(stop - len(context), 0)]]

        end, certain = len(context) + len(draft), self._certain
        agreed = certain + _common_length(self._tokens[certain:], wanted(certain, len(self._tokens)))
        length = end - self._origin
        self._truncate(min(agreed, length - 1))
        if not 0 < length <= self._capacity or length - len(self._tokens) > look_back + CHUNK_TOKENS:
            self._restart(end - min(look_back, (self._capacity + 1) // 2))
        self._certain = max(0, min(len(self._tokens), len(context) - self._origin))
        return wanted(len(self._tokens), end - self._origin)

    def run(self, backlog: Sequence[int]) -> Logits | None:
        """The logits after the backlog, or None if it takes more than one tick."""
        began, tokens = time.perf_counter(), backlog[:CHUNK_TOKENS]
        last, caught_up = len(tokens) - 1, len(tokens) == len(backlog)
        resume = self._saved[-1][1] if self._saved else None
        saves = [(last, self._spare_state())] if self._states else []
        lane = Lane(tokens, len(self._tokens), self._pages, [last] * caught_up, int(caught_up), resume, saves)
        result = self._model.backend.start([lane]).run()
        assert result is not None  # nothing interrupts it
        self._tokens += tokens
        self._saved += [(len(self._tokens), state) for _, state in saves]
        if len(tokens) <= 2:
            self._model.step_seconds = follow(self._model.step_seconds, time.perf_counter() - began)
        return result.logits if caught_up else None

    def _spare_state(self) -> int:
        if len(self._saved) == len(self._states):
            del self._saved[0]
        return min(set(self._states) - {state for _, state in self._saved})

    def _truncate(self, length: int) -> None:
        if self._states:
            self._saved = [saved for saved in self._saved if saved[0] <= length]
            length = self._saved[-1][0] if self._saved else 0
        del self._tokens[length:]

    def _restart(self, origin: int) -> None:
        self._truncate(0)
        self._origin = max(origin, 0)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
